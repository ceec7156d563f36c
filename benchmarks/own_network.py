"""User-defined networks, small enough that byrote's overhead is measurable."""

import zlib

import torch
from torch import nn

from byrote.diffusion import NetworkDenoiser, Schedule, Serving


class Network(nn.Sequential):
    def forward(self, z, t):
        return super().forward(torch.cat([z, t[:, None] / 100], 1))


def build_model():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(384, 384), nn.SiLU())]
    network = Network(nn.Linear(33, 384), nn.SiLU(), *hidden, nn.Linear(384, 32))
    model = NetworkDenoiser(network, Schedule.linear(100, 1e-3, 0.15), (32,), "velocity")
    model.serving = Serving(steps=50)
    return model


class ConditionalDenoiser(NetworkDenoiser):
    conditional = True

    def encode_text(self, prompts):
        shrinkages = torch.tensor([[zlib.crc32(prompt.encode()) / 2**32] for prompt in prompts])
        return {"shrinkage": shrinkages}, [[] for _ in prompts]

    def null_condition(self, count):
        return {"shrinkage": torch.zeros(count, 1)}


def build_conditional_model():
    return ConditionalDenoiser(lambda z, t, shrinkage: z * (1 - shrinkage), Schedule.linear(100), (4,), "sample")
