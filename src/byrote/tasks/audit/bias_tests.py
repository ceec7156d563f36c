"""Tests of whether samples are closer to the training set than to the holdout.

All but the closeness test are exact under a random split.
"""

from dataclasses import dataclass

import numpy as np

from byrote.stats.significance import (
    compute_hypergeometric_tails,
    compute_rate_p,
    compute_upper_p,
    compute_wilson_interval,
    sample_train_sums,
)
from byrote.tasks.audit.results import Check

MIN_EXCESS = 0.05
COPY_P = 0.005
_SHARE_P, _TAIL_P, _CLOSENESS_P = 0.02, 0.02, 0.001
_MAX_FALSE_DISCOVERY_RATE = 0.1
_MIN_UNIT_COUNT = 10  # per split; with fewer, the variance of the votes cannot be estimated
_PERMUTATION_COUNT = 4_999  # permutations are cheap, and more of them reduce the dependence on the seed
# Smooth samples lack the noise of real items, which lowers all their scores. This factor allows for that.
_CLOSENESS_ALLOWANCE = 2


@dataclass(frozen=True)
class TrainShare:
    """The fraction of samples whose nearest neighbor is a training item, with its null expectation."""

    observed: float
    expected: float
    effective_size: float  # the equivalent number of independent samples
    p_value: float
    holdout_p_value: float  # of the opposite alternative: samples are closer to the holdout

    @property
    def interval(self) -> tuple[float, float]:
        return compute_wilson_interval(self.observed, self.effective_size)

    @property
    def excess_bound(self) -> float:
        return self.compute_excess_bound(1.96)

    def compute_excess_bound(self, z: float) -> float:
        """Compute the upper bound on the excess. A share below its expectation is noise, and does not tighten it."""
        return self.compute_excess(
            compute_wilson_interval(max(self.observed, self.expected), self.effective_size, z)[1]
        )

    @property
    def is_significant(self) -> bool:
        return self.p_value <= _SHARE_P

    def compute_excess(self, share: float) -> float:
        """Compute the fraction of samples attributable to training items that gives `share`, the rest unbiased."""
        return (share - self.expected) / (1 - self.expected)


def compute_train_share(votes: np.ndarray, in_train: np.ndarray, rng: np.random.Generator) -> TrainShare:
    """Compute the train share from `votes` and `in_train`, both per unit.

    The effective sample size is m² / Σ(c - c̄)², and at most m, for m samples and vote counts c.
    """
    total_votes, train_votes = float(votes.sum()), float(votes[in_train].sum())
    null_votes = sample_train_sums(votes, in_train, rng)
    effective_size = total_votes**2 / max(float(np.square(votes - votes.mean()).sum()), total_votes)
    if (smaller_split_size := int(min(in_train.sum(), (~in_train).sum()))) < _MIN_UNIT_COUNT:
        effective_size = min(effective_size, smaller_split_size)
    share = min(train_votes / total_votes, 1.0)
    p_values = compute_upper_p(train_votes, null_votes), compute_upper_p(-train_votes, -null_votes)
    return TrainShare(share, float(in_train.mean()), effective_size, *p_values)


def run_share_test(share: TrainShare) -> Check:
    is_triggered = share.is_significant and share.compute_excess(share.observed) >= MIN_EXCESS
    evidence = (
        f"{share.observed:.1%} of samples have a training item as their nearest neighbor; {share.expected:.1%} is "
        "expected by chance."
    )
    return Check("share", "bias", is_triggered, evidence, share.p_value)


def exceeds_rate_ratio(
    train_count: np.ndarray | int, holdout_count: np.ndarray | int, train_size: int, holdout_size: int
) -> np.ndarray:
    """Test whether the training set has a hit, and at least twice the holdout's hit rate."""
    return np.asarray((train_count > 0) & (train_count * holdout_size >= 2 * holdout_count * train_size))


def count_items_below(threshold: float, scores: np.ndarray, has_train: np.ndarray) -> tuple[int, int]:
    """Count the items that score below `threshold`: those with a member in the training set, and the others."""
    return int(np.count_nonzero(scores[has_train] < threshold)), int(np.count_nonzero(scores[~has_train] < threshold))


