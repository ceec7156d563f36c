"""Diffusion of symbol sequences, represented as one-hot vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import Denoiser, Schedule, sample

# Above this alpha / sigma, noise flips a symbol to any particular other symbol with a probability below 1e-6.
_SATURATION_RATIO = 7


def one_hot(sequences: np.ndarray, n_symbols: int) -> Tensor:
    """Encode symbol sequences as one-hot vectors.

    Args:
        sequences: Integer symbols from 0 to `n_symbols` - 1, shape (count, length).
        n_symbols: Size of the alphabet.

    Returns:
        A float32 tensor of shape (count, length, n_symbols). `argmax(-1)` inverts the encoding.

    Example:
        >>> import numpy as np
        >>> from byrote.lab import one_hot
        >>> one_hot(np.array([[0, 2]]), 3).tolist()
        [[[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]]
    """
    return torch.nn.functional.one_hot(torch.tensor(sequences, dtype=torch.long), n_symbols).float()


def compute_log_likelihoods(schedule: Schedule, z: Tensor, t: Tensor) -> Tensor:
    """Compute log p(z_i | symbol) up to a constant, as (alpha / sigma²) z.

    Here alpha is the cumulative coefficient, which the paper misprints.
    """
    alpha, sigma = schedule.at(t, z)
    return alpha / sigma**2 * z


def convert_to_logits(probabilities: Tensor) -> Tensor:
    """Take the logarithm, with a lower bound that keeps gradients finite where a probability is zero."""
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def compute_transition_steps(denoiser: Denoiser, fractions: np.ndarray, start_step: int | None = None) -> np.ndarray:
    """Compute the steps at `fractions` of the interval from `start_step` to the step at which all symbols are fixed.

    The interval is measured in asinh(√length / 4 · alpha / sigma), which concentrates steps where symbols are
    determined: a longer sequence determines its coarse structure at a higher noise level. Evenly spaced steps would
    spend half of the computation on pure noise.
    """
    schedule = denoiser.schedule
    gain = denoiser.shape[0] ** 0.5 / 4
    signal = np.arcsinh(gain * (schedule.alpha / schedule.sigma)[1 : (start_step or schedule.steps) + 1].numpy())
    target_signal = signal[-1] + fractions * max(np.arcsinh(gain * _SATURATION_RATIO) - signal[-1], 0)
    return 1 + np.abs(signal - target_signal[:, None]).argmin(axis=1)


def get_sampler_options(denoiser: Denoiser, steps: int | None, start_step: int | None = None) -> dict[str, Any]:
    """Return options for `sample`: DDPM's reverse process from `start_step`, or second order if `steps` is lower."""
    start_step = start_step or denoiser.schedule.steps
    if steps is None or steps >= start_step:
        return {"steps": range(start_step + 1)}
    return {
        "steps": compute_transition_steps(denoiser, np.linspace(0, 1, steps), start_step).tolist(),
        "second_order": True,
    }


def sample_sequences(
    denoiser: Denoiser, count: int, steps: int | None = None, *, seed: int = 0, batch_size: int = 256
) -> np.ndarray:
    """Sample symbol sequences from a denoiser of one-hot vectors.

    Args:
        denoiser: A model whose samples have shape (length, n_symbols).
        count: Number of sequences.
        steps: Number of sampler steps. By default, DDPM's sampler runs every step of the schedule. With fewer, a
            second-order sampler runs at the noise levels where symbols are determined.
        seed: Random seed. The noise of a sequence depends only on this and on its index.
        batch_size: Sequences per forward pass.

    Returns:
        Symbols as uint8, shape (count, length).

    Example:
        >>> from byrote.lab import BeliefPropagation, Grammar, sample_sequences
        >>> sample_sequences(BeliefPropagation(Grammar.random()), 4, steps=24).shape
        (4, 16)
    """
    samples = sample(denoiser, count, seed=seed, batch_size=batch_size, **get_sampler_options(denoiser, steps))
    return samples.argmax(-1).byte().numpy()
