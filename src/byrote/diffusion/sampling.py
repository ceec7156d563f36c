"""Sampling by the reverse diffusion process."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion.denoiser import Condition, Denoiser, select_rows
from byrote.diffusion.noise import generate_item_noise


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    count: int,
    *,
    seed: int = 0,
    steps: int | Sequence[int] | None = None,
    condition: Condition | None = None,
    start: Tensor | None = None,
    stochastic: bool = True,
    second_order: bool = False,
    clip: float | None = None,
    first_item: int = 0,
    items: Sequence[int] | None = None,
    batch_size: int = 1024,
    step_callback: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Generate samples with DDPM's ancestral sampler or with DDIM.

    A step from t to an earlier s samples q(z_s | z_t, x̂), which with r = (alpha_t sigma_s / alpha_s sigma_t)² is
    N(alpha_s x̂ + sigma_s √r ε̂, sigma_s² (1 - r)). A sample's noise depends only on `seed` and the sample's index, so
    the batch size does not affect it. `denoiser.serving` is not applied; for guidance, pass `denoiser.guided(scale)`.

    Args:
        denoiser: The model to sample.
        count: Number of samples.
        seed: Seed of the noise.
        steps: A number of evenly spaced steps, a sequence of the schedule's steps to visit, or None for all of them.
        condition: Tensors with `count` rows each, on the denoiser's device.
        start: Clean items, shape (count, *denoiser.shape). They are noised to the highest step and replace pure noise.
        stochastic: If False, r is 1, which gives DDIM, and for a flow Euler's method.
        second_order: Whether to extrapolate x̂ along its last change to the midpoint of the step in log(alpha / sigma),
            following the stochastic DPM-Solver++ of Lu et al. (2022).
        clip: Clamps x̂ to [-clip, clip] at each step.
        first_item: Index of the first sample. The others follow consecutively.
        items: The index of each sample, instead of `first_item`. Samples with equal indices get equal noise.
        batch_size: Number of samples per forward pass.
        step_callback: Called with t, z and x̂ at every step of every batch.

    Returns:
        The samples on the CPU, shape (count, *denoiser.shape).

    Example:
        >>> from byrote.diffusion import NetworkDenoiser, Schedule
        >>> denoiser = NetworkDenoiser(lambda z, t: z.tanh(), Schedule.linear(), (8,), "sample")
        >>> sample(denoiser, 16, seed=0, steps=20).shape
        torch.Size([16, 8])
    """
    alpha, sigma = denoiser.schedule.alpha.tolist(), denoiser.schedule.sigma.tolist()
    last_step = denoiser.schedule.steps
    requested_steps = (
        [0, *steps] if isinstance(steps, Sequence) else np.linspace(0, last_step, (steps or last_step) + 1).round()
    )
    times = np.unique(requested_steps).astype(int)[::-1].tolist()
    items = items or range(first_item, first_item + count)
    batches = []
    for offset in range(0, count, batch_size):
        rows = slice(offset, offset + batch_size)
        batch_condition = condition and select_rows(condition, rows)
        noise_draws = generate_item_noise(seed, items[rows], denoiser.shape, len(times) if stochastic else 1)
        noise = (draw.to(denoiser.device) for draw in noise_draws)
        z = sigma[times[0]] * next(noise)
        previous = None
        if start is not None:
            z += alpha[times[0]] * start[rows].to(z)
        for t, s in pairwise(times):
            x, direction, _ = denoiser(z, torch.full((len(z),), t, device=z.device), batch_condition)
            if clip:
                x = x.clamp(-clip, clip)
                direction = (z - alpha[t] * x) / sigma[t]
            if step_callback:
                step_callback(t, z, x)
            r = (alpha[t] * sigma[s] / (alpha[s] * sigma[t])) ** 2
            if stochastic:
                direction = r**0.5 * direction + (1 - r) ** 0.5 * next(noise)
            z = alpha[s] * x + sigma[s] * direction
            if second_order and r > 0:
                step_size = -math.log(r)
                weight = 1 - (r if stochastic else r**0.5)
                if previous:
                    previous_x, previous_step_size = previous
                    z += alpha[s] * weight * step_size / (2 * previous_step_size) * (x - previous_x)
                previous = x, step_size
        batches.append(z.cpu())
    return torch.cat(batches)
