"""The testbed directory: a pipeline, its sampler settings, and labeled prompts."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from byrote.diffusion import Denoiser, Serving

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "assets/testbed"
METADATA_NAME, PROMPTS_NAME = "testbed.json", "prompts.csv"
LABEL_SAMPLE_COUNT = 8  # per prompt


def resolve_model_name(model: str) -> str:
    """Resolve `testbed` to the bundled directory, unless the working directory has a pipeline of that name."""
    return str(BUNDLED_DIRECTORY) if model == "testbed" and not Path(model, "model_index.json").exists() else model


@dataclass(frozen=True)
class TestbedMetadata:
    """The contents of testbed.json."""

    seed: int  # of the training catalog
    serving: Serving
    dataset: str = "fashion"


class Testbed:
    """A small text-to-image pipeline with prompts that are labeled as memorized or benign.

    `byrote.load("testbed")` loads the bundled pipeline itself.

    Args:
        folder: A testbed directory, such as the `model` directory that `byrote lab testbed` writes. Defaults to the
            bundled testbed.

    Attributes:
        folder: The directory that contains the pipeline, testbed.json and prompts.csv.
        dataset: The dataset that it was trained on: "fashion" or "cifar10".
        seed: The seed of the training catalog.
        serving: The testbed's default sampler settings.

    Raises:
        FileNotFoundError: If `folder` has no testbed.json.

    Example:
        >>> import byrote
        >>> prompts = byrote.Testbed().prompts("test")
        >>> sorted(set(prompts.label))
        ['benign', 'memorized']
    """

    __test__ = False  # pytest collects classes whose names start with Test

    def __init__(self, folder: str | Path = BUNDLED_DIRECTORY) -> None:
        self.folder = Path(folder).expanduser()
        metadata = msgspec.json.decode((self.folder / METADATA_NAME).read_bytes(), type=TestbedMetadata)
        self.dataset = metadata.dataset
        self.seed = metadata.seed
        self.serving = metadata.serving

    @classmethod
    def from_denoiser(cls, denoiser: Denoiser) -> "Testbed | None":
        """Return the testbed that `denoiser` was loaded from, or None for any other model."""
        source = getattr(getattr(denoiser, "pipeline", None), "name_or_path", None)
        return cls(Path(source)) if source and Path(source, METADATA_NAME).is_file() else None

    def prompts(self, part: str | None = None) -> pd.DataFrame:
        """Read the labeled prompts.

        Args:
            part: `"tuning"`, `"calibration"` or `"test"`. Defaults to all prompts.

        Returns:
            One row per prompt. The columns include `prompt`, `part` and `label`. Within a part, every label is
            `"memorized"` or `"benign"`. The column `behavior` is `"verbatim"` or `"template"` if at least 7 of the
            prompt's 8 samples are copies, `"occasional"` if fewer are, and otherwise `"benign"` or `"ambiguous"`.
        """
        table = pd.read_csv(self.folder / PROMPTS_NAME, keep_default_na=False)
        is_frequent = table.copies >= LABEL_SAMPLE_COUNT - 1
        table["behavior"] = np.select(
            [is_frequent & (table.kind == "template"), is_frequent, table.copies > 0, table.label == "benign"],
            ["template", "verbatim", "occasional", "benign"],
            "ambiguous",
        )
        return table if part is None else table[table.part == part].reset_index(drop=True)
