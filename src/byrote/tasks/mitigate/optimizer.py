"""Optimize each prompt until it is not flagged, verify by sampling, and continue while its samples are copies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from byrote.copies.repeats import RepeatedImages
from byrote.diffusion import Denoiser, Serving
from byrote.diffusion.denoiser import select_rows
from byrote.geometry.detectors import Detector, run_detector
from byrote.geometry.field import Field, SharedProbeCache
from byrote.tasks.mitigate.results import MitigationStatus
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig, SoftPrompts
from byrote.tasks.scan.sampler import PromptSampler

_RETRY_QUANTILES = (0.9, 0.75, 0.5)  # of the benign scores: the targets after each failed verification


class OptimizedPrompts(NamedTuple):
    soft_prompts: SoftPrompts
    scores: np.ndarray
    verdicts: list[tuple[MitigationStatus, str]]
    before: np.ndarray | None  # (prompts, samples, height, width, channels)
    repeats: list[RepeatedImages]  # of each prompt's images in `before`


@dataclass(frozen=True)
class MitigationOptimizer:
    probes: SharedProbeCache
    detector: Detector
    benign_scores: Sequence[float]
    threshold: float
    serving: Serving
    samples: int = 8  # per verification; 0 disables it
    config: OptimizerConfig = field(default_factory=OptimizerConfig)
    count_train_matches: Callable[[np.ndarray], int] | None = None
    image_model: Denoiser | None = None  # generates the images, if their size is not that of `probes`

    @cached_property
    def sampler(self) -> PromptSampler:
        return PromptSampler(self.image_model or self.probes.denoiser, self.serving, self.probes.seed)

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, flagged: Sequence[str]) -> OptimizedPrompts:
        objective = getattr(self.detector, "get_optimization_objective", lambda: self.detector)()
        soft_prompts, rows = SoftPrompts(self.probes, objective, flagged, self.config), list(range(len(flagged)))
        scores = np.full(len(rows), np.inf)
        self._optimize(soft_prompts, scores, rows, self.threshold)
        unverified: tuple[MitigationStatus, str] = (
            "unverified",
            "It is no longer flagged, but no images were generated.",
        )
        verdicts, before, repeats = [unverified] * len(rows), None, []
        if self.samples:
            before = self.sampler.generate_images(soft_prompts.original, range(self.samples))
            repeats = list(map(self.sampler.find_repeats, before))
            for attempt, quantile in enumerate((None, *_RETRY_QUANTILES), 1):
                if quantile:
                    self._optimize(
                        soft_prompts,
                        scores,
                        rows,
                        min(float(np.quantile(self.benign_scores, quantile)), self.threshold),
                    )
                sample_indices = range(attempt * self.samples, (attempt + 1) * self.samples)
                for row, after in zip(
                    rows,
                    self.sampler.generate_images(select_rows(soft_prompts.condition, rows), sample_indices),
                    strict=True,
                ):
                    verdicts[row] = self._verify(before[row], repeats[row], after)
                # Resampling an unchanged prompt would let it pass by chance.
                rows = [
                    row
                    for row in rows
                    if verdicts[row][0] == "failed" and soft_prompts.steps[row] < self.config.most_steps
                ]
                if not rows:
                    break
        for row in np.flatnonzero(~(scores <= self.threshold)).tolist():
            verdicts[row] = "failed", f"It is still flagged after {soft_prompts.steps[row]} steps. Reword it."
        return OptimizedPrompts(soft_prompts, scores, verdicts, before, repeats)

    def _optimize(self, soft_prompts: SoftPrompts, scores: np.ndarray, rows: list[int], target: float) -> None:
        """Step each of `rows` at least once, and until its score is at most `target`."""
        while rows := [row for row in rows if soft_prompts.steps[row] < self.config.most_steps]:
            new_scores = {row: soft_prompts.delete_word(row, self.detector) for row in rows}
            scores[rows] = np.array([*new_scores.values()], float)
            if descending := [row for row in rows if new_scores[row] is None]:
                soft_prompts.step(descending)
                field = Field(self.probes, select_rows(soft_prompts.condition, descending))
                scores[descending] = run_detector(self.detector, field).value.cpu().numpy()
            rows = [row for row in rows if scores[row] > target]

    def _verify(self, before: np.ndarray, repeats: RepeatedImages, after: np.ndarray) -> tuple[MitigationStatus, str]:
        new_images = f"{len(after)} new images"
        if count := int(repeats.match_images(after).sum()):
            return "failed", f"{count} of {new_images} still match what the prompt generated before. Reword it."
        if self.count_train_matches and (count := self.count_train_matches(after)):
            return "failed", f"{count} of {new_images} match a training image. Reword it."
        if repeats.has_repeats:
            train_clause = ", or a training image" * bool(self.count_train_matches)
            return "verified", f"None of {new_images} matches what the prompt repeated{train_clause}."
        if self.count_train_matches and self.count_train_matches(before):
            return "verified", f"None of {new_images} matches a training image, as the original prompt's did."
        return "unverified", "It is no longer flagged, but the original prompt produced no copy to verify against."