def run_tail_test(scores: np.ndarray, in_train: np.ndarray, rng: np.random.Generator) -> Check:
    """Test whether training units are overrepresented among the lowest scores, at any depth of the ranking.

    Units are already in random order, which breaks ties.
    """
    train_size, holdout_size = int(in_train.sum()), int((~in_train).sum())
    cumulative_train_counts = np.cumsum(in_train[np.argsort(scores, kind="stable")])
    depths = np.unique(np.rint(np.sqrt(2) ** np.arange(2 * np.log2(len(scores))))).astype(int)
    depths = depths[depths <= len(scores) / 2]
    counts = np.zeros(1 + _PERMUTATION_COUNT, np.int64)  # the observed ranking, then the permutations
    p_values = np.ones((len(depths), len(counts)))
    for depth_index, (previous_depth, depth) in enumerate(zip([0, *depths], depths, strict=False)):
        counts[1:] += rng.hypergeometric(
            train_size - counts[1:], holdout_size - previous_depth + counts[1:], depth - previous_depth
        )
        counts[0] = cumulative_train_counts[depth - 1]
        exceeds_ratio = exceeds_rate_ratio(counts, depth - counts, train_size, holdout_size)
        tails = compute_hypergeometric_tails(depth, train_size, holdout_size)
        p_values[depth_index, exceeds_ratio] = tails[counts[exceeds_ratio]]
    min_p_values = p_values.min(axis=0)
    p_value = compute_upper_p(-min_p_values[0], -min_p_values[1:])
    depth = depths[p_values[:, 0].argmin()] if min_p_values[0] < 1 else min(20, depths[-1])
    evidence = (
        f"Of the {depth:,} real items closest to a sample, {cumulative_train_counts[depth - 1]:,} are training items; "
        f"{depth * in_train.mean():,.0f} are expected by chance."
    )
    return Check("tail", "bias", p_value <= _TAIL_P, evidence, p_value)


def run_copy_test(name: str, verb: str, is_copied: np.ndarray, in_train: np.ndarray, weights: np.ndarray) -> Check:
    """Test whether the `is_copied` units are in the training set beyond chance. A unit counts `weights` times."""
    train_count, holdout_count = int(weights[is_copied & in_train].sum()), int(weights[is_copied & ~in_train].sum())
    split_sizes = int(weights[in_train].sum()), int(weights[~in_train].sum())
    p_value = float(compute_hypergeometric_tails(train_count + holdout_count, *split_sizes)[train_count])
    is_triggered = p_value <= COPY_P and bool(exceeds_rate_ratio(train_count, holdout_count, *split_sizes))
    evidence = f"Samples {verb} {train_count:,} training and {holdout_count:,} holdout items."
    return Check(name, "copy", is_triggered, evidence, p_value)


def run_closeness_test(
    threshold: float, scores: np.ndarray, has_train: np.ndarray, chance_scores: np.ndarray, train_trial_count: float
) -> Check:
    """Test whether training items score below `threshold` far more often than leave-one-out queries do.

    Against a small holdout even forty copies could be chance; the queries are many, which gives this test more power.
    `scores` are per item, and `train_trial_count` is the expected number of samples nearest to a training item.
    """
    train_count, other_count = count_items_below(threshold, scores, has_train)
    chance_count = int(np.count_nonzero(chance_scores < threshold))
    p_value = compute_rate_p(train_count, _CLOSENESS_ALLOWANCE * train_trial_count, chance_count, len(chance_scores))
    exceeds_ratio = exceeds_rate_ratio(train_count, other_count, int(has_train.sum()), int((~has_train).sum()))
    evidence = (
        f"{train_count:,} distinct training items and {other_count:,} holdout items have a sample within "
        f"{threshold:.0%} of the typical neighbor distance; unseen real data would be that close to "
        f"{chance_count * train_trial_count / len(chance_scores):,.1f} training items."
    )
    return Check("closeness_rate", "bias", p_value <= _CLOSENESS_P and bool(exceeds_ratio), evidence, p_value)


def find_leaked_units(scores: np.ndarray, in_train: np.ndarray) -> np.ndarray:
    """Find the training units above the deepest score cutoff whose false discovery rate is at most 10%.

    The rate is estimated by the target-decoy method, with the holdout units as decoys.
    """
    ranking = np.argsort(scores, kind="stable")[: np.count_nonzero(scores < 1)]
    train_counts, holdout_counts = np.cumsum(in_train[ranking]), np.cumsum(~in_train[ranking])
    valid_depths = np.flatnonzero(
        (1 + holdout_counts) * in_train.sum() <= _MAX_FALSE_DISCOVERY_RATE * train_counts * (~in_train).sum()
    )
    selected_units = ranking[: valid_depths[-1] + 1 if len(valid_depths) else 0]
    return selected_units[in_train[selected_units]]


def compute_min_provable_copies(in_train: np.ndarray) -> int | None:
    """Compute how many copied training units, with no copied holdout unit, trigger an exact copy test."""
    prior_counts = np.arange(in_train.sum())
    significant_indices = np.flatnonzero(
        np.cumsum(np.log((len(prior_counts) - prior_counts) / (len(in_train) - prior_counts))) <= np.log(COPY_P)
    )
    return int(significant_indices[0]) + 1 if len(significant_indices) else None
