"""The result of filtering samples. Its attributes are the keys of result.json."""

from dataclasses import dataclass, field

from byrote.copies.matches import SAMPLES_NAME, Matches
from byrote.data.samples import Note
from byrote.features.previews import PairPreview
from byrote.runtime.atomic import Content
from byrote.runtime.results import RunIdentity
from byrote.tasks.audit.results import Verdict


@dataclass(frozen=True, kw_only=True, repr=False)
class FilterResult(RunIdentity):
    """The result of `byrote.filter`.

    Attributes:
        command: Always "filter".
        n_generated: Number of samples. Each tile of a contact sheet is one sample.
        n_removed: Number of samples that copy all or part of a training item.
        n_kept: Number of other samples.
        kept: Name of the file or directory with the kept samples, relative to the output directory. Empty if the run
            had no output directory.
        n_train: Number of training items.
        n_holdout: Number of holdout items.
        verdict: The audit's verdict on the model, from all samples. Removing the copies does not change it.
        reason: The audit's finding, its evidence and the recommended action.
        samples: The match of every sample, which is also saved as samples.csv. `samples.to_frame()` gives a table.
        notes: What was ignored or assumed when the inputs were read.
        exhibits: Previews of copies and of the closest kept samples, with training data. Empty if shareable.

    Example:
        >>> import byrote, numpy as np
        >>> train, samples = np.random.default_rng(0).standard_normal((2, 200, 32))
        >>> samples[:5] = train[:5]
        >>> result = byrote.filter(train, samples)
        >>> samples[~np.array(result.samples.is_copy)].shape
        (195, 32)
    """

    command: str = "filter"
    n_generated: int
    n_removed: int
    n_kept: int
    kept: str
    n_train: int
    n_holdout: int
    verdict: Verdict
    reason: str
    samples: Matches
    notes: list[Note] = field(default_factory=list)
    exhibits: list[PairPreview] = field(default_factory=list)

    def list_files(self) -> dict[str, Content]:
        """List samples.csv."""
        return {SAMPLES_NAME: self.samples.encode_csv()}

    def __repr__(self) -> str:
        return f"FilterResult(n_removed={self.n_removed}, n_kept={self.n_kept}, verdict={self.verdict!r})"
