"""The result of a split. Its attributes are the keys of result.json."""

from dataclasses import dataclass, field

from byrote.data.samples import Note
from byrote.data.split_record import SplitRecord


@dataclass(frozen=True, kw_only=True, repr=False)
class SplitResult(SplitRecord):
    """The result of `byrote.split`.

    Attributes:
        command: Always "split".
        train: Name of the training set's file or directory, relative to the output directory.
        holdout: Name of the holdout's file or directory, relative to the output directory.
        n_train: Number of training items.
        n_holdout: Number of holdout items.
        n_groups: Number of groups after duplicates were merged. An item without a group or duplicate is its own group.
        train_groups: Group id of each training item. Keys are relative paths; if the set is one file or the result is
            shareable, they are indices into the new set.
        holdout_groups: Group id of each holdout item, with keys as in `train_groups`.
        holdout_share: Target fraction of the groups in the holdout. `settings` has the requested value, if any.
        n_duplicates: Number of items (or declared groups) that were merged into another group as duplicates.
        smallest_excess: Approximately the tightest bound on the excess that a sweep can give with `samples` samples.
        samples: Number of samples that `smallest_excess` assumes.
        fewest_provable_copies: Number of copied training groups that triggers an exact copy test. None if the sets are
            too small for any number to do so.
        notes: What was ignored or assumed when the data was read.

    Example:
        >>> import numpy as np
        >>> import byrote
        >>> np.save("data.npy", np.random.default_rng(0).standard_normal((100, 32)))
        >>> result = byrote.split("data.npy", "split", holdout_share=0.2)
        >>> result.train, result.n_train, result.n_holdout
        ('train.npy', 80, 20)
    """

    command: str = "split"
    holdout_share: float | None = None
    n_duplicates: int
    smallest_excess: float
    samples: int
    fewest_provable_copies: int | None
    notes: list[Note] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"SplitResult(n_train={self.n_train}, n_holdout={self.n_holdout})"
