"""Training to the lab's next checkpoint and evaluating it, compared with a plain eager loop and a 500-step sampler.

Both have the quick grammar preset's model, batch and samples, and train for the mean gap between its checkpoints.
"""

import tempfile
import time

import numpy as np
import torch
from torch import nn

from byrote.diffusion import Schedule
from byrote.lab import Recipe, Training, Transformer, one_hot, sample_sequences
from byrote.lab.curves import RunEvaluator
from byrote.lab.settings import GRAMMAR
from byrote.lab.trained_experiments import GrammarExperiment

SETTINGS = GRAMMAR["quick"]
STEP_COUNT, SAMPLE_COUNT = SETTINGS.steps // SETTINGS.points, SETTINGS.n_samples * SETTINGS.generations
ALPHA_BAR = Schedule.linear().alpha.float() ** 2


class BaselineTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        width = SETTINGS.width
        self.enter, self.clock, self.leave = nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 6)
        self.places = nn.Parameter(torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, SETTINGS.heads, SETTINGS.feedforward, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, SETTINGS.layers)

    def forward(self, z, t):
        angles = t[:, None] * torch.logspace(0, -4, SETTINGS.width // 2)
        time_embedding = self.clock(torch.cat([angles.sin(), angles.cos()], 1))
        return self.leave(self.encoder(self.enter(z) + self.places + time_embedding[:, None]))


def compute_baseline_loss(model, x, t):
    alpha_bar = ALPHA_BAR[t][:, None, None]
    logits = model(alpha_bar.sqrt() * x + (1 - alpha_bar).sqrt() * torch.randn_like(x), t)
    return nn.functional.cross_entropy(logits.flatten(0, 1), x.flatten(0, 1))


def sample_baseline(model, count):
    z = torch.randn(count, 16, 6)
    for t in range(500, 0, -1):
        beta, x = 1 - ALPHA_BAR[t] / ALPHA_BAR[t - 1], model(z, torch.full((count,), t)).softmax(-1)
        mean = (ALPHA_BAR[t - 1].sqrt() * beta * x + (1 - beta).sqrt() * (1 - ALPHA_BAR[t - 1]) * z) / (
            1 - ALPHA_BAR[t]
        )
        z = mean + (beta * (1 - ALPHA_BAR[t - 1]) / (1 - ALPHA_BAR[t])).sqrt() * torch.randn_like(z)
    return one_hot(z.argmax(-1).numpy(), 6)


def run_baseline(train, holdout):
    model = BaselineTransformer()
    x, holdout_x = (one_hot(split, 6) for split in (train, holdout))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        batch = x[torch.randint(len(x), (SETTINGS.batch_size,))]
        compute_baseline_loss(model, batch, torch.randint(1, 501, (len(batch),))).backward()
        optimizer.step()
    training_end = time.perf_counter()
    model.eval()
    with torch.no_grad():
        for split in (x, holdout_x):
            compute_baseline_loss(model, split, torch.full((len(split),), 100))
        samples = torch.cat([sample_baseline(model, 250) for _ in range(SAMPLE_COUNT // 250)])  # its fastest batch size
        (samples.flatten(1) @ x.flatten(1).T).max(1).values.long().bincount()
    return training_end


def run_byrote(train, holdout):
    with tempfile.TemporaryDirectory() as directory:
        recipe = Recipe(SETTINGS.batch_size, SETTINGS.learning_rate, SETTINGS.average, SETTINGS.focus)
        (model,) = Training(Transformer(experiment.architecture), train, directory, recipe).checkpoints([STEP_COUNT])
    training_end = time.perf_counter()
    samples = sample_sequences(model, SAMPLE_COUNT, SETTINGS.sampler_steps, batch_size=model.batch_size)
    RunEvaluator(train, holdout, unbiased, experiment.grammar, 0).evaluate_model(
        STEP_COUNT, model, np.split(samples, SETTINGS.generations)
    )
    return training_end


if __name__ == "__main__":
    experiment = GrammarExperiment(SETTINGS, seed=1)
    *splits, unbiased = experiment.get_run_data(0)
    total_seconds = []
    for implementation in (run_byrote, run_baseline):
        start, training_end, end = time.perf_counter(), implementation(*splits), time.perf_counter()
        total_seconds.append(end - start)
        print(
            f"{implementation.__name__}: {STEP_COUNT} steps {training_end - start:.1f} s, "
            f"{SAMPLE_COUNT} samples {end - training_end:.1f} s"
        )
    print(f"{total_seconds[1] / total_seconds[0]:.1f}x")
