"""Losses and samples of a run's models, all with the same items, conditions and noise."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from byrote.data.samples import Samples
from byrote.diffusion import Denoiser, item_losses
from byrote.diffusion.evaluation import use_eval_mode
from byrote.diffusion.fingerprint import INPUT_COUNT, compute_fingerprint
from byrote.diffusion.generation import generate_samples
from byrote.runtime import process_group
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.sweep.codecs import choose_codec
from byrote.tasks.sweep.conditioning import Conditioning
from byrote.tasks.sweep.options import SweepOptions

_NOISE_LEVELS = (0.05, 0.1, 0.2, 0.35, 0.6)  # fractions of the schedule; above them, items are indistinguishable
_STREAM_OFFSET = 2**32  # separates the noise of the losses, the screening and the confirmation


class ModelEvaluator:
    """Evaluates the models of a run. `denoiser` is any of them: all share its shape, schedule and latent space."""

    def __init__(self, denoiser: Denoiser, splits: list[Samples], options: SweepOptions) -> None:
        self.splits, self.seed, self.batch_size = splits, options.seed, denoiser.batch_size
        self.code_hash = denoiser.code_hash
        self.codec = choose_codec(denoiser, splits, options.space)
        self.conditioning = Conditioning(denoiser.conditional, splits, options)
        self.serving = denoiser.serving.with_overrides(options.steps, options.guidance)
        self.loss_steps = sorted({max(round(level * denoiser.schedule.steps), 1) for level in _NOISE_LEVELS})
        rng = np.random.default_rng([self.seed, 4])
        self.loss_rows = [np.sort(rng.permutation(len(split))[: options.loss_items]) for split in splits]
        self.pooled_rows = np.concatenate(
            [rows + split_index * len(splits[0]) for split_index, rows in enumerate(self.loss_rows)]
        )
        schedule_hash = hash_bytes(denoiser.schedule.sigma.numpy().tobytes())
        self.description: dict[str, Any] = {
            "objective": denoiser.objective,
            "shape": list(denoiser.shape),
            "schedule": schedule_hash,
        }
        self.description |= denoiser.describe_generation()

    @cached_property
    def _clean_items(self) -> Tensor:
        batch_size = self.batch_size
        jobs = [
            (split, rows[start : start + batch_size])
            for split, rows in zip(self.splits, self.loss_rows, strict=True)
            for start in range(0, len(rows), batch_size)
        ]
        batches = process_group.map_across_ranks(
            jobs, lambda local_jobs: (self.codec.encode(*job).cpu().numpy() for job in local_jobs)
        )
        return torch.from_numpy(np.concatenate(list(batches)))

    def compute_losses(
        self, denoiser: Denoiser, progress: Progress, stage: str, item_count: int | None = None
    ) -> np.ndarray:
        """Compute the losses of the first `item_count` of `pooled_rows`, shape (items, noise levels)."""
        batches, rows = [], self.pooled_rows[:item_count]
        with use_eval_mode():
            clean_items = self._clean_items

            def compute_batch_losses(start: int) -> np.ndarray:
                batch_rows = rows[start : start + self.batch_size]
                x, condition = (
                    clean_items[start : start + len(batch_rows)],
                    self.conditioning.get_item_conditions(denoiser, batch_rows),
                )
                losses = item_losses(
                    denoiser, x, self.loss_steps, seed=self.seed, condition=condition, first_item=start
                )
                return losses.float().numpy()

            for batch in process_group.map_across_ranks(
                range(0, len(rows), self.batch_size), partial(map, compute_batch_losses)
            ):
                batches.append(batch)
                progress(stage, min(len(batches) * self.batch_size, len(rows)), len(rows))
        return np.concatenate(batches)

    def compute_fingerprint(self, denoiser: Denoiser) -> str:
        """Hash the losses of a few items, to identify a model that has no files."""
        return hash_bytes(self.compute_losses(denoiser, ignore_progress, "", 8).tobytes())

    def compute_outputs(self, denoiser: Denoiser) -> np.ndarray:
        """Compute the outputs on fixed inputs, to detect a change to the model's code."""
        condition = self.conditioning.get_sample_conditions(denoiser, 0, range(INPUT_COUNT))
        return compute_fingerprint(denoiser, condition, self.serving.guidance)

    def find_failure_reason(self, denoiser: Denoiser, losses: np.ndarray) -> str:
        """Detect a wrong prediction type. Returns "" if there is no sign of one.

        Training scripts do not save their prediction type. With the wrong one a model generates noise, which would
        pass an audit.
        """
        alpha = float(denoiser.schedule.alpha[self.loss_steps[-1]])
        if denoiser.objective == "noise" and losses[:, -1].mean() > max(0.25, 2 * alpha**2):
            return "It does not predict the noise: it is untrained, or was trained with another --prediction-type."
        return ""

    def generate_samples(self, denoiser: Denoiser, stream: int, sample_indices: range) -> np.ndarray:
        """Generate the samples with these indices, decoded by the codec."""
        with use_eval_mode():
            condition = self.conditioning.get_sample_conditions(denoiser, stream, sample_indices)
            items = [(1 + stream) * _STREAM_OFFSET + index for index in sample_indices]
            samples = generate_samples(denoiser, condition, items, self.seed, self.serving)
            return self.codec.decode(samples)
