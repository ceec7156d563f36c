"""The two diagnostics of the follow-up paper, "Biased Generalization in Diffusion Models" (arXiv 2603.03469)."""

import numpy as np
import torch

from byrote.diffusion import Denoiser, sample
from byrote.diffusion.noise import generate_item_noise
from byrote.models.symbols import get_sampler_options, one_hot

SPLIT_STEP, U_TURN_STEP = 75, 60  # 0.15 T and 0.12 T


@torch.no_grad()
def sample_split(
    first: Denoiser,
    second: Denoiser,
    sequences: np.ndarray,
    t: int = SPLIT_STEP,
    *,
    seed: int = 0,
    batch_size: int = 256,
) -> float:
    """Compute KL(first ‖ second) between two models' posteriors on the same noisy sequences.

    For models trained on disjoint data, the divergence falls while they learn the common distribution, and rises as
    each fits its own training set.

    Args:
        first: A denoiser with the `logits` objective. Its schedule adds the noise.
        second: A denoiser with the same objective, shape, schedule and device.
        sequences: Integer symbols, shape (count, length), which neither model should have been trained on.
        t: The diffusion step to which the sequences are noised.
        seed: The seed of the noise.
        batch_size: Sequences per forward pass. It does not change the noise.

    Returns:
        The mean KL divergence, in nats per symbol.

    Example:
        >>> import numpy as np
        >>> from byrote.lab import Grammar, Memorizer, sample_split
        >>> first, second, holdout = np.split(Grammar.random().sample(300, np.random.default_rng(0)), 3)
        >>> sample_split(Memorizer(first, 6, 4.0), Memorizer(second, 6, 4.0), holdout) > 0
        True
    """
    x = one_hot(sequences, first.shape[1])
    total_kl = 0.0
    for items in torch.arange(len(x)).split(batch_size):
        noise = next(generate_item_noise(seed, items.tolist(), first.shape, 1))
        z = (first.schedule.alpha[t] * x[items] + first.schedule.sigma[t] * noise).to(first.device)
        steps = torch.full((len(z),), t, device=z.device)
        log_p, log_q = (model.output(z, steps, None).log_softmax(-1) for model in (first, second))
        total_kl += float(torch.where(log_p > -torch.inf, log_p.exp() * (log_p - log_q), 0).sum())
    return total_kl / sequences.size


def u_turn(
    denoiser: Denoiser,
    sequences: np.ndarray,
    t: int = U_TURN_STEP,
    *,
    steps: int | None = None,
    seed: int = 0,
    batch_size: int = 256,
) -> float:
    """Compute the fraction of symbols recovered after noising `sequences` to step `t` and denoising them.

    A memorizing model recovers its training sequences better than holdout sequences.

    Args:
        denoiser: A denoiser of one-hot sequences.
        sequences: Integer symbols, shape (count, length).
        t: The diffusion step to which the sequences are noised.
        steps: The maximum number of denoising steps. None runs all `t` steps of the reverse process.
        seed: The seed of the noise.
        batch_size: Sequences per forward pass. It does not change the noise.

    Returns:
        The recovered fraction, from 0 to 1.

    Example:
        >>> import numpy as np
        >>> from byrote.lab import Grammar, Memorizer, u_turn
        >>> train, holdout = np.split(Grammar.random().sample(200, np.random.default_rng(0)), 2)
        >>> model = Memorizer(train, 6)
        >>> u_turn(model, train) > u_turn(model, holdout)
        True
    """
    start = one_hot(sequences, denoiser.shape[1])
    sampler_options = get_sampler_options(denoiser, steps, t)
    denoised = sample(denoiser, len(start), seed=seed, start=start, batch_size=batch_size, **sampler_options)
    return float((denoised.argmax(-1).numpy() == sequences).mean())
