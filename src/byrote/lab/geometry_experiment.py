"""The detector experiments of "Tracking Memorization Geometry", on labeled prompts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser
from byrote.geometry.calibration import compute_p_values, compute_threshold
from byrote.geometry.detectors import DEFAULT_DETECTOR, DETECTORS, run_detector
from byrote.geometry.field import Field, SharedProbeCache
from byrote.geometry.scoring import score_prompts
from byrote.lab.detector_grid import GRID, LEVELS, PUBLISHED, set_probe_count
from byrote.lab.mitigation_experiment import MitigationExperiment
from byrote.lab.results import DetectorEvaluation, GeometryResult, MitigationComparison, ZeroBoundary
from byrote.lab.settings import GeometrySettings
from byrote.lab.testbed.evaluation import MitigationEvaluator
from byrote.runtime.cache import Arrays, ChunkCache, concatenate_chunks
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity
from byrote.stats.roc import bootstrap_auc_difference, compute_accuracy, compute_auc
from byrote.tasks.mitigate.optimizer import MitigationOptimizer
from byrote.tasks.track.tracing import compute_bands, trace_prompts

FALSE_POSITIVE_RATE = 0.01
Scores = dict[Any, np.ndarray]  # by detector


@dataclass(frozen=True)
class LabeledPrompts:
    """Prompts by label. Its methods take the scores of `memorized + benign`."""

    memorized: list[str]
    benign: list[str]

    def compute_auc(self, scores: np.ndarray) -> float:
        return compute_auc(*self.split_scores(scores))

    def compute_rank_key(self, scores: np.ndarray) -> tuple[float, float]:
        """Return the AUC and, to break ties, the difference of the means over the sum of the standard deviations."""
        memorized, benign = self.split_scores(scores)
        separation = (memorized.mean() - benign.mean()) / (memorized.std() + benign.std() + 1e-30)
        return self.compute_auc(scores), float(separation)

    def split_scores(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores[: len(self.memorized)], scores[len(self.memorized) :]


class _CachingField(Field):
    """A field that caches every forward pass, since many settings repeat them, even at prompt-specific points."""

    def __init__(self, probes: SharedProbeCache, condition: Condition) -> None:
        super().__init__(probes, condition)
        self._predictions: dict[tuple[int, bool, str], Tensor] = {}

    def predict_both(self, z: Tensor, t: int) -> tuple[Tensor, Tensor]:
        return self.bound(z, t), self.free(z, t)

    def _run(self, denoiser: Denoiser, z: Tensor, t: int, condition: Condition) -> Tensor:
        if (key := (t, condition is self.condition, hash_bytes(z.cpu().numpy().tobytes()))) not in self._predictions:
            self._predictions[key] = super()._run(denoiser, z, t, condition)
        return self._predictions[key]


def compute_scores(
    probes: SharedProbeCache,
    cache: ChunkCache,
    detectors: Sequence[Any],
    prompts: list[str],
    stage: str,
    progress: Progress,
) -> Scores:
    """Score `prompts` with all `detectors`, which share their forward passes."""

    @torch.no_grad()
    def score_batch(batch: list[str]) -> Arrays:
        field = _CachingField(probes, probes.denoiser.encode_text(batch)[0])
        return {"scores": torch.stack([run_detector(detector, field).value for detector in detectors], 1).cpu().numpy()}

    chunks = cache.open_subcache(*map(repr, detectors)).map_texts(
        prompts, probes.denoiser.batch_size, score_batch, stage, progress
    )
    return dict(zip(detectors, concatenate_chunks(chunks)["scores"].T, strict=True))


@dataclass(frozen=True)
class GeometryExperiment:
    probes: SharedProbeCache
    tuning: LabeledPrompts
    calibration: list[str]
    test: LabeledPrompts
    settings: GeometrySettings
    cache: ChunkCache
    progress: Progress

    def run(self, identity: RunIdentity, evaluator: MitigationEvaluator | None) -> GeometryResult:
        tuned = self.tune_detectors()
        detectors = {f"{DEFAULT_DETECTOR}, the default": DETECTORS[DEFAULT_DETECTOR]()}
        detectors |= {
            f"{name}, tuned": detector for name, detector in tuned.items() if detector != DETECTORS[DEFAULT_DETECTOR]()
        }
        detectors |= {f"{name}, as published": detector for name, detector in PUBLISHED.items()}
        by_level = {name: [replace(detector, level=level) for level in LEVELS] for name, detector in tuned.items()}
        by_cost = {name: self._scale_probe_counts(detector) for name, detector in tuned.items()}
        all_variants = chain(*by_level.values(), *(variants.values() for variants in by_cost.values()))
        scores = self.compute_scores(
            [*detectors.values(), *all_variants], self.test.memorized + self.test.benign, "Testing"
        )
        can_calibrate = FALSE_POSITIVE_RATE * (len(self.calibration) + 1) >= 1
        calibrations = (
            self.compute_scores([*detectors.values()], self.calibration, "Calibrating") if can_calibrate else {}
        )
        memorized, benign = (self._trace_curves(prompts) for prompts in (self.test.memorized, self.test.benign))
        return GeometryResult(
            **vars(identity),
            n_tuning=len(self.tuning.memorized + self.tuning.benign),
            n_calibration=len(self.calibration),
            steps=memorized["steps"][0].tolist(),
            memorized=compute_bands(memorized),
            benign=compute_bands(benign),
            zero_boundary=ZeroBoundary(*((curves["curvature"] > 0).mean(0).tolist() for curves in (memorized, benign))),
            auc_along_generation={
                name: list(map(compute_auc, memorized[name].T, benign[name].T)) for name in ("curvature", "magnitude")
            },
            levels=LEVELS,
            auc_by_level={
                name: [self.test.compute_auc(scores[detector]) for detector in variants]
                for name, variants in by_level.items()
            },
            auc_by_cost={
                name: [(cost, self.test.compute_auc(scores[detector])) for cost, detector in variants.items()]
                for name, variants in by_cost.items()
            },
            trials=self._evaluate_detectors(detectors, scores, calibrations),
            mitigation=self._compare_mitigations(evaluator, tuned, calibrations) if evaluator else None,
        )

    def _compare_mitigations(
        self, evaluator: MitigationEvaluator, tuned: dict[str, Any], calibrations: Scores
    ) -> MitigationComparison:
        default = DETECTORS[DEFAULT_DETECTOR]()
        serving = self.probes.denoiser.serving
        benign_scores = np.sort(calibrations[default])
        optimizer = MitigationOptimizer(
            self.probes, default, benign_scores.tolist(), compute_threshold(benign_scores, FALSE_POSITIVE_RATE), serving
        )
        experiment = MitigationExperiment(optimizer, evaluator, self.cache, self.progress)
        detectors = tuned | {DEFAULT_DETECTOR: default}
        return experiment.run(self.test.memorized, self.test.benign, self.settings.n_mitigated, detectors)

    def tune_detectors(self) -> dict[str, Any]:
        candidates = [detector for variants in GRID.values() for detector in variants]
        scores = self.compute_scores(candidates, self.tuning.memorized + self.tuning.benign, "Tuning")
        return {
            name: max(variants, key=lambda detector: self.tuning.compute_rank_key(scores[detector]))
            for name, variants in GRID.items()
        }

    def compute_scores(self, detectors: Sequence[Any], prompts: list[str], stage: str) -> Scores:
        return compute_scores(self.probes, self.cache, detectors, prompts, stage, self.progress)

    def _count_forwards(self, detector: Any) -> int:
        return int(score_prompts(self.probes, detector, self.test.benign[:1])["forwards"][0])

    def _scale_probe_counts(self, detector: Any) -> dict[int, Any]:
        """Return the variants of `detector` with 1, 2, 4, ... probes, keyed by their forward passes per prompt."""
        one_probe_cost, two_probe_cost = (self._count_forwards(set_probe_count(detector, count)) for count in (1, 2))
        probe_counts = {
            one_probe_cost + (two_probe_cost - one_probe_cost) * (2**power - 1): 2**power for power in range(8)
        }
        max_cost = max(self.settings.most_forwards, one_probe_cost)
        return {cost: set_probe_count(detector, count) for cost, count in probe_counts.items() if cost <= max_cost}

    def _trace_curves(self, prompts: list[str]) -> Arrays:
        settings, serving = self.settings, self.probes.denoiser.serving
        return trace_prompts(
            self.probes, prompts[: settings.n_curves], serving, settings.pairs, self.cache, "Tracking", self.progress
        )

    def _evaluate_detectors(
        self, detectors: dict[str, Any], scores: Scores, calibrations: Scores
    ) -> list[DetectorEvaluation]:
        default_scores = scores[DETECTORS[DEFAULT_DETECTOR]()]
        evaluations: list[DetectorEvaluation] = []
        for name, detector in detectors.items():
            scores_by_label = self.test.split_scores(scores[detector])
            true_positive_rate, false_positive_rate = None, None
            if calibrations:
                benign_scores = np.sort(calibrations[detector])
                true_positive_rate, false_positive_rate = (
                    float(np.mean(compute_p_values(benign_scores, label_scores) <= FALSE_POSITIVE_RATE))
                    for label_scores in scores_by_label
                )
            evaluation = DetectorEvaluation(
                name,
                asdict(detector),
                self._count_forwards(detector),
                compute_accuracy(*scores_by_label),
                false_positive_rate,
                true_positive_rate,
            )
            if evaluations:
                difference_interval, ratio_interval = bootstrap_auc_difference(
                    self.test.split_scores(default_scores), scores_by_label
                )
                evaluation = replace(evaluation, lead_interval=difference_interval, error_ratio_interval=ratio_interval)
            evaluations.append(evaluation)
        return evaluations
