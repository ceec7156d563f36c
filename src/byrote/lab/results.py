"""Results of the experiments. Their field names are stored in result.json."""

from dataclasses import dataclass, field
from typing import Any

from byrote.runtime.results import RunIdentity
from byrote.stats.roc import Accuracy, Interval
from byrote.tasks.audit.results import AuditResult, Verdict
from byrote.tasks.sweep.results import SweepResult
from byrote.tasks.track.results import Bands


@dataclass(frozen=True)
class DemoCheckpoint:
    name: str
    step: int
    train_loss: float
    test_loss: float
    audit: AuditResult


@dataclass(frozen=True, kw_only=True)
class DemoResult(RunIdentity):
    command: str = "demo"
    checkpoints: list[DemoCheckpoint]
    sweep: SweepResult | None = None


@dataclass(frozen=True)
class Loss:
    """Cross-entropy, in nats per symbol."""

    at_100: float  # at t = 100, as in the paper's figures
    over_time: float


@dataclass(frozen=True)
class Recovery:
    """The fraction of symbols recovered by a U-turn. With a grammar, it is relative to belief propagation's."""

    train: float
    holdout: float


@dataclass(frozen=True)
class LabPoint:
    """The measurements of one model of a run. Lists over overlaps range from no equal symbol to all symbols equal."""

    at: int | float
    train_loss: Loss
    test_loss: Loss
    overlap_kl: float
    overlap_kl_floor: float
    overlaps: list[float]  # the fraction of samples at each overlap with the nearest training sequence
    overlap_deviations: list[float]  # standard deviations between generations
    broken_by_level: list[float]
    collapsed: bool  # more than half of the samples are the same sequence
    train_share: float
    verdict: Verdict
    u_turn: Recovery | None = None
    split_kl: float | None = None  # the divergence from the previous run's model at this step
    sample_pictures: list[str] = field(default_factory=list)  # the first few, as data URIs
    nearest_pictures: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class CurveSummary:
    """The minima of the curves and the bias onset.

    The KL minimum is None if every point is collapsed, and the onset is None if the last verdict is not positive.
    """

    overlap_kl_min_at: int | float | None
    test_loss_min_at: int | float
    test_loss_over_time_min_at: int | float
    bias_onset_at: int | float | None


@dataclass(frozen=True, kw_only=True)
class LabRun(CurveSummary):
    points: list[LabPoint]
    fair_overlaps: list[float]
    floor_loss: Loss | None  # belief propagation's, where there is a grammar
    sampler_kl: float | None = None  # the overlap KL of belief propagation, with the run's sampler
    folder: str = ""  # the checkpoint directory, relative to result.json


@dataclass(frozen=True, kw_only=True, repr=False)
class LabResult(RunIdentity, CurveSummary):
    """All runs of an experiment. The summary is of the mean curves and of the majority verdict."""

    command: str = "lab"
    experiment: str
    axis: str  # the quantity that `at` holds
    runs: list[LabRun]


@dataclass(frozen=True)
class TestbedKind:
    kind: str
    rows: int  # the number of training rows with such a caption
    memorized: int
    benign: int
    unclear: int
    example: str
    pictures: list[str] = field(default_factory=list)  # the image that `example` describes, then its samples


@dataclass(frozen=True, kw_only=True)
class TestbedResult(RunIdentity):
    command: str = "testbed"
    kinds: list[TestbedKind]
    wording_auc: float | None
    chance_copy_rate: float  # the copy rate of real images outside the training set


@dataclass(frozen=True)
class DetectorEvaluation:
    """A detector with the settings that scored best on the tuning prompts, evaluated on the test prompts."""

    detector: str
    settings: dict[str, Any]
    forwards: int
    accuracy: Accuracy
    false_positive_rate: float | None  # at a nominal rate of 1%; None with too few calibration prompts
    flagged_memorized: float | None
    lead_interval: Interval | None = None  # of the default's AUC minus this detector's
    error_ratio_interval: Interval | None = None  # of the default's 1 - AUC divided by this detector's


@dataclass(frozen=True)
class ZeroBoundary:
    """The fractions of prompts whose curvature is positive, at each step of the curves."""

    memorized: list[float]
    benign: list[float]


@dataclass(frozen=True)
class Outcome:
    """Metrics of the images generated for a set of prompts under one mitigation. The errors are standard errors."""

    n_prompts: int
    strength: float | None
    copy_rate_error: float
    fidelity_error: float
    copy_rate: float
    fidelity: float
    lifelike: float  # the precision: the fraction of images on the training manifold


@dataclass(frozen=True)
class MitigationComparison:
    classifier_accuracy: float  # on real images outside its training set
    real_lifelike: float  # the precision of those images
    benign: Outcome
    memorized: Outcome
    default: Outcome  # a failed prompt, which would not be served, is evaluated with its last embedding
    unchecked: Outcome  # the default without verification of the images
    verified: Outcome | None
    curves: dict[str, list[Outcome]]


@dataclass(frozen=True, kw_only=True, repr=False)
class GeometryResult(RunIdentity):
    command: str = "geometry"
    n_tuning: int
    n_calibration: int
    steps: list[int]  # of the curves, from the first of a generation to the last
    memorized: Bands
    benign: Bands
    zero_boundary: ZeroBoundary
    auc_along_generation: dict[str, list[float]]  # of the curves' two metrics, at `steps`
    levels: list[float]
    auc_by_level: dict[str, list[float]]  # without a generation
    auc_by_cost: dict[str, list[tuple[int, float]]]
    trials: list[DetectorEvaluation]  # the default comes first
    mitigation: MitigationComparison | None = None  # requires a testbed's training set and classifier
