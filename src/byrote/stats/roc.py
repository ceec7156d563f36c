"""ROC statistics: how well a score separates positives from negatives."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

_TARGET_FPR = 0.01
_RESAMPLE_COUNT = 2_000
Interval = tuple[float, float]
ClassScores = tuple[np.ndarray, np.ndarray]  # (scores of the positives, scores of the negatives)


@dataclass(frozen=True)
class Accuracy:
    """ROC statistics with 95% intervals. With fewer than 100 negatives, the TPR at 1% FPR is None."""

    n_memorized: int
    n_benign: int
    auc: float
    auc_interval: Interval
    tpr_at_1_percent: float | None
    tpr_interval: Interval | None
    roc: list[tuple[float, float]]  # (FPR, TPR)


def _compute_placements(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Compute, for each score, the fraction of `reference` below it. A tie counts as one half."""
    sorted_reference = np.sort(reference)
    below, below_or_tied = (np.searchsorted(sorted_reference, scores, side) for side in ("left", "right"))
    return (below + below_or_tied) / (2 * len(reference))


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    return float(_compute_placements(positives, negatives).mean())


def compute_tpr_at_one_percent(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """Compute the TPR at the last ROC point with FPR ≤ 1%, or None with fewer than 100 negatives."""
    max_false_positives = int(_TARGET_FPR * len(negatives))
    return float(np.mean(positives > np.sort(negatives)[-1 - max_false_positives])) if max_false_positives else None


def compute_accuracy(positives: np.ndarray, negatives: np.ndarray) -> Accuracy:
    tpr = compute_tpr_at_one_percent(positives, negatives)
    tpr_interval = None if tpr is None else _compute_tpr_interval(positives, negatives, tpr)
    auc = compute_auc(positives, negatives)
    curve = _compute_roc_curve(positives, negatives)
    auc_interval = _compute_auc_interval(positives, negatives, auc)
    return Accuracy(len(positives), len(negatives), auc, auc_interval, tpr, tpr_interval, curve)


def _compute_auc_interval(positives: np.ndarray, negatives: np.ndarray, auc: float) -> Interval:
    """Compute the Clopper-Pearson interval for the number of trials that DeLong's variance implies.

    Near an AUC of 1 that variance is estimated from few errors or none, so the correction adds half an error.
    """
    min_class_size = min(len(positives), len(negatives))
    variance = sum(
        _compute_placements(a, b).var() / len(a) for a, b in ((positives, negatives), (negatives, positives))
    )
    correction = 0.5 / (min_class_size + 1)
    trials = max((auc * (1 - auc) + correction) / (variance + correction**2), min_class_size)
    low = betaincinv(auc * trials, (1 - auc) * trials + 1, 0.025) if auc > 0 else 0
    return float(low), float(betaincinv(auc * trials + 1, (1 - auc) * trials, 0.975) if auc < 1 else 1)


def _compute_tpr_interval(positives: np.ndarray, negatives: np.ndarray, tpr: float) -> Interval:
    """Compute an interval for the TPR that includes the uncertainty of the threshold.

    The number of negatives above the true threshold is binomial.
    """
    rng = np.random.default_rng(0)
    descending = np.concatenate([[np.inf], np.sort(negatives)[::-1], [-np.inf]])
    exceedances = rng.binomial(len(negatives), _TARGET_FPR, _RESAMPLE_COUNT)
    sorted_positives = np.sort(positives)
    low_misses, high_misses = (
        np.searchsorted(sorted_positives, descending[exceedances + offset], "right") for offset in (0, 1)
    )
    low = rng.beta(len(positives) - low_misses + 1e-9, low_misses + 1)
    high = rng.beta(len(positives) - high_misses + 1, high_misses + 1e-9)
    return min(float(np.quantile(low, 0.025)), tpr), max(float(np.quantile(high, 0.975)), tpr)


def _compute_roc_curve(positives: np.ndarray, negatives: np.ndarray) -> list[tuple[float, float]]:
    """Compute (FPR, TPR) points with up to 200 negatives as thresholds, mostly the highest-scoring ones."""
    descending = np.sort(negatives)[::-1]
    thresholds = np.unique(descending[np.geomspace(1, len(descending), 200).round().astype(int) - 1])[::-1]
    rates = (
        np.stack(
            [1 - np.searchsorted(np.sort(scores), thresholds, side) / len(scores) for side in ("right", "left")], 1
        ).ravel()
        for scores in (negatives, positives)
    )
    return [(0.0, 0.0), *zip(*(values.tolist() for values in rates), strict=True), (1.0, 1.0)]


def bootstrap_auc_difference(candidate: ClassScores, baseline: ClassScores) -> tuple[Interval, Interval | None]:
    """Compare two AUCs by a paired bootstrap, in which both scores use the same resampled items.

    Returns:
        The intervals of AUC(candidate) - AUC(baseline) and of (1 - AUC(candidate)) / (1 - AUC(baseline)). The second
        is None if the baseline makes no error in so many resamples that its upper bound is infinite.
    """
    rng = np.random.default_rng(0)
    errors = np.empty((_RESAMPLE_COUNT, 2))
    for row in errors:
        positive_rows, negative_rows = (rng.integers(len(values), size=len(values)) for values in candidate)
        row[:] = [
            1 - compute_auc(positives[positive_rows], negatives[negative_rows])
            for positives, negatives in (candidate, baseline)
        ]
    ratios = np.divide(errors[:, 0], errors[:, 1], out=np.full(_RESAMPLE_COUNT, np.inf), where=errors[:, 1] > 0)
    difference, ratio = (
        tuple(np.quantile(values, [0.025, 0.975], method="nearest").tolist()) for values in (np.diff(errors), ratios)
    )
    return difference, ratio if ratio[1] < np.inf else None
