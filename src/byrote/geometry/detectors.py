"""Detectors: functions from a Field to one score per prompt, which is high for memorized prompts.

The notation is Δ = ε(z, c) - ε(z, ∅), with x̂ for the predicted sample and d for its number of values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from byrote.errors import InputError
from byrote.geometry.curvature import Center, Curvature, Estimate, get_antithetic_points, get_pair_indices
from byrote.geometry.field import Field, normalize_vectors

_MAX_SAMPLE_RMS = 4  # of x̂, into which a tiny alpha amplifies the errors of a noise prediction
Detector = Callable[[Field], Tensor | Estimate]
FIRST_DDIM_LEVEL = 0.982  # the first of Stable Diffusion's 50 steps, at which the published detectors are evaluated


def run_detector(detector: Detector, field: Field) -> Estimate:
    """Run `detector` on `field`, validate the shape of its scores, and return them as an Estimate."""
    output = detector(field)
    estimate = output if isinstance(output, Estimate) else Estimate(output, None)
    if not isinstance(estimate.value, Tensor) or estimate.value.shape != (field.count,):
        actual = f"shape {tuple(estimate.value.shape)}" if isinstance(estimate.value, Tensor) else type(output).__name__
        raise InputError(
            f"The detector must return one score for each prompt, as a tensor of shape ({field.count},), got {actual}."
        )
    return estimate


def _average_over_draws(draws: int, compute_score: Callable[[int], Tensor]) -> Tensor:
    if draws < 1:
        raise InputError(f"A detector's draws must be at least 1, got {draws}.")
    return torch.stack([compute_score(noise_index) for noise_index in range(draws)]).mean(0)


def _compute_clamped_log(values: Tensor) -> Tensor:
    return values.clamp_min(1e-12).log()


@dataclass(frozen=True)
class Magnitude:
    """The detector ‖Δ‖, evaluated on pure noise (Wen et al., 2024).

    Args:
        level: Noise level t / T, from 0 to 1.
        draws: Number of noise tensors to average over.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Magnitude
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Magnitude(level=0.2, draws=4))
    """

    level: float = 1.0
    draws: int = 1

    def __call__(self, field: Field) -> Tensor:
        """Return one score per prompt, shape (field.count,). An invalid setting raises InputError."""
        t = field.step(self.level)
        return _average_over_draws(self.draws, lambda index: field.difference(field.start(index), t).norm(dim=1))


@dataclass(frozen=True)
class Sharpness:
    """The detector ‖(H_c - H_∅) s_Δ‖², which equals ‖J Δ‖² / sigma⁴ for the Jacobian J of Δ (Jeon et al., 2025).

    J Δ is a finite difference, because fused attention has no forward-mode derivative.

    Args:
        level: Noise level t / T, from 0 to 1.
        draws: Number of noise tensors over which the norm is averaged, before it is squared.
        reach: Step size of the finite difference, as a fraction of the noise's norm sigma √d.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Sharpness
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Sharpness(level=0.5))
    """

    level: float = 1.0
    draws: int = 1
    reach: float = 0.02

    def __call__(self, field: Field) -> Tensor:
        """Return one score per prompt, shape (field.count,). An invalid setting raises InputError."""
        t = field.step(self.level)
        sigma = field.scales(t)[1]
        step_size = self.reach * field.radius(t)

        def compute_score(noise_index: int) -> Tensor:
            z = field.start(noise_index)
            difference = field.difference(z, t)
            shifted_z = z - step_size * normalize_vectors(difference).unflatten(1, field.shape)
            derivative_norm = (field.difference(shifted_z, t) - difference).norm(dim=1) / step_size
            return derivative_norm * difference.norm(dim=1) / sigma**2

        return _average_over_draws(self.draws, compute_score) ** 2

    def get_revision(self) -> str:
        """Describe how the scores differ from those of byrote 0.1, or return "" if they do not."""
        return "it now averages the norms of its draws, not their squares, as its authors' code does" * (self.draws > 1)


@dataclass(frozen=True)
class Anisotropy:
    """The detector ‖Δ‖ + weight · cos(out_∅, out_c - out_∅) (Asthana and Belagiannis, 2026).

    `out` is the network's raw output. The cosine is over the channels of each pixel, and is then averaged. Both terms
    are evaluated on the same pure noise. The default levels are the first and the third-last of 50 DDIM steps.

    Args:
        level: Noise level t / T of the norm, from 0 to 1.
        draws: Number of noise tensors to average over.
        low_level: Noise level of the cosine, from 0 to 1.
        weight: Coefficient of the cosine. None selects the authors' 2 for a model that predicts the noise, and for any
            other their 0.1 of v-prediction.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Anisotropy
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Anisotropy(low_level=0.1))
    """

    level: float = FIRST_DDIM_LEVEL
    draws: int = 1
    low_level: float = 0.042
    weight: float | None = None

    def __call__(self, field: Field) -> Tensor:
        """Return one score per prompt, shape (field.count,). An invalid setting raises InputError."""
        t = field.step(self.low_level)

        def compute_cosine(noise_index: int) -> Tensor:
            z = field.start(noise_index)
            conditional, unconditional = (
                field.convert_to_output(x, z, t) for x in (field.bound(z, t), field.free(z, t))
            )
            cosines = torch.cosine_similarity(unconditional[None], conditional - unconditional, dim=1)
            return cosines.reshape(field.count, -1).mean(1) * field.difference(z, t).any(1)

        default_weight = 2.0 if field.probes.denoiser.objective == "noise" else 0.1
        weight = default_weight if self.weight is None else self.weight
        return Magnitude(self.level, self.draws)(field) + weight * _average_over_draws(self.draws, compute_cosine)

    def get_revision(self) -> str:
        """Describe how the scores differ from those of byrote 0.1."""
        return "it now averages a cosine per pixel of the raw outputs, as its authors' code does"


@dataclass(frozen=True)
class Hybrid:
    """The detector log ‖Δ‖ + weight · flux, with both terms measured at the probe points of `Curvature`.

    The poster (Brokman et al.) gives no formula for its hybrid.

    Args:
        level: Noise level t / T, from 0 to 1.
        pairs: Number of antithetic pairs of directions.
        centre: `"noise"`, `"free"` or `"own"`, as in `Curvature`.
        weight: Coefficient of the flux.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Hybrid
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Hybrid(weight=4.0))
    """

    level: float = 0.6
    pairs: int = 2
    centre: Center = "noise"
    weight: float = 8.0

    def __call__(self, field: Field) -> Tensor:
        """Return one score per prompt, shape (field.count,). An invalid setting raises InputError."""
        measurements = Curvature(self.level, self.pairs, self.centre).measure_sphere(field)
        return _compute_clamped_log(measurements.magnitude.mean(1)) + self.weight * measurements.flux.mean(1)


@dataclass(frozen=True)
class Rigidity:
    """The detector log ‖Δ‖ + weight · (1 - div x̂_c / div x̂_∅), on spheres around pure noise.

    By Tweedie's formula, div x̂ is proportional to the variance of the clean sample given z. The second term
    therefore grows as the prompt narrows the posterior, and is 1 if the prompt determines one image. It is no true
    fraction of that variance, since the probes lie farther out than noised samples do.

    Args:
        level: Midpoint of the noise levels t / T, from 0 to 1.
        pairs: Number of antithetic pairs of directions, each at its own level. A single pair is at `level`.
        spread: The pairs' levels are evenly spaced from `level + spread` to `level - spread`.
        weight: Coefficient of the second term.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Rigidity
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Rigidity(pairs=3))
    """

    level: float = 0.55
    pairs: int = 2
    spread: float = 0.25
    weight: float = 5.0

    def __call__(self, field: Field) -> Tensor:
        """Return one score per prompt, shape (field.count,). An invalid setting raises InputError."""
        middle_step = field.step(self.level)
        max_step = field.schedule.steps
        probe_pairs = []
        for pair_index in get_pair_indices(self.pairs):
            relative_offset = 1 - 2 * pair_index / (self.pairs - 1) if self.pairs > 1 else 0
            t = min(max(round(middle_step + relative_offset * self.spread * max_step), 1), max_step)
            probe_pairs.append((t, *get_antithetic_points(field, field.start(), t, pair_index)))
        field.prefetch([(z, t) for t, _, *points in probe_pairs for z in points])
        scores = []
        for t, direction, z_plus, z_minus in probe_pairs:
            # Both divergences are estimated up to the same factor, which cancels in their ratio.
            conditional = (field.bound(z_plus, t) - field.bound(z_minus, t)).flatten(1) @ direction
            unconditional = (field.free(z_plus, t) - field.free(z_minus, t)).flatten() @ direction
            magnitude = (field.difference(z_plus, t).norm(dim=1) + field.difference(z_minus, t).norm(dim=1)) / 2
            variance_reduction = (unconditional - conditional) / unconditional.abs().clamp_min(1e-12)
            variance_reduction = variance_reduction.masked_fill(magnitude == 0, 0)
            scores.append(_compute_clamped_log(magnitude) + self.weight * variance_reduction)
        return torch.stack(scores).mean(0)

    def get_optimization_objective(self) -> "Rigidity":
        """Return the detector that mitigation minimizes: a single pair at the lowest level.

        Image details are determined at that level, and the content that the prompt describes at the higher ones.
        """
        return replace(self, level=max(self.level - self.spread * (self.pairs > 1), 0), pairs=1)


@dataclass(frozen=True)
class Rollout:
    """The default detector: log ‖Δ‖ + weight · cos(Δ, noise), at the end of a short guided generation.

    A prompt that also has other images shows its memorized one only near that image, which probes of pure noise miss.
    Each step adds new noise to the guided x̂. By Stein's lemma, the cosine with the last noise grows as the prompt
    narrows the posterior. With `weight=0`, this is Wen et al.'s magnitude at the last step.

    Args:
        level: Noise level t / T of the last step, from 0 to 1. The steps are evenly spaced from level 1. At a higher
            one, the unconditional branch denoises a heavily duplicated image as well, and Δ vanishes.
        steps: Number of steps, at least 2. The first costs one forward pass, and each other two.
        guidance: Guidance scale of the first step. Step n has 1 + (guidance - 1) / n, since a constant scale overshoots
            an image that the prompt has already selected.
        weight: Coefficient of the cosine.
        draws: Number of generations to average over.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Rollout
        >>> result = byrote.scan("testbed", ["a dark dress"], detector=Rollout(steps=2, level=0.5))
    """

    level: float = 0.1
    steps: int = 3
    guidance: float = 3.0
    weight: float = 1.0
    draws: int = 1

    def __call__(self, field: Field) -> Tensor:
        """Return one score per prompt, shape (field.count,). An invalid setting raises InputError."""
        if self.steps < 2:
            raise InputError(f"The steps of the rollout detector must be at least 2, got {self.steps}.")
        first_step, last_step = field.schedule.steps, field.step(self.level)
        later_steps = torch.linspace(first_step, last_step, self.steps).round().long().tolist()[1:]

        def compute_score(draw: int) -> Tensor:
            z = field.start(draw * self.steps)
            conditional, unconditional = field.bound(z, first_step), field.free(z, first_step)
            for number, t in enumerate(later_steps, 1):
                (alpha, sigma), noise = field.scales(t), field.noise(draw * self.steps + number)
                guidance = 1 + (self.guidance - 1) / number
                guided = unconditional + guidance * (conditional - unconditional)
                z = alpha * guided.renorm(2, 0, _MAX_SAMPLE_RMS * noise.numel() ** 0.5) + sigma * noise
                conditional, unconditional = field.predict_both(z, t)
            difference = field.compute_difference(conditional, unconditional, last_step)
            cosine = normalize_vectors(difference) @ normalize_vectors(noise.flatten())
            return _compute_clamped_log(difference.norm(dim=1)) + self.weight * cosine

        return _average_over_draws(self.draws, compute_score)


DETECTORS: dict[str, type] = {
    cls.__name__.lower(): cls for cls in (Rollout, Rigidity, Magnitude, Sharpness, Anisotropy, Curvature, Hybrid)
}
DEFAULT_DETECTOR = "rollout"
