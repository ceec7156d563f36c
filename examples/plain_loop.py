"""byrote in a plain PyTorch loop: train a small network on scikit-learn's digits until the monitor stops it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import byrote
from byrote.diffusion import NetworkDenoiser, Schedule, denoising_loss


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(65, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 64))

    def forward(self, z, t):
        return self.layers(torch.cat([z.flatten(1), t[:, None] / 50], 1)).view_as(z)


def main(steps=6000, every=100):
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().images / 8 - 1, dtype=torch.float32)
    train, holdout = digits[torch.randperm(len(digits))].split([400, len(digits) - 400])  # at random, before training
    network = Network()
    model = NetworkDenoiser(network, Schedule.linear(50, 0.002, 0.2), (8, 8), objective="sample")
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)

    # The dataset is too small to bound the excess below the default tolerance of 0.1.
    monitor = byrote.Monitor(model, train, holdout, tolerance=0.25, out="byrote-sweep-plain", overwrite=True)
    for step in range(1, steps + 1):
        x = train[torch.randint(len(train), (128,))]
        optimizer.zero_grad()
        denoising_loss(model, x, torch.randint(1, 51, (len(x),)), torch.randn_like(x)).mean().backward()
        optimizer.step()
        if step % every == 0:
            print(step, monitor.check(step))  # or wandb.log(monitor.check(step), step), and save a checkpoint
            if monitor.should_stop:
                break
    print(monitor.result.reason)
    return monitor.result


if __name__ == "__main__":
    main()
