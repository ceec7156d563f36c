"""The denoising loss: cross-entropy for logits, otherwise the squared error of the model's objective."""

from collections.abc import Sequence

import torch
from torch import Tensor

from byrote.diffusion.denoiser import Condition, Denoiser, Objective, select_rows
from byrote.diffusion.noise import generate_item_noise


def denoising_loss(
    denoiser: Denoiser, x: Tensor, t: Tensor, noise: Tensor, condition: Condition | None = None
) -> Tensor:
    """Compute each item's training loss at z = alpha[t] * x + sigma[t] * noise. It is differentiable.

    Args:
        denoiser: The model.
        x: Clean items on the denoiser's device, shape (b, *denoiser.shape). One-hot for the "logits" objective.
        t: Integer steps from 1 to `denoiser.schedule.steps`, shape (b,).
        noise: Standard normal noise of the shape of `x`.
        condition: Tensors with b rows each.

    Returns:
        Losses, shape (b,): the mean squared error over an item's values, or for "logits" the mean cross-entropy in
        nats over its symbols.

    Example:
        >>> from byrote.diffusion import NetworkDenoiser, Schedule
        >>> layer = torch.nn.Linear(8, 8)
        >>> denoiser = NetworkDenoiser(lambda z, t: layer(z), Schedule.linear(steps=100), (8,))
        >>> x, t = torch.randn(4, 8), torch.randint(1, 101, (4,))
        >>> denoising_loss(denoiser, x, t, torch.randn_like(x)).mean().backward()
    """
    alpha, sigma = denoiser.schedule.at(t, x)
    output = denoiser.output(alpha * x + sigma * noise, t, condition)
    if denoiser.objective == "logits":  # a forbidden symbol's logit is -inf, and 0 * -inf is not 0
        return -torch.where(x > 0, x * output.log_softmax(-1), 0).sum(-1).reshape(len(x), -1).mean(1)
    return (output - compute_target(denoiser.objective, x, noise, alpha, sigma)).square().flatten(1).mean(1)


def compute_target(
    objective: Objective, x: Tensor, noise: Tensor, alpha: Tensor | float, sigma: Tensor | float
) -> Tensor:
    """Compute the output that a model of `objective` is trained to give. For "logits" it is their softmax."""
    match objective:
        case "velocity":
            return alpha * noise - sigma * x
        case "flow":
            return noise - x
        case _:
            return noise if objective == "noise" else x


@torch.no_grad()
def item_losses(
    denoiser: Denoiser,
    x: Tensor,
    times: Sequence[int],
    *,
    seed: int = 0,
    condition: Condition | None = None,
    first_item: int = 0,
    batch_size: int = 1024,
) -> Tensor:
    """Compute the denoising loss of each item at each of `times`, without gradients.

    One seed gives every model the same noise, so their losses are comparable.

    Args:
        denoiser: The model.
        x: Clean items on any device, shape (n, *denoiser.shape).
        times: The steps to evaluate, each from 1 to `denoiser.schedule.steps`.
        seed: Seed of the noise.
        condition: Tensors with n rows each, on the denoiser's device.
        first_item: Index of the first item. An item's noise depends only on `seed` and its index.
        batch_size: Number of items per forward pass.

    Returns:
        Losses on the CPU, shape (n, len(times)).

    Example:
        >>> from byrote.diffusion import NetworkDenoiser, Schedule
        >>> denoiser = NetworkDenoiser(lambda z, t: z.tanh(), Schedule.linear(steps=100), (8,), "sample")
        >>> item_losses(denoiser, torch.randn(16, 8), times=[10, 50]).shape
        torch.Size([16, 2])
    """
    batch_losses = []
    for start in range(0, len(x), batch_size):
        batch = x[start : start + batch_size].to(denoiser.device)
        batch_condition = condition and select_rows(condition, slice(start, start + batch_size))
        noise_draws = generate_item_noise(
            seed, range(first_item + start, first_item + start + len(batch)), denoiser.shape, len(times)
        )
        losses = [
            denoising_loss(
                denoiser, batch, torch.full((len(batch),), t, device=batch.device), noise.to(batch), batch_condition
            )
            for t, noise in zip(times, noise_draws, strict=True)
        ]
        batch_losses.append(torch.stack(losses, 1).cpu())
    return torch.cat(batch_losses)
