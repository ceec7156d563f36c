"""Gaussian mixtures with exact scores, which memorize some prompts and not others by construction."""

import zlib

import torch

from byrote.diffusion import Denoiser, Schedule


class Mixture(Denoiser):
    """Conditionally, a Gaussian with the condition's mean and std. Unconditionally, a uniform mixture of wide ones.

    A prompt that starts with "copy" has a std near 0. `difference_scale` scales the difference of the two scores.
    """

    conditional = True

    def __init__(self, size=6, objective="noise", schedule=None, difference_scale=1.0):
        super().__init__(schedule or Schedule.linear(100, 1e-3, 0.1), (size,), objective)
        self.means = torch.randn(5, size, generator=torch.Generator().manual_seed(0))
        self.difference_scale = difference_scale
        self.forward_count = 0

    def compute_log_density(self, z, t, condition):
        alpha, sigma = self.schedule.at(t, z)
        means, std = (condition["mean"][:, None], condition["std"]) if condition else (self.means, 0.7)
        variance = alpha**2 * std**2 + sigma**2
        squared_distances = (z[:, None] - alpha[:, None] * means).square().sum(2)
        return (-squared_distances / (2 * variance)).logsumexp(1)

    def compute_posterior_mean(self, z, t, means, std):
        alpha, sigma = (scale[:, None] for scale in self.schedule.at(t, z))
        variance = alpha**2 * std**2 + sigma**2
        offsets = z[:, None] - alpha * means
        weights = (-offsets.square().sum(2, keepdim=True) / (2 * variance)).softmax(1)
        return (weights * (means + alpha * std**2 / variance * offsets)).sum(1)

    def output(self, z, t, condition):
        self.forward_count += len(z)
        unconditional = self.compute_posterior_mean(z, t, self.means, 0.7)
        conditional = self.compute_posterior_mean(z, t, condition["mean"][:, None], condition["std"][:, None])
        x = unconditional + self.difference_scale * condition["has_prompt"] * (conditional - unconditional)
        alpha, sigma = self.schedule.at(t, z)
        noise = (z - alpha * x) / sigma
        return {"noise": noise, "sample": x, "velocity": alpha * noise - sigma * x, "flow": noise - x}[self.objective]

    def null_condition(self, count):
        return {name: value.expand(count, -1) for name, value in self.encode_text([""])[0].items()}

    def encode_text(self, prompts):
        generators = [torch.Generator().manual_seed(zlib.crc32(prompt.encode())) for prompt in prompts]
        condition = {
            "mean": torch.stack([torch.randn(self.shape, generator=generator) for generator in generators]),
            "std": torch.tensor([[0.02 if prompt.startswith("copy") else 0.8] for prompt in prompts]),
            "has_prompt": torch.tensor([[float(bool(prompt))] for prompt in prompts]),
        }
        return condition, [prompt.split() for prompt in prompts]


def make_prompts(prefix, count):
    return [f"{prefix} {index}" for index in range(count)]
