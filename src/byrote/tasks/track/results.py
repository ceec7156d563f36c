"""The result of tracking prompts."""

from dataclasses import dataclass

from byrote.runtime.results import RunIdentity


@dataclass(frozen=True)
class Band:
    """The 5th, 50th and 95th percentiles over a set of prompts, with one value per step."""

    low: list[float]
    median: list[float]
    high: list[float]


@dataclass(frozen=True)
class Bands:
    """The percentile bands of curvature and magnitude over `count` prompts."""

    count: int
    curvature: Band
    magnitude: Band


@dataclass(frozen=True)
class TrackedPrompt:
    """The measurements of one prompt. Each list has one entry per step of `TrackResult.steps`.

    Attributes:
        prompt: The text of the prompt.
        truncated: Whether the prompt exceeds a text encoder's token limit.
        curvature: κΔ around the conditional prediction.
        curvature_error: The Monte Carlo standard error of `curvature`.
        magnitude: ‖Δ‖ on the sampling trajectory.
        pictures: The predicted images as data URIs. Empty if the model cannot decode its samples.
    """

    prompt: str
    truncated: bool
    curvature: list[float]
    curvature_error: list[float]
    magnitude: list[float]
    pictures: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class TrackResult(RunIdentity):
    """The result of `byrote.track`: curvature and magnitude along each prompt's sampling trajectory.

    Attributes:
        steps: Up to ten steps t of the schedule at which the prompts were measured, in descending order.
        prompts: One TrackedPrompt per prompt, in input order, with `curvature`, `curvature_error`, `magnitude` and
            `pictures` at each step.
        benign: The percentile bands of the benign prompts. `benign.curvature` and `benign.magnitude` each have `low`,
            `median` and `high`, with one value per step.
        benign_source: A description of where the benign prompts came from.
        caveat: A warning that a curve inside the band does not rule out memorization.

    Example:
        >>> import byrote
        >>> result = byrote.track("testbed", "a dark dress", band=5)
        >>> len(result.prompts[0].curvature) == len(result.benign.curvature.high) == len(result.steps)
        True
    """

    command: str = "track"
    steps: list[int]
    prompts: list[TrackedPrompt]
    benign: Bands
    benign_source: str
    caveat: str = "A curve inside the band does not clear a prompt. A scan gives flags with a known error rate."
