"""`byrote.dedup`."""

from byrote.api.results import run_and_save
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.dedup.results import GROUPS_NAME, DedupResult
from byrote.tasks.dedup.workflow import Deduplication


def dedup(
    path: StrPath,
    out: StrPath,
    *,
    seed: int = 0,
    shareable: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> DedupResult:
    """Group the duplicates of a training set, and write a copy of it with one item from each group.

    Image and volume files are linked, with their captions. No input file is modified.

    Args:
        path: The data set: a directory or an archive of images, an array, a table or a text file.
        out: Output directory for result.json, report.html, groups.csv, and `deduplicated/` or `deduplicated.<suffix>`.
        seed: Random seed.
        shareable: Omit images, rows, captions and file names from result.json, report.html and groups.csv. The
            deduplicated set still contains the data.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.

    Returns:
        The counts and each item's group. `deduplicated` is a path relative to `out`.

    Raises:
        InputError: The data cannot be read; or `out` cannot be written, holds a different run, is inside the data, or
            would overwrite it.

    Example:
        >>> import byrote, numpy as np
        >>> rows = np.random.default_rng(0).standard_normal((100, 32))
        >>> np.save("all.npy", np.concatenate([rows, rows[:3]]))
        >>> result = byrote.dedup("all.npy", "data")
        >>> result.n_removed, result.deduplicated
        (3, 'deduplicated.npy')
    """
    job = Deduplication(path, out, seed, shareable, progress)
    return run_and_save(job.identity, job.run, out, overwrite, progress, [GROUPS_NAME], job.files)
