"""The effect of a prompt on a model's predictions, Δ = ε(z, c) - ε(z, ∅), with a minimum of forward passes."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from byrote.diffusion import Condition, Denoiser
from byrote.diffusion.denoiser import get_batch_size, select_rows
from byrote.diffusion.loss import compute_target
from byrote.diffusion.noise import generate_item_noise
from byrote.errors import InputError
from byrote.runtime.hashes import hash_bytes

_NOISE_INDEX_OFFSET = 2**40  # separates the probes' noise from that of any generated sample
_MAX_SPECIALIZED_POINTS = 8
_ROUNDING_TOLERANCE = 1e-5  # relative to the prediction; a smaller difference is the network's rounding error


class _SharedPoint(NamedTuple):
    denoiser: Denoiser
    unconditional_prediction: Tensor


class SharedProbeCache:
    """The state that all prompts share: the noise, and the unconditional predictions at prompt-independent points.

    At the first few of those points, the outputs of the layers before the first cross-attention are cached too.

    Args:
        denoiser: A conditional model.
        seed: Seed of the noise.

    Raises:
        MissingCapabilityError: If `denoiser` has no unconditional branch.
    """

    def __init__(self, denoiser: Denoiser, seed: int = 0) -> None:
        self.denoiser = denoiser
        self.seed = seed
        self.null_condition = denoiser.null_condition(1)
        self._points: dict[tuple[int, str], _SharedPoint] = {}
        self._lock = threading.Lock()

    def noise(self, n: int) -> Tensor:
        """Generate a standard normal tensor that is the same for all prompts.

        Args:
            n: Index of the noise tensor. The same seed and index always give the same values.

        Returns:
            A tensor with the shape of one sample, on the model's device.
        """
        noise = next(generate_item_noise(self.seed, [_NOISE_INDEX_OFFSET + n], self.denoiser.shape, 1))[0]
        return noise.to(self.denoiser.device)

    def get_point(self, z: Tensor, t: int) -> _SharedPoint:
        """Return the cache entry for the unbatched `z` at step `t`, computing it on first use."""
        key = t, hash_bytes(z.detach().cpu().numpy().tobytes())
        with self._lock, torch.no_grad():
            if key not in self._points:
                should_specialize = len(self._points) < _MAX_SPECIALIZED_POINTS
                denoiser = self.denoiser.specialize_to_point() if should_specialize else self.denoiser
                self._points[key] = _SharedPoint(
                    denoiser, _predict_sample(denoiser, z[None], t, self.null_condition)[0]
                )
            return self._points[key]


def _predict_sample(denoiser: Denoiser, z: Tensor, t: int, condition: Condition) -> Tensor:
    return denoiser(z, torch.full((len(z),), t, device=z.device), condition).sample


class Field:
    """A model's predictions for a batch of prompts: the input of a detector.

    The predictions are differentiable with respect to `condition`. A point `z` without a batch axis is shared by all
    prompts, and costs one forward pass per prompt however often it is requested. A `z` with a batch axis has one point
    per prompt, so its unconditional prediction costs a forward pass too.

    Args:
        probes: The model, and the cache that all batches share.
        condition: The encoded prompts, as from `Denoiser.encode_text`.

    Attributes:
        count: Number of prompts.
        shape: Shape of one sample.
        schedule: The model's noise schedule.
        noise: `noise(n)` returns the standard normal tensor with index `n`, of shape `shape`, the same for all prompts.
        forwards: Number of forward passes per prompt so far.

    Example:
        A detector is a function from a Field to one score per prompt.

        >>> import byrote
        >>> from byrote.geometry import Field, SharedProbeCache
        >>> def compute_magnitude(field):
        ...     return field.difference(field.start(), field.step(0.5)).norm(dim=1)
        >>> model = byrote.load("testbed", device="cpu")
        >>> condition, _ = model.encode_text(["a dark dress", "a sneaker"])
        >>> compute_magnitude(Field(SharedProbeCache(model), condition)).shape
        torch.Size([2])
    """

    def __init__(self, probes: SharedProbeCache, condition: Condition) -> None:
        self.probes = probes
        self.condition = condition
        self.count = get_batch_size(condition)
        self.schedule = probes.denoiser.schedule
        self.shape = probes.denoiser.shape
        self.noise = probes.noise
        self.forwards = 0
        self._conditional_predictions: dict[int, Tensor] = {}  # by the id of a _SharedPoint

    def step(self, level: float) -> int:
        """Convert a noise level to a step of the schedule.

        Args:
            level: t / T, from 0 to 1. A generation starts at 1.

        Returns:
            The nearest step t, from 1 to T.

        Raises:
            InputError: If `level` is outside [0, 1].
        """
        if not 0 <= level <= 1:
            raise InputError(f"A detector's level must be a fraction of the schedule, from 0 to 1, got {level}.")
        return max(round(level * self.schedule.steps), 1)

    def scales(self, t: int) -> tuple[float, float]:
        """Return (alpha, sigma) at step `t`, such that z = alpha * sample + sigma * noise."""
        return float(self.schedule.alpha[t]), float(self.schedule.sigma[t])

    def radius(self, t: int) -> float:
        """Return sigma √d, the typical norm of the noise at step `t`, for samples of d values."""
        return self.scales(t)[1] * math.sqrt(math.prod(self.shape))

    def start(self, n: int = 0) -> Tensor:
        """Generate the pure noise that a generation starts from.

        Args:
            n: Index of the noise tensor.

        Returns:
            sigma_T * `noise(n)`, with the shape of one sample.
        """
        return self.scales(self.schedule.steps)[1] * self.noise(n)

    def prefetch(self, points: Sequence[tuple[Tensor, int]]) -> None:
        """Compute the conditional predictions at several shared points in one network call, if they fit in a batch.

        Args:
            points: The (z, t) that will be requested, each z without a batch axis.
        """
        denoiser = self.probes.denoiser
        requested = {id(self.probes.get_point(z, t)): (z, t) for z, t in points}
        missing = {key: point for key, point in requested.items() if key not in self._conditional_predictions}
        if missing and (self.forwards + len(missing)) * self.count <= denoiser.batch_size:
            latents, steps = zip(*missing.values(), strict=True)
            z = torch.stack(latents).repeat_interleave(self.count, 0)
            t = torch.tensor(steps).repeat_interleave(self.count, 0)
            condition = {name: torch.cat([value] * len(missing)) for name, value in self.condition.items()}
            predictions = denoiser(z, t.to(z.device), condition).sample.split(self.count)
            self._conditional_predictions.update(zip(missing, predictions, strict=True))
            self.forwards += len(missing)

    def bound(self, z: Tensor, t: int) -> Tensor:
        """Predict the clean sample conditioned on each prompt, x̂_c.

        Args:
            z: One point for all prompts, shape (*shape), or one point per prompt, shape (count, *shape).
            t: Step of the schedule.

        Returns:
            A tensor of shape (count, *shape).
        """
        if z.ndim > len(self.shape):
            return self._run(self.probes.denoiser, z, t, self.condition)
        point = self.probes.get_point(z, t)
        if id(point) not in self._conditional_predictions:
            batched_z = z.expand(self.count, *z.shape)
            self._conditional_predictions[id(point)] = self._run(point.denoiser, batched_z, t, self.condition)
        return self._conditional_predictions[id(point)]

    def free(self, z: Tensor, t: int) -> Tensor:
        """Predict the clean sample unconditionally, x̂_∅.

        Args:
            z: One point for all prompts, shape (*shape), or one point per prompt, shape (count, *shape).
            t: Step of the schedule.

        Returns:
            A tensor with the shape of `z`.
        """
        if z.ndim == len(self.shape):
            return self.probes.get_point(z, t).unconditional_prediction
        null_condition = {
            name: value.expand(self.count, *value.shape[1:]) for name, value in self.probes.null_condition.items()
        }
        return self._run(self.probes.denoiser, z, t, null_condition)

    def predict_both(self, z: Tensor, t: int) -> tuple[Tensor, Tensor]:
        """Return `bound` and `free` at one point per prompt, from one network call if both fit in a batch."""
        denoiser = self.probes.denoiser
        if torch.is_grad_enabled() or 2 * self.count > denoiser.batch_size:
            return self.bound(z, t), self.free(z, t)
        self.forwards += 2
        null = self.probes.null_condition
        condition = {name: torch.cat([value, null[name].expand_as(value)]) for name, value in self.condition.items()}
        conditional, unconditional = _predict_sample(denoiser, torch.cat([z, z]), t, condition).chunk(2)
        return conditional, unconditional

    def difference(self, z: Tensor, t: int) -> Tensor:
        """Compute Δ = ε(z, c) - ε(z, ∅) = (alpha / sigma) (x̂_∅ - x̂_c) for each prompt.

        At alpha = 0 the factor alpha / sigma is omitted. A Δ within the network's rounding error is exactly zero.

        Args:
            z: One point for all prompts, shape (*shape), or one point per prompt, shape (count, *shape).
            t: Step of the schedule.

        Returns:
            The flattened Δ, shape (count, d), for samples of d values.
        """
        return self.compute_difference(self.bound(z, t), self.free(z, t), t)

    def compute_difference(self, conditional: Tensor, unconditional: Tensor, t: int) -> Tensor:
        """Compute Δ as `difference` does, from existing predictions of the clean sample."""
        alpha, sigma = self.scales(t)
        difference = (unconditional - conditional).flatten(1)
        difference_norm = difference.norm(dim=1, keepdim=True)
        is_negligible = difference_norm < _ROUNDING_TOLERANCE * conditional.flatten(1).norm(dim=1, keepdim=True)
        return (alpha / sigma or 1) * difference.masked_fill(is_negligible, 0)

    def convert_to_output(self, sample: Tensor, z: Tensor, t: int) -> Tensor:
        """Convert a predicted clean sample at `z` back to the raw output of the network."""
        alpha, sigma = self.scales(t)
        return compute_target(self.probes.denoiser.objective, sample, (z - alpha * sample) / sigma, alpha, sigma)

    def _run(self, denoiser: Denoiser, z: Tensor, t: int, condition: Condition) -> Tensor:
        """Run one forward pass per prompt. Beyond one batch in total, gradient checkpointing keeps memory constant."""
        self.forwards += 1
        batch_size = denoiser.batch_size
        predictions = []
        for start in range(0, self.count, batch_size):
            rows = slice(start, start + batch_size)
            arguments = denoiser, z[rows], t, select_rows(condition, rows)
            if torch.is_grad_enabled() and self.forwards * self.count > batch_size:
                predictions.append(checkpoint(_predict_sample, *arguments, use_reentrant=False))
            else:
                predictions.append(_predict_sample(*arguments))
        return torch.cat(predictions)


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Scale `vectors` to unit norm along the last axis. A zero vector stays zero."""
    norms = vectors.norm(dim=-1, keepdim=True)
    return vectors / norms.masked_fill(norms == 0, 1)
