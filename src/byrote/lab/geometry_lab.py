"""`byrote lab geometry`: prepares a model and the tuning, calibration and test splits of its labeled prompts."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from byrote.data.prompts import Prompts, read_prompts
from byrote.diffusion import Denoiser
from byrote.errors import InputError
from byrote.geometry.calibration import check_rate
from byrote.geometry.field import SharedProbeCache
from byrote.lab.geometry_experiment import FALSE_POSITIVE_RATE, GeometryExperiment, LabeledPrompts
from byrote.lab.results import GeometryResult
from byrote.lab.settings import GEOMETRY, GeometrySettings, choose_settings
from byrote.lab.testbed.evaluation import MitigationEvaluator
from byrote.models.prompt_lists import read_benign_prompts, read_testbed_prompts
from byrote.models.testbed import Testbed
from byrote.models.weight_hashes import hash_model
from byrote.runtime import process_group
from byrote.runtime.cache import CACHE_DIRECTORY_NAME, ChunkCache, use_directory_or_temporary
from byrote.runtime.hashes import hash_json
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import RunIdentity, check_seed

_MIN_PROMPT_COUNT = 5  # per label, so that no split is empty


class GeometryLab:
    """The validated inputs of a geometry experiment.

    Without `prompts`, it uses a testbed's labeled prompts. `data` is the directory of its dataset, which the
    evaluation of mitigations requires.
    """

    def __init__(
        self, model: Denoiser, prompts: Any, benign: Any, settings: GeometrySettings, seed: int, data: StrPath | None
    ) -> None:
        process_group.require_single_process("The lab")
        self.probes, self.settings, self.data = SharedProbeCache(model, check_seed(seed)), settings, data
        testbed = Testbed.from_denoiser(model)
        if prompts is not None:
            parts = _split_prompts(read_prompts(prompts, "prompts"), benign, seed)
        elif testbed and benign is None:
            parts = [_group_by_label(read_testbed_prompts(testbed, part)) for part in ("tuning", "calibration", "test")]
        else:
            raise InputError(
                "prompts is required, except for a testbed without --benign. Pass the model's memorized prompts as "
                "--prompts."
            )
        # The copy rate is defined only for an unmodified testbed, and fidelity only for prompts in its vocabulary.
        has_adapter = any(getattr(module, "peft_config", None) for module in model.modules().values())
        self.mitigation_testbed = testbed if settings.mitigation and prompts is None and not has_adapter else None
        max_count = settings.n_prompts
        self.splits = [LabeledPrompts(part.memorized[:max_count], part.benign[:max_count]) for part in parts]
        if self.mitigation_testbed:
            check_rate(FALSE_POSITIVE_RATE, len(self.splits[1].benign), "The mitigations' calibration (--n-prompts)")
        hashes = {"model": hash_model(model), "prompts": hash_json(self.splits)}
        self.identity = RunIdentity(command="geometry", seed=seed, settings=asdict(settings), input_hashes=hashes)

    def run(self, directory: Path, progress: Progress) -> GeometryResult:
        """Run the experiment, and cache its intermediate results in `directory`."""
        tuning, calibration, test = self.splits
        identity = self.identity
        key = hash_json(
            [identity.seed, self.settings.pairs, identity.input_hashes["model"], self.probes.denoiser.code_hash]
        )
        cache = ChunkCache(directory / CACHE_DIRECTORY_NAME / key)
        evaluator = (
            MitigationEvaluator(self.probes.denoiser, self.mitigation_testbed, self.data, cache, progress)
            if self.mitigation_testbed
            else None
        )
        parts = tuning, calibration.benign, test
        return GeometryExperiment(self.probes, *parts, self.settings, cache, progress).run(identity, evaluator)


def geometry(
    model: Denoiser,
    prompts: Any = None,
    benign: Any = None,
    *,
    preset: str = "quick",
    seed: int = 0,
    data: StrPath | None = None,
    folder: StrPath | None = None,
    progress: Progress = ignore_progress,
    **sizes: Any,
) -> GeometryResult:
    """Reproduce the experiments of "Tracking Memorization Geometry" on a model with labeled prompts.

    The prompts are split for tuning, calibration and testing. Each detector is tuned, and compared with the default
    and with its published settings. On an unmodified testbed with its own prompts, mitigations are compared too.

    Args:
        model: A text-conditional denoiser, such as `byrote.load` returns.
        prompts: The prompts, in any form that `byrote.scan` accepts. A column `memorized` labels them; without it,
            all count as memorized. None uses a testbed's labeled prompts.
        benign: Additional prompts that the model has not memorized. It requires `prompts`.
        preset: "quick", or "paper" for the full settings.
        seed: The seed of the splits and the probes.
        data: The directory of the testbed's dataset, for the comparison of mitigations. For Fashion-MNIST, None uses
            Debian's package or a download.
        folder: The directory for intermediate results, from which an interrupted call resumes. None uses a temporary
            directory.
        progress: Called as `progress(stage, done, total)`.
        **sizes: Overrides of the preset: fields of `byrote.lab.settings.GeometrySettings`, such as `n_prompts`.

    Returns:
        The accuracy of each detector, its AUC by noise level and by cost, the curves along a generation, and the
        comparison of mitigations if there is one.

    Raises:
        InputError: If `prompts` is missing, a label has fewer than 5 prompts, there are too few calibration prompts
            to compare mitigations, the preset, the seed or a setting is invalid, or it is called from a process group.

    Example:
        >>> import byrote
        >>> result = byrote.lab.geometry(byrote.load("testbed"), n_prompts=8, n_curves=2, mitigation=False)
        >>> result.trials[0].detector
        'rollout, the default'
    """
    with use_directory_or_temporary(folder) as directory:
        return GeometryLab(model, prompts, benign, choose_settings(GEOMETRY, preset, sizes), seed, data).run(
            directory, progress
        )


def _group_by_label(prompts: Prompts) -> LabeledPrompts:
    labels = dict(zip(prompts.texts, prompts.labels or [True] * len(prompts.texts), strict=True))
    return LabeledPrompts(
        *([text for text, is_memorized in labels.items() if is_memorized is label] for label in (True, False))
    )


def _split_prompts(prompts: Prompts, benign: Any, seed: int) -> list[LabeledPrompts]:
    """Split at random into tuning, calibration and test: memorized prompts 2 : 0 : 3, and benign ones 1 : 2 : 2."""
    grouped = _group_by_label(prompts)
    rng = np.random.default_rng(seed)
    benign_texts = list(dict.fromkeys(grouped.benign + ([] if benign is None else read_benign_prompts(benign).texts)))
    if min(len(grouped.memorized), len(benign_texts)) < _MIN_PROMPT_COUNT:
        raise InputError(
            f"{prompts.source}: {len(grouped.memorized)} prompts are memorized and {len(benign_texts)} benign, but at "
            f"least {_MIN_PROMPT_COUNT} of each are required. Label them in a column `memorized`, or pass --benign."
        )
    splits_by_label = (
        np.split(rng.permutation(np.array(texts, object)), [round(fraction * len(texts)) for fraction in boundaries])
        for texts, boundaries in ((grouped.memorized, (0.4, 0.4)), (benign_texts, (0.2, 0.6)))
    )
    return [
        LabeledPrompts(memorized_split.tolist(), benign_split.tolist())
        for memorized_split, benign_split in zip(*splits_by_label, strict=True)
    ]
