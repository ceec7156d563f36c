"""`byrote.split`."""

from byrote.api.results import run_and_save
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.split.results import SplitResult
from byrote.tasks.split.workflow import Split


def split(
    path: StrPath,
    out: StrPath,
    *,
    groups: str | None = None,
    holdout_share: float | None = None,
    seed: int = 0,
    shareable: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> SplitResult:
    """Split a data set at random into a training set and a holdout, before training.

    Each group, together with the duplicates of its items, is assigned to one split. No input file is modified.

    Args:
        path: The whole data set: a directory of images, an array, a table or a text file.
        out: Output directory for the two splits, result.json and report.html.
        groups: A column name or a regular expression over file names that identifies each item's group.
        holdout_share: Fraction of the groups to hold out. Defaults to the smallest fraction, at most 0.5, with which
            a sweep can meet its default tolerance.
        seed: Random seed.
        shareable: Omit file names from result.json and report.html. The two splits still contain the data.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.

    Returns:
        The sizes and groups of the splits. `train` and `holdout` are their paths, relative to `out`.

    Raises:
        InputError: The data cannot be read or split, or `out` cannot be written or holds a different run.

    Example:
        >>> import byrote, numpy as np
        >>> np.save("all.npy", np.random.default_rng(0).standard_normal((400, 16)))
        >>> result = byrote.split("all.npy", "data", holdout_share=0.25)
        >>> result.n_train, result.n_holdout
        (300, 100)
    """
    job = Split(path, out, groups, holdout_share, seed, shareable, progress)
    return run_and_save(job.identity, job.run, out, overwrite, progress, extra_files=job.files)
