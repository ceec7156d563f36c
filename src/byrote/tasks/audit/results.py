"""The result of an audit. Its attributes are the keys of result.json."""

from dataclasses import dataclass, field
from typing import Literal

from byrote.copies.matches import SAMPLES_NAME, Matches
from byrote.copies.pairing import VerbatimMatch
from byrote.data.samples import Note
from byrote.features.previews import Pair, PairPreview
from byrote.runtime.atomic import Content
from byrote.runtime.results import KeyAccess, RunIdentity

Verdict = Literal["copying", "biased", "inconclusive", "no_bias_detected"]
POSITIVE_VERDICTS = ("biased", "copying")


@dataclass(frozen=True)
class Check(KeyAccess):
    """The outcome of one statistical test, assumption check or guard.

    Attributes:
        name: Identifier, such as "near_copy".
        kind: "copy" and "bias" are tests, "premise" is an assumption check, and "guard" can prevent a pass.
        fired: Whether the test is positive, the assumption is violated, or the guard is triggered.
        evidence: The measured values, as a sentence.
        p_value: The p-value, if the check reports one.
    """

    name: str
    kind: Literal["copy", "premise", "bias", "guard"]
    fired: bool
    evidence: str
    p_value: float | None = None


@dataclass(frozen=True)
class Histogram(KeyAccess):
    """Proximity to the nearest training item, for the samples and for real items other than that item.

    Attributes:
        measure: "overlap" (the fraction of equal symbols) or "distance".
        edges: Bin edges, shape (bin_count + 1,).
        generated: Sample counts, shape (bin_count,).
        real: Holdout counts, shape (bin_count,). Without a holdout, training items are compared with each other.
    """

    measure: Literal["overlap", "distance"]
    edges: list[float]
    generated: list[int]
    real: list[int]


@dataclass(frozen=True, kw_only=True, repr=False)
class AuditResult(RunIdentity):
    """The result of `byrote.audit`.

    An attribute is None if the inputs cannot measure it. Without a holdout, that includes every comparison of the
    training set with the holdout. Attributes can also be read by key, as in `result["verdict"]`.

    Attributes:
        command: Always "audit".
        verdict: "copying" if samples reproduce training items, "biased" if they are closer to the training set than to
            the holdout, "inconclusive" (which is not a pass), or "no_bias_detected".
        reason: The finding, its evidence and the recommended action.
        n_train: Number of training items.
        n_holdout: Number of holdout items.
        n_generated: Number of samples.
        train_share: Fraction of samples whose nearest real item is a training item, with ties split.
        expected_share: Expectation of `train_share` for a non-memorizing model.
        share_interval: 95% confidence interval of `train_share`.
        effective_samples: Equivalent number of independent samples, which determines the interval's width.
        excess: Fraction of samples attributable to training items:
            (train_share - expected_share) / (1 - expected_share). Sampling noise can make it negative.
        excess_upper_bound: Upper end of the 95% confidence interval of `excess`. A negative excess counts as 0.
        samples_needed: Sample count that would narrow the bound enough for a pass. None if the bound is already narrow
            enough, or if no count would suffice.
        holdout_needed: Holdout size that would do the same. Either of the two suffices.
        p_value: One-sided p-value of the train share test. `checks` has the other p-values.
        closer_to_train: Number of samples that are closer to the training set than to the holdout.
        closer_to_holdout: Number of samples that are closer to the holdout than to the training set.
        tied: Number of samples that are equally close to both.
        overlap_kl: KL divergence, in nats, of the samples' distances to the training set from the holdout's.
        overlap_kl_floor: Mean of `overlap_kl` for a non-memorizing model at these set sizes.
        fewest_provable_copies: Number of copied training items (or groups) that triggers an exact copy test.
        verbatim_train: Number of samples that exactly match a training item.
        verbatim_holdout: Number of samples that exactly match a holdout item.
        near_copies: Number of samples that copy all or part of a training item: the count of `samples.is_copy`.
        mean_distance: Mean distance from a sample to its nearest real item.
        space: Name of the feature space in which distances were measured.
        space_description: Description of that feature space.
        checks: Every test, assumption check and guard, triggered or not.
        histogram: Proximity to the nearest training item, for the samples and for real items.
        closest: The closest (sample, training item) pairs, in ascending order of distance.
        leaks: Training items that samples are significantly close to, each with its best-scoring sample. The false
            discovery rate is at most 10%.
        verbatim: Each sample that exactly matches a real item, with the first such item of each split.
        samples: The match of every sample, which is also saved as samples.csv. `samples.to_frame()` gives a table.
        sources: Role and path of each input. Ignored by `==`.
        notes: What was ignored or assumed when the inputs were read.
        exhibits: Previews of the closest pairs, which contain training data. Empty if `shareable`.
        shareable: Whether the user's data was excluded from this result.

    Example:
        >>> import numpy as np
        >>> import byrote
        >>> train, holdout, samples = np.random.default_rng(0).standard_normal((3, 1000, 32))
        >>> samples[:20] = train[:20]
        >>> result = byrote.audit(train, samples, holdout)
        >>> result.verdict, result.verbatim_train
        ('copying', 20)
    """

    command: str = "audit"
    verdict: Verdict
    reason: str
    n_train: int
    n_holdout: int
    n_generated: int
    train_share: float | None = None
    expected_share: float | None = None
    share_interval: tuple[float, float] | None = None
    effective_samples: float | None = None
    excess: float | None = None
    excess_upper_bound: float | None = None
    samples_needed: int | None = None
    holdout_needed: int | None = None
    p_value: float | None = None
    closer_to_train: int | None = None
    closer_to_holdout: int | None = None
    tied: int | None = None
    overlap_kl: float | None = None
    overlap_kl_floor: float | None = None
    fewest_provable_copies: int | None = None
    verbatim_train: int
    verbatim_holdout: int | None = None
    near_copies: int | None = None
    mean_distance: float | None = None
    space: str
    space_description: str
    checks: list[Check]
    histogram: Histogram
    closest: list[Pair]
    leaks: list[Pair] = field(default_factory=list)
    verbatim: list[VerbatimMatch]
    samples: Matches = field(default_factory=Matches)
    sources: list[str] = field(default_factory=list, compare=False)
    notes: list[Note] = field(default_factory=list)
    exhibits: list[PairPreview] = field(default_factory=list)
    shareable: bool = False

    def list_files(self) -> dict[str, Content]:
        """List samples.csv."""
        return {SAMPLES_NAME: self.samples.encode_csv()} if self.samples.is_copy else {}

    def __repr__(self) -> str:
        return f"AuditResult(verdict={self.verdict!r}, reason={self.reason!r})"
