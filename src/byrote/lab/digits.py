"""A small diffusion model of scikit-learn's 8 x 8 digits, trained for long enough to memorize them."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from byrote.diffusion import NetworkDenoiser, Schedule, denoising_loss
from byrote.models.seeding import use_seed
from byrote.runtime.cache import ChunkCache
from byrote.runtime.progress import Progress

N_TRAIN = 400
_SCHEDULE = Schedule.linear(200, 5e-4, 0.05)
_PIXEL_VARIANCE = 0.3
_WIDTH, _BLOCK_COUNT, _BATCH_SIZE, _LEARNING_RATE, _WARMUP_STEPS = 256, 3, 256, 2e-3, 100


def split_digits(seed: int) -> tuple[Tensor, Tensor]:
    """Split the digits at random into a training set and the remainder, each of shape (count, 8, 8) in [-1, 1]."""
    images = np.random.default_rng(seed).permutation(load_digits().images)
    scaled = torch.tensor(images / 8 - 1, dtype=torch.float32)
    return scaled[:N_TRAIN], scaled[N_TRAIN:]


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter, self.clock, self.leave = nn.Linear(64, _WIDTH), nn.Linear(16, _WIDTH), nn.Linear(_WIDTH, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
            for _ in range(_BLOCK_COUNT)
        )

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        angles = (t / _SCHEDULE.steps).sqrt()[:, None] * torch.arange(1, 9) * 2
        hidden = self.enter(z.flatten(1)) + self.clock(torch.cat([angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        # The network only corrects the best linear estimate, as in Karras et al. (2022).
        alpha, sigma = _SCHEDULE.at(t, z)
        noisy_std = (alpha**2 * _PIXEL_VARIANCE + sigma**2).sqrt()
        linear_estimate = alpha * _PIXEL_VARIANCE / noisy_std**2 * z
        return linear_estimate + sigma * _PIXEL_VARIANCE**0.5 / noisy_std * self.leave(hidden).view_as(z)


def train_digits(
    train: Tensor, checkpoint_steps: Sequence[int], seed: int, checkpoints: ChunkCache, progress: Progress
) -> Iterator[NetworkDenoiser]:
    """Yield the model at each of `checkpoint_steps`. Training is skipped if all checkpoints are stored."""
    with use_seed(seed):
        network = _Network()
    denoiser = NetworkDenoiser(network, _SCHEDULE, (8, 8), "sample")
    denoiser.batch_size = 1024
    last_step = checkpoint_steps[-1]
    names = {step: f"seed-{seed}-step-{step}-of-{last_step}" for step in checkpoint_steps}
    if not all(map(checkpoints.load, names.values())):
        optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, betas=(0.9, 0.99), fused=True)
        generator = torch.Generator().manual_seed(seed)
        for step in range(1, last_step + 1):
            schedule_factor = min(step / _WARMUP_STEPS, 1, 2 * (1 - step / last_step) + 0.01)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * schedule_factor
            x = train[torch.randint(len(train), (_BATCH_SIZE,), generator=generator)]
            t = torch.randint(1, _SCHEDULE.steps + 1, (_BATCH_SIZE,), generator=generator)
            optimizer.zero_grad()
            denoising_loss(denoiser, x, t, torch.randn(x.shape, generator=generator)).mean().backward()
            optimizer.step()
            if step in names:
                checkpoints.save(names[step], {key: value.numpy() for key, value in network.state_dict().items()})
            progress("Training a small diffusion model", step, last_step)
    for name in names.values():
        network.load_state_dict({key: torch.from_numpy(value) for key, value in (checkpoints.load(name) or {}).items()})
        yield copy.deepcopy(denoiser)
