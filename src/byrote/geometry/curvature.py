"""The poster's criterion: the mean curvature of log p(z | c) - log p(z), from the flux of its normalized gradient."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from byrote.errors import InputError
from byrote.geometry.field import Field, normalize_vectors

Center = Literal["noise", "free", "own"]


class Estimate(NamedTuple):
    """Scores with their Monte Carlo standard errors. A detector may return this instead of a plain tensor.

    Attributes:
        value: One score per prompt, shape (prompt_count,).
        error: The standard error of each score, shape (prompt_count,), or None if it is unknown.

    Example:
        >>> import torch
        >>> from byrote.geometry import Estimate
        >>> def estimate_magnitude(field):
        ...     norms = torch.stack([field.difference(field.start(n), field.step(1.0)).norm(dim=1) for n in range(4)])
        ...     return Estimate(norms.mean(0), norms.std(0) / 4**0.5)
    """

    value: Tensor
    error: Tensor | None


class SphereMeasurements(NamedTuple):
    """Measurements at y = center ± R n, with R = sigma √d.

    Both tensors have shape (prompt_count, pair_count), and each entry is the mean over the two points of a pair.
    """

    flux: Tensor  # ⟨Δ(y) / ‖Δ(y)‖, n⟩
    magnitude: Tensor  # ‖Δ(y)‖
    surface_to_volume_ratio: float  # d / R

    def estimate_curvature(self) -> Estimate:
        """Estimate κΔ = (d / R) mean flux: minus the divergence of ŝΔ, averaged over the ball. Positive at a peak."""
        pair_count = self.flux.shape[1]
        ratio = self.surface_to_volume_ratio
        error = ratio * self.flux.detach().std(1) / math.sqrt(pair_count) if pair_count > 1 else None
        return Estimate(ratio * self.flux.mean(1), error)


def get_antithetic_points(field: Field, center: Tensor, t: int, pair_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a flattened unit direction n, and center ± R n. A field's constant component cancels over the pair."""
    direction = normalize_vectors(field.noise(1 + pair_index).flatten())
    offset = field.radius(t) * direction.view(field.shape)
    return direction, center + offset, center - offset


def get_pair_indices(pairs: int) -> range:
    """Validate a detector's `pairs` setting, and return the indices of the pairs."""
    if pairs < 1:
        raise InputError(f"A detector's pairs must be at least 1, got {pairs}.")
    return range(pairs)


def probe_sphere(field: Field, center: Tensor, t: int, pairs: int) -> SphereMeasurements:
    """Measure the flux and magnitude of Δ at `pairs` antithetic pairs of points on the sphere around `center`."""
    fluxes, magnitudes = [], []
    for pair_index in get_pair_indices(pairs):
        direction, *points = get_antithetic_points(field, center, t, pair_index)
        difference_plus, difference_minus = (field.difference(point, t) for point in points)
        fluxes.append((normalize_vectors(difference_plus) - normalize_vectors(difference_minus)) @ direction / 2)
        magnitudes.append((difference_plus.norm(dim=1) + difference_minus.norm(dim=1)) / 2)
    ratio = math.prod(field.shape) / field.radius(t)
    return SphereMeasurements(torch.stack(fluxes, 1), torch.stack(magnitudes, 1), ratio)


def compute_center(field: Field, centre: Center | Tensor, t: int) -> Tensor:
    """Compute the center of the sphere from a detector's `centre` setting.

    The poster uses alpha z₀, with z₀ given or predicted at the first step. Its authors' code uses the initial noise.
    """
    initial_noise = field.start()
    initial_step = field.schedule.steps
    match centre:
        case "noise":
            return initial_noise
        case "free":
            clean_sample = field.free(initial_noise, initial_step)
        case "own":
            clean_sample = field.bound(initial_noise, initial_step)
        case Tensor():
            clean_sample = centre.to(initial_noise)
        case _:
            raise InputError(f"centre must be noise, free, own or a tensor, got {centre!r}.")
    return field.scales(t)[0] * clean_sample


@dataclass(frozen=True)
class Curvature:
    """The detector κΔ: the mean curvature of log p(z | c) - log p(z), averaged over a ball (Brokman et al.).

    For unit directions n and R = sigma √d, κΔ = (d / R) mean ⟨Δ(y) / ‖Δ(y)‖, n⟩ at y = center + R n. It is positive at
    a peak.

    Args:
        level: Noise level t / T, from 0 to 1.
        pairs: Number of antithetic pairs ± n. The standard error requires at least 2.
        centre: The center of the ball. `"noise"` is the initial noise. The others are alpha times a clean sample: the
            conditional prediction at the first step for `"own"`, the unconditional one for `"free"`, or a given tensor
            with the shape of one sample, such as an encoded image.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Curvature
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Curvature(pairs=4, centre="free"))
    """

    level: float = 0.02
    pairs: int = 2
    centre: Center | Tensor = "own"

    def measure_sphere(self, field: Field) -> SphereMeasurements:
        """Measure the flux and magnitude of Δ on the sphere that the settings define."""
        t = field.step(self.level)
        return probe_sphere(field, compute_center(field, self.centre, t), t, self.pairs)

    def __call__(self, field: Field) -> Estimate:
        """Score the prompts of `field`.

        Returns:
            κΔ and its standard error, each of shape (field.count,). The error is None if `pairs` is 1.

        Raises:
            InputError: If `level`, `pairs` or `centre` is invalid.
        """
        return self.measure_sphere(field).estimate_curvature()
