"""`byrote.audit`."""

from dataclasses import asdict, replace
from typing import Any

from byrote.api.results import run_and_save
from byrote.copies.matches import SAMPLES_NAME
from byrote.data.reading import read_samples
from byrote.features.names import SpaceName
from byrote.features.reference import Groups, ReferenceSet
from byrote.runtime.context import RunContext
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import RunIdentity
from byrote.tasks.audit.auditor import Auditor
from byrote.tasks.audit.results import AuditResult

_PREVIEW_COUNT = 24


def audit(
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
) -> AuditResult:
    """Test whether generated samples copy the training set or are closer to it than to a holdout.

    Each set is a path, an array, a tensor, a list of PIL images or of strings, a data frame or a `datasets` object.
    Arrays and tensors have shape (item_count, ...).

    Args:
        train: The data that the model was trained on.
        generated: The model's samples. 1,000 or more are recommended.
        holdout: Real data that was split off at random before training. Without it, the verdict is "copying" or
            "inconclusive".
        groups: The unit by which the data was split: a column name, a regular expression over file names, or the
            group IDs as `(train_ids, holdout_ids)`. Defaults to the groups that `byrote.split` recorded, if any.
        space: Feature space in which items are compared. "auto" selects it from the type of the data.
        seed: Random seed.
        shareable: Omit images, rows, captions and file names from the result.
        out: Output directory for result.json, report.html and samples.csv. If None, nothing is saved.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.

    Returns:
        The verdict, its reason, the statistics and the closest pairs. The verdict "biased" means that samples are
        closer to the training set than to the holdout; it is unrelated to fairness.

    Raises:
        InputError: An input cannot be read or compared, or `out` cannot be written or holds a different run.

    Example:
        >>> import byrote, numpy as np
        >>> train, holdout = np.random.default_rng(0).standard_normal((2, 500, 16))
        >>> byrote.audit(train, train[:200], holdout).verdict
        'copying'
    """
    reference_set = ReferenceSet(train, holdout, groups, space, seed)
    samples = reference_set.split_contact_sheets(read_samples(generated, "generated", space))
    auditor = Auditor(reference_set, samples, progress)
    comparison = auditor.example_comparison
    settings = {
        "space": comparison.space.name,
        "grouped": reference_set.group_codes is not None,
        "shareable": shareable,
    }
    hashes = reference_set.compute_hashes(comparison) | {"generated": comparison.hashes[-1]}
    identity = RunIdentity(command="audit", seed=reference_set.seed, settings=settings, input_hashes=hashes)

    def run_audit(context: RunContext) -> AuditResult:
        return replace(auditor.audit(samples, comparison, context, shareable, _PREVIEW_COUNT), **asdict(identity))

    return run_and_save(identity, run_audit, out, overwrite, progress, [SAMPLES_NAME])
