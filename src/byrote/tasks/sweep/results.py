"""The result of a sweep. Its attributes are the keys of result.json."""

from dataclasses import dataclass, field
from typing import Literal

from byrote.data.samples import Note
from byrote.features.previews import Id
from byrote.runtime.results import KeyAccess, RunIdentity
from byrote.tasks.audit.results import AuditResult, Check, Verdict

CheckpointStatus = Literal["recommended", "qualifies", "fails", "unproven", "not_confirmed"]


@dataclass(frozen=True)
class CopiedItem(KeyAccess):
    """A training image, with the number of samples that closely copy it."""

    train: Id
    count: int
    picture: str = ""


@dataclass(frozen=True, kw_only=True)
class SubjectMetrics(KeyAccess):
    """The measurements of a fine-tune without a holdout, on one set of prompts.

    Attributes:
        prompts: "captions", "trigger", "prompts" (the user's), or "samples" (the trainer's).
        n_samples: Number of samples.
        copy_rate: Fraction of samples that `CopyIndex` matches at a threshold of 0.5, which includes blurred copies.
        copy_interval: Its 95% confidence interval.
        fidelity: Mean cosine similarity of DINOv2 features between the other samples and the training images.
        diversity: One minus the mean similarity of the samples to each other.
        copied_items: The most copied training images.
        pictures: The first samples, as data URIs. Their prompts and seeds are the same for every checkpoint.
        picture_prompts: Their prompts.
    """

    prompts: str
    n_samples: int
    copy_rate: float
    copy_interval: tuple[float, float]
    fidelity: float | None
    diversity: float | None
    copied_items: list[CopiedItem]
    pictures: list[str]
    picture_prompts: list[str]


@dataclass(frozen=True, kw_only=True)
class Checkpoint(KeyAccess):
    """The measurements and the status of one checkpoint in a `SweepResult`.

    An attribute is None if the inputs cannot measure it: sample files have no losses, for example.

    Attributes:
        step: Training step.
        name: File or directory name, "step N", "final" or "the base model".
        content_hash: Hash of the checkpoint's files, weights or outputs.
        train_loss: Mean denoising loss on training items, at the noise levels `SweepResult.loss_steps`.
        test_loss: The same loss on holdout items.
        membership_auc: AUC of a loss-based membership inference attack. Chance is 0.5.
        membership_tpr: True positive rate of that attack at a false positive rate of 1%. Requires 100 holdout units.
        overlap_kl: Overlap KL of the screening samples, whose count and noise are the same for all checkpoints.
        overlap_kl_floor: Mean of `overlap_kl` for a non-memorizing model.
        audit: Audit of the confirmation samples, or else of the screening samples.
        confirming: Whether `audit` is of confirmation samples. Always true for sample files.
        train_share: The train share of `audit`.
        verdict: The verdict of `audit`.
        excess_bound: Upper bound on the excess of `audit`, corrected for the number of checkpoints.
        near_copy_rate: Fraction of samples that copy all or part of a training item.
        near_copy_interval: 95% confidence interval of `near_copy_rate`.
        subject: For a fine-tune on images without a holdout, its copy rate, fidelity and diversity by set of prompts.
        copy_bound: Upper bound on every copy rate of `subject`, corrected for the number of checkpoints. It is no lower
            than that of an earlier checkpoint whose rate reaches the tolerance.
        flaw: Why the samples are uninformative about the model, for example because they are noise. Otherwise empty.
        standing: "recommended" (the best that qualifies), "qualifies", "fails" (there is evidence against it),
            "unproven" (too little evidence to pass) or "not_confirmed" (screened only).
        why: The reason for `standing`.

    Example:
        >>> result = byrote.read_result("byrote-sweep")  # doctest: +SKIP
        >>> for checkpoint in result.checkpoints:  # doctest: +SKIP
        ...     print(checkpoint.step, checkpoint.standing, checkpoint.why)
    """

    step: int
    name: str
    content_hash: str
    train_loss: float | None = None
    test_loss: float | None = None
    membership_auc: float | None = None
    membership_tpr: float | None = None
    overlap_kl: float | None = None
    overlap_kl_floor: float | None = None
    audit: AuditResult | None = None
    confirming: bool = False
    train_share: float | None = None
    verdict: Verdict = "inconclusive"
    excess_bound: float | None = None
    near_copy_rate: float | None = None
    near_copy_interval: tuple[float, float] | None = None
    subject: list[SubjectMetrics] = field(default_factory=list)
    copy_bound: float | None = None
    flaw: str = ""
    standing: CheckpointStatus = "not_confirmed"
    why: str = ""

    @property
    def copy_rate(self) -> float | None:
        """The highest copy rate of `subject`."""
        return max((metrics.copy_rate for metrics in self.subject), default=None)

    @property
    def fidelity(self) -> float | None:
        """The mean fidelity of `subject`."""
        return _compute_mean([metrics.fidelity for metrics in self.subject])

    @property
    def diversity(self) -> float | None:
        """The mean diversity of `subject`."""
        return _compute_mean([metrics.diversity for metrics in self.subject])


