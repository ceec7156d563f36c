"""Resumable training with Muon (Jordan et al., 2024): an interruption does not change the weights."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from byrote.errors import InputError
from byrote.runtime.cache import ChunkCache
from byrote.runtime.progress import Progress

_WARMUP_STEPS, _DECAY_FRACTION = 50, 0.6
_MOMENTUM = 0.95
_SAVE_INTERVAL_SECONDS = 60
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Map the singular values of `matrix` to about 1, by Newton-Schulz iteration.

    torch's Muon does this in bfloat16, which few CPUs support, and does not accept convolution kernels.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def train_module(
    module: nn.Module,
    compute_loss: Callable[[np.random.Generator], Tensor],
    steps: int,
    learning_rate: float,
    *,
    seed: int,
    cache: ChunkCache,
    cache_name: str,
    stage: str,
    progress: Progress,
) -> None:
    """Train hidden matrices with Muon and other parameters with Adam. Each step's RNG is seeded by (seed, step)."""
    module.to(memory_format=torch.channels_last)  # 10% to 30% faster on a CPU
    embedding_ids = {id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Embedding)}
    state = {name: weights.detach() for name, weights in module.named_parameters()}
    muon_names = {
        name
        for name, weights in module.named_parameters()
        if weights.ndim > 1 and min(weights.shape[:2]) > 8 and id(weights) not in embedding_ids
    }
    for name in list(state):
        for moment in ("mean",) if name in muon_names else ("mean", "square"):
            state[f"{name}/{moment}"] = torch.zeros_like(state[name])
    state["step"] = torch.tensor(0)
    for name, stored in (cache.load(cache_name) or {}).items():
        state[name].copy_(torch.from_numpy(stored))
    last_save_time = time.monotonic()
    for step in range(int(state["step"]) + 1, steps + 1):
        module.zero_grad()
        (loss := compute_loss(np.random.default_rng([seed, step]))).backward()
        if not loss.isfinite():
            raise InputError(f"Training diverged at step {step}: the loss is not finite. Use a different seed.")
        step_size = learning_rate * min(step / _WARMUP_STEPS, 1, (steps + 1 - step) / (_DECAY_FRACTION * steps))
        for name, weights in module.named_parameters():
            if (gradient := weights.grad) is None:
                continue
            if name in muon_names:
                momentum = gradient.lerp(state[f"{name}/mean"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
                # This factor matches the magnitude of Adam's updates (Liu et al., 2025), so both use one learning rate.
                update = 0.2 * max(momentum.shape) ** 0.5 * orthogonalize(momentum).reshape(weights.shape)
            else:
                mean = state[f"{name}/mean"].lerp_(gradient, 0.1) / (1 - 0.9**step)
                square = state[f"{name}/square"].lerp_(gradient.square(), 0.01) / (1 - 0.99**step)
                update = mean / (square.sqrt() + 1e-8)
            state[name].sub_(update, alpha=step_size)
        state["step"].fill_(step)
        if step == steps or time.monotonic() > last_save_time + _SAVE_INTERVAL_SECONDS:
            cache.save(cache_name, {name: values.cpu().numpy() for name, values in state.items()})
            last_save_time = time.monotonic()
        progress(stage, step, steps)
    module.to(memory_format=torch.contiguous_format)
