"""The result of a mitigation."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from byrote.errors import InputError, MitigationError
from byrote.geometry.calibration import CALIBRATION_NAME, Calibration
from byrote.runtime.atomic import Content, write_atomically
from byrote.runtime.results import RunIdentity
from byrote.tasks.scan.results import UNFLAGGED_CAVEAT

if TYPE_CHECKING:
    from torch import Tensor

MitigationStatus = Literal["unflagged", "verified", "unverified", "failed"]
EMBEDDINGS = "embeddings"


def name_embedding_file(prompt_number: int) -> str:
    """Return the path of a prompt's embedding, relative to the output directory. Prompts count from 1."""
    return f"{EMBEDDINGS}/prompt-{prompt_number}.safetensors"


@dataclass(frozen=True, kw_only=True, repr=False)
class MitigatedPrompt:
    """The outcome for one prompt: its status, the reason, and its score before and after."""

    prompt: str
    status: MitigationStatus
    reason: str
    truncated: bool
    score_before: float
    p_value_before: float
    score_after: float
    p_value_after: float
    steps: int = 0
    deleted_words: list[str] = field(default_factory=list)  # in the order of the steps that deleted them
    change: float = 0.0  # relative to the embedding's norm
    file: str = ""  # of the embedding, beside result.json; a failure has none
    words: list[tuple[str, float]] = field(default_factory=list)  # each with the decrease of the score without it
    before: list[str] = field(default_factory=list)  # images, as data URIs
    after: list[str] = field(default_factory=list)  # on the same seeds
    region: str = ""  # an image of the region that the prompt fixes

    def __repr__(self) -> str:
        return f"MitigatedPrompt({self.prompt!r}: {self.status}. {self.reason})"


@dataclass(frozen=True, kw_only=True, repr=False)
class MitigationResult(RunIdentity):
    """The outcome of `byrote.mitigate`, with the optimized embeddings.

    Attributes:
        prompts: One entry for each input prompt, in order. Its `status` is `unflagged`, `verified`, `unverified` or
            `failed`, and its `reason` explains it.
        calibration: The benign scores that set the threshold.
        caveat: What an unflagged prompt does not rule out.

    Example:
        ```python
        result = byrote.mitigate(pipe, prompt)
        image = pipe(**result.pipeline_kwargs).images[0]
        ```
    """

    command: str = "mitigate"
    prompts: list[MitigatedPrompt]
    calibration: Calibration
    caveat: str = UNFLAGGED_CAVEAT

    @cached_property
    def _embeddings(self) -> "dict[str, dict[str, Tensor]]":
        """Pipeline keyword arguments by `file`. They are not part of the JSON."""
        return {}

    def attach(self, file: str, tensors: "dict[str, Tensor]") -> None:
        """Hold the embedding of the prompt whose `file` this is."""
        self._embeddings[file] = tensors

    def load_files(self, directory: Path) -> None:
        """Load the embeddings that were saved in `directory`."""
        import safetensors.torch

        for entry in self.prompts:
            with suppress(OSError, safetensors.SafetensorError):  # the result opens without them, but cannot serve
                self.attach(entry.file, safetensors.torch.load_file(directory / EMBEDDINGS / Path(entry.file).name))

    def attach_from(self, other: Self) -> None:
        """Hold the embeddings of `other` too."""
        self._embeddings.update(other._embeddings)

    def list_files(self) -> dict[str, Content]:
        """List the embeddings and the calibration. Both reveal their prompts, so a shareable result has none."""
        files: dict[str, Content] = {
            name_embedding_file(number): partial(self.save, prompts=[entry])
            for number, entry in enumerate(self.prompts, 1)
            if entry.file in self._embeddings
        }
        return {} if self.is_shareable else files | {CALIBRATION_NAME: self.calibration.save}

    @property
    def verified(self) -> bool:
        """Whether every prompt's status is `verified`."""
        return all(entry.status == "verified" for entry in self.prompts)

    @property
    def pipeline_kwargs(self) -> dict[str, Any]:
        """Keyword arguments for `pipe(**kwargs)`: embeddings with one row per prompt, or the text if none changed.

        Raises:
            MitigationError: A prompt's status is `failed`.
            InputError: The result was read without its embeddings.
        """
        if all(entry.status == "unflagged" for entry in self.prompts) and not self.is_shareable:
            texts = [entry.prompt for entry in self.prompts]
            return {"prompt": texts if texts[1:] else texts[0]}
        return self._concatenate_embeddings(self.prompts)

    def save(self, path: str | os.PathLike[str], prompts: list[MitigatedPrompt] | None = None) -> None:
        """Save the embeddings, for `pipe(**safetensors.torch.load_file(path))`.

        Args:
            path: The safetensors file to write.
            prompts: The entries of `self.prompts` to save, one row each. By default all.

        Raises:
            MitigationError: A prompt's status is `failed`.
            InputError: The result was read without its embeddings.
        """
        import safetensors.torch

        write_atomically(Path(path), safetensors.torch.save(self._concatenate_embeddings(prompts or self.prompts)))

    def _concatenate_embeddings(self, prompts: list[MitigatedPrompt]) -> "dict[str, Tensor]":
        import torch

        for entry in prompts:
            if entry.status == "failed":
                raise MitigationError(f"{entry.prompt[:80]!r} could not be mitigated. {entry.reason}")
            if entry.file not in self._embeddings:
                raise InputError(f"{entry.file} is missing from this result's directory. Mitigate the prompt again.")
        rows = [self._embeddings[entry.file] for entry in prompts]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def __repr__(self) -> str:
        return f"MitigationResult({', '.join(map(repr, self.prompts))})"
