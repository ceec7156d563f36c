"""`byrote.filter`."""

from typing import Any

from byrote.api.results import run_and_save
from byrote.copies.matches import SAMPLES_NAME
from byrote.features.names import SpaceName
from byrote.features.reference import Groups
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.filter.results import FilterResult
from byrote.tasks.filter.workflow import Filter


def filter(
    train: Any,
    generated: Any,
    holdout: Any = None,
    *,
    groups: Groups = None,
    space: SpaceName = "auto",
    seed: int = 0,
    shareable: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> FilterResult:
    """Remove the samples that copy all or part of a training item, by the same rule as `byrote.audit`.

    Filtering does not make a model safe: a model that copies also leaks what no matcher detects. No input is modified.

    Args:
        train: The data that the model was trained on, in any form that `byrote.audit` accepts.
        generated: The model's samples.
        holdout: Real data that the model never saw. A part that it shares with a sample too is no evidence.
        groups: The unit by which the data was split, as in `byrote.audit`.
        space: Feature space in which items are compared. "auto" selects it from the type of the data.
        seed: Random seed.
        shareable: Omit images, rows, captions and file names from result.json, report.html and samples.csv. The kept
            samples are still written.
        out: Output directory for those three files, and for the kept samples in their own format, as `kept/` or
            `kept.<suffix>`. If None, nothing is saved.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.

    Returns:
        The counts, the match of every sample, and the audit's verdict. `kept` is a path relative to `out`.

    Raises:
        InputError: An input cannot be read or compared; or `out` cannot be written, holds a different run, is inside
            an input, or would overwrite one.

    Example:
        >>> import byrote, numpy as np
        >>> train, samples = np.random.default_rng(0).standard_normal((2, 200, 32))
        >>> samples[:5] = train[:5]
        >>> result = byrote.filter(train, samples, out="filtered")
        >>> result.n_removed, np.load(f"filtered/{result.kept}").shape
        (5, (195, 32))
    """
    job = Filter(train, generated, holdout, out, groups, space, seed, shareable, progress)
    return run_and_save(job.identity, job.run, out, overwrite, progress, [SAMPLES_NAME], job.files)
