"""The paper's metrics for each model of a run, and the minima of their curves."""

from collections.abc import Sequence

import numpy as np

from byrote.copies.chance import estimate_chance_scores
from byrote.data.samples import EncodedSamples
from byrote.diffusion import Denoiser, item_losses
from byrote.features.comparison import FeatureSpace
from byrote.features.pool import Pool
from byrote.lab.belief import BeliefPropagation
from byrote.lab.hierarchy import Grammar
from byrote.lab.results import CurveSummary, LabPoint, LabRun, Loss
from byrote.models.symbols import one_hot
from byrote.search import SymbolIndex
from byrote.tasks.audit.null_distribution import build_null_distribution
from byrote.tasks.audit.overlap import compute_overlap_kl
from byrote.tasks.audit.results import POSITIVE_VERDICTS
from byrote.tasks.audit.workflow import audit_samples

_LOSS_STEP = 100
_TIME_STRATA = 25
_MAX_BIN_COUNT = 64  # one bin for each of 400 overlaps would raise the KL's noise floor above the effect


class RunEvaluator:
    """Evaluates models against the real data of one run, all with the same noise."""

    def __init__(
        self, train: np.ndarray, holdout: np.ndarray, unbiased: np.ndarray, grammar: Grammar | None, seed: int
    ) -> None:
        self.train, self.holdout, self.grammar, self.seed = train, holdout, grammar, seed
        self._index = SymbolIndex([train])
        length = train.shape[1]
        self._bin_count = max(count for count in range(1, _MAX_BIN_COUNT + 1) if length % count == 0)  # equal widths
        self._unbiased_mismatches = self._bin_mismatches(unbiased)
        pool = Pool(
            [EncodedSamples.from_rows(train), EncodedSamples.from_rows(holdout)],
            FeatureSpace("symbols", "mismatches", False),
            None,
            seed,
        )
        self._null_distribution = build_null_distribution(estimate_chance_scores(pool, len(unbiased)), seed)

    def evaluate_model(self, at: float, denoiser: Denoiser, generations: Sequence[np.ndarray]) -> LabPoint:
        """Compute the metrics of `denoiser`. `generations` are independent sample sets; the first is audited."""
        mismatches = [self._bin_mismatches(samples) for samples in generations]
        histograms = np.array([self._compute_overlap_histogram(bins) for bins in mismatches])
        kl, kl_floor = self._compute_kl(np.concatenate(mismatches))
        samples = EncodedSamples.from_rows(generations[0])
        audit = audit_samples(self._null_distribution, samples, self.seed)
        return LabPoint(
            at=at,
            train_loss=self._compute_loss(denoiser, self.train),
            test_loss=self._compute_loss(denoiser, self.holdout),
            overlap_kl=kl,
            overlap_kl_floor=kl_floor,
            overlaps=histograms.mean(axis=0).tolist(),
            overlap_deviations=histograms.std(axis=0, ddof=min(len(histograms) - 1, 1)).tolist(),
            broken_by_level=self.grammar.broken_by_level(samples.rows).tolist() if self.grammar else [],
            collapsed=bool(2 * np.unique(samples.fingerprints, return_counts=True)[1].max() > len(samples.rows)),
            train_share=audit.train_share or 0.0,
            verdict=audit.verdict,
        )

    def build_run(self, points: list[LabPoint]) -> LabRun:
        floor_loss = self._compute_loss(BeliefPropagation(self.grammar), self.holdout) if self.grammar else None
        unbiased_overlaps = self._compute_overlap_histogram(self._unbiased_mismatches).tolist()
        return LabRun(
            **vars(summarize_curves([points])), points=points, fair_overlaps=unbiased_overlaps, floor_loss=floor_loss
        )

    def compute_sample_kl(self, samples: np.ndarray) -> float:
        return self._compute_kl(self._bin_mismatches(samples))[0]

    def find_nearest_train(self, samples: np.ndarray) -> np.ndarray:
        return self.train[self._index.search(samples, k=1).ids[:, 0]]

    def _compute_kl(self, mismatches: np.ndarray) -> tuple[float, float]:
        return compute_overlap_kl(mismatches, self._unbiased_mismatches, False, np.random.default_rng(self.seed))

    def _bin_mismatches(self, sequences: np.ndarray) -> np.ndarray:
        """Count each sequence's mismatches with its nearest training sequence, rounded to a bin index."""
        counts = self._index.search(sequences, k=1).distances[:, 0].astype(np.int64)
        length = self.train.shape[1]
        return (counts * self._bin_count + length // 2) // length

    def _compute_overlap_histogram(self, mismatches: np.ndarray) -> np.ndarray:
        return np.bincount(mismatches, minlength=self._bin_count + 1)[::-1] / len(mismatches)

    def _compute_loss(self, denoiser: Denoiser, sequences: np.ndarray) -> Loss:
        """Compute both losses. For the mean over t, the sequences are partitioned among evenly spaced steps."""
        x = one_hot(sequences, denoiser.shape[1])
        strata = min(_TIME_STRATA, len(sequences))
        times = np.ceil((np.arange(strata) + 0.5) * denoiser.schedule.steps / strata).astype(int).tolist()
        losses = [item_losses(denoiser, x[n::strata], [t], seed=self.seed + t).mean() for n, t in enumerate(times)]
        at_100 = item_losses(denoiser, x, [_LOSS_STEP], seed=self.seed, batch_size=256).mean()
        return Loss(float(at_100), float(np.mean(losses)))


def summarize_curves(runs: Sequence[Sequence[LabPoint]]) -> CurveSummary:
    """Summarize the mean curves of `runs`. As in the paper, collapsed models are excluded from the KL minimum."""
    columns = list(zip(*runs, strict=True))
    uncollapsed = [points for points in columns if not any(point.collapsed for point in points)]
    onset = None
    for points in reversed(columns):
        if 2 * sum(point.verdict in POSITIVE_VERDICTS for point in points) <= len(points):
            break
        onset = points[0].at
    min_kl_points = min(uncollapsed, key=lambda points: sum(p.overlap_kl for p in points), default=None)
    return CurveSummary(
        overlap_kl_min_at=min_kl_points[0].at if min_kl_points else None,
        test_loss_min_at=min(columns, key=lambda points: sum(p.test_loss.at_100 for p in points))[0].at,
        test_loss_over_time_min_at=min(columns, key=lambda points: sum(p.test_loss.over_time for p in points))[0].at,
        bias_onset_at=onset,
    )