def _compute_mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


@dataclass(frozen=True)
class Risk(KeyAccess):
    """A training item that the membership inference attack ranks highly.

    Attributes:
        train: Id of the item, or its row index if the result is shareable.
        score: Decrease in its log loss from the baseline model.
        holdout_share: Fraction of the holdout items with at least this score.
        picture: The image as a data URI, or empty.
    """

    train: Id
    score: float
    holdout_share: float
    picture: str = ""


@dataclass(frozen=True, kw_only=True, repr=False)
class SweepResult(RunIdentity):
    """The result of `byrote.sweep`, and of `byrote.Monitor`.

    Attributes:
        command: Always "sweep".
        recommended_step: Step of the qualifying checkpoint with the lowest test loss (without losses, the lowest
            overlap KL; without a holdout, the best fidelity). None if no checkpoint qualifies.
        reason: The conclusion, its evidence and the recommended action.
        test_loss_cost: The recommended checkpoint's test loss minus the lowest test loss.
        test_loss_min_step: Step with the lowest test loss.
        overlap_kl_min_step: Step with the lowest overlap KL.
        bias_onset_step: First step from which every verdict is "biased" or "copying".
        checkpoints: The evaluated checkpoints, in step order.
        base: The base model's measurements, if a base pipeline was given.
        n_train: Number of training items.
        n_holdout: Number of holdout items.
        premises: The assumption checks on the split, and the positive control. If one fails, no checkpoint qualifies.
        loss_steps: Schedule steps (noise levels) at which the losses were computed.
        loss_items: Number of items with losses: in the training set, and in the holdout if there is one.
        caption_coverage: Fraction of training items whose caption or condition a full confirmation samples.
        at_risk_step: Step of the checkpoint that `at_risk` refers to: the recommended one, or else the one with the
            lowest test loss.
        at_risk: The training items with the highest membership scores, in descending order.
        skipped: Each checkpoint that could not be evaluated, with the cause.
        notes: What was ignored or assumed when the run was read.

    Example:
        >>> result = byrote.sweep("run", "data/train", "data/holdout")  # doctest: +SKIP
        >>> print(result.recommended_step, result.reason)  # doctest: +SKIP
    """

    command: str = "sweep"
    recommended_step: int | None
    reason: str
    test_loss_cost: float | None
    test_loss_min_step: int | None
    overlap_kl_min_step: int | None
    bias_onset_step: int | None
    checkpoints: list[Checkpoint]
    base: Checkpoint | None = None
    n_train: int
    n_holdout: int
    premises: list[Check]
    loss_steps: list[int] = field(default_factory=list)
    loss_items: list[int] = field(default_factory=list)
    caption_coverage: float | None = None
    at_risk_step: int | None = None
    at_risk: list[Risk] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"SweepResult(recommended_step={self.recommended_step}, reason={self.reason!r})"
