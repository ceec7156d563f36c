"""Guards: conditions that make the verdict inconclusive although no test is positive."""

import numpy as np

from byrote.copies.scores import COPY_THRESHOLD, NeighborScores, smooth_distances
from byrote.features.pool import Pool
from byrote.search import SymbolIndex
from byrote.stats.significance import compute_hypergeometric_tails, compute_rate_p
from byrote.tasks.audit.bias_tests import MIN_EXCESS, TrainShare, count_items_below, exceeds_rate_ratio
from byrote.tasks.audit.copy_rates import CopyRates
from byrote.tasks.audit.null_distribution import NullDistribution
from byrote.tasks.audit.results import Check

MAX_EXCESS_BOUND = 0.25
_GUARD_P = 0.01
_OUT_OF_DISTRIBUTION_RATIO = 3  # multiple of the real items' nearest-neighbor distance
_CLEAR_COPY_SCORE = 0.15  # near-duplicates in the real data do not explain a score this low
_COMPARABLE_SCORE_RATIO = 5  # multiple of the lowest score of a training item
_MAX_EXAMINED_ROWS = 1_000


def check_bound_width(share: TrainShare) -> Check:
    evidence = f"Up to {share.excess_bound:.0%} of the samples could be attributable to training items, undetected."
    return Check("wide_interval", "guard", share.excess_bound > MAX_EXCESS_BOUND, evidence)


def check_holdout_bias(share: TrainShare) -> Check:
    is_triggered = share.holdout_p_value <= 0.002 and 1 - share.observed / share.expected >= MIN_EXCESS
    evidence = (
        f"{1 - share.observed:.1%} of samples have a holdout item as their nearest neighbor; "
        f"{1 - share.expected:.1%} is expected by chance."
    )
    return Check("leans_on_holdout", "guard", is_triggered, evidence, share.holdout_p_value)


def check_out_of_distribution(null_distribution: NullDistribution, neighbor_scores: NeighborScores) -> Check:
    median_distance = float(
        np.median(smooth_distances(neighbor_scores.neighbors.distances[:, 0], null_distribution.pool))
    )
    distance_ratio = median_distance / (null_distribution.median_loo_distance or 1)
    evidence = (
        f"The median sample is {distance_ratio:.1f} times as far from the real data as real items are from each other."
    )
    return Check("foreign_samples", "guard", distance_ratio >= _OUT_OF_DISTRIBUTION_RATIO, evidence)


def check_near_copies(
    null_distribution: NullDistribution, neighbor_scores: NeighborScores, scores: np.ndarray, chance_scores: np.ndarray
) -> Check:
    """Check for near-copies mostly of training items, however few, unless real data has as many and as close.

    `scores` are per item, and `chance_scores` are those of the leave-one-out queries.
    """
    pool, sample_count = null_distribution.pool, len(neighbor_scores.scores)
    split_sizes = int(pool.has_train.sum()), int((~pool.has_train).sum())
    train_count, other_count = count_items_below(COPY_THRESHOLD, scores, pool.has_train)
    if pool.space.is_continuous:
        significance_level = 0.05
        clear_threshold = max(
            0.8 * chance_scores.min(), min(_CLEAR_COPY_SCORE, null_distribution.extrapolate_min_score(sample_count))
        )
        # Repeated copies of one image are not chance, so every sample counts.
        is_nearest_in_train = pool.has_train[neighbor_scores.neighbors.ids[:, 0]]
        hit_count = int(np.count_nonzero((neighbor_scores.scores < COPY_THRESHOLD) & is_nearest_in_train))
    else:
        significance_level = _GUARD_P
        clear_threshold, hit_count = 0.5 * chance_scores.min(), train_count

    rate_p = compute_rate_p(
        hit_count,
        sample_count * pool.train_fraction,
        int(np.count_nonzero(chance_scores < COPY_THRESHOLD)),
        len(chance_scores),
    )
    split_p = compute_hypergeometric_tails(train_count + other_count, *split_sizes)[train_count]
    is_frequent = (
        exceeds_rate_ratio(train_count, other_count, *split_sizes) and min(rate_p, split_p) <= significance_level
    )
    has_clear_copies = exceeds_rate_ratio(
        *count_items_below(min(clear_threshold, COPY_THRESHOLD), scores, pool.has_train), *split_sizes
    )
    # Natural near-duplicates vary in distance, so holdout matches can balance clear copies without being as close.
    balance_threshold = min(_COMPARABLE_SCORE_RATIO * scores[pool.has_train].min(), COPY_THRESHOLD)
    is_balanced = (
        not exceeds_rate_ratio(*count_items_below(balance_threshold, scores, pool.has_train), *split_sizes)
        and balance_threshold > 0
    )
    is_triggered = bool(is_frequent or (has_clear_copies and not is_balanced))
    evidence = f"Samples nearly copy {train_count:,} distinct training items and {other_count:,} holdout-only items."
    return Check("few_near_copies", "guard", is_triggered, evidence)


def check_holdout_copies(
    null_distribution: NullDistribution, scores: np.ndarray, chance_scores: np.ndarray, sample_count: int
) -> Check:
    is_continuous = null_distribution.pool.space.is_continuous
    train_count, holdout_count = count_items_below(COPY_THRESHOLD, scores, null_distribution.pool.has_train)
    copied_count, chance_count = train_count + holdout_count, int(np.count_nonzero(chance_scores < COPY_THRESHOLD))
    # A model that favors the frequent rows of a table matches them more often than real rows do.
    p_value = null_distribution.compute_rate_p(
        copied_count, sample_count * (1 if is_continuous else 3), chance_scores < COPY_THRESHOLD
    )
    evidence = (
        f"Samples nearly copy {copied_count:,} distinct real items, {holdout_count:,} of them only in the holdout; "
        f"unseen real data would nearly copy {chance_count * sample_count / len(chance_scores):,.1f}."
    )
    return Check("near_copies_of_both", "guard", p_value <= _GUARD_P and holdout_count > 0, evidence, p_value)


def check_verbatim_matches(pool: Pool, fingerprints: np.ndarray, rates: CopyRates) -> Check:
    """Check for verbatim matches that chance does not explain."""
    distinct_fingerprints, first_rows, content_ids, counts = np.unique_all(pool.fingerprints)
    is_matched = np.isin(distinct_fingerprints, fingerprints)
    in_train, in_holdout = pool.distinct_rows.in_train, pool.distinct_rows.in_holdout
    train_count, holdout_count = int((is_matched & in_train).sum()), int((is_matched & in_holdout).sum())
    evidence = (
        f"Samples exactly match {train_count:,} distinct training items and {holdout_count:,} distinct holdout items."
    )
    if not is_matched.any():
        return Check("verbatim_matches", "guard", False, evidence)
    if pool.space.is_continuous:
        # Natural duplicates match both splits at the same rate. That comparison cannot decide an item that is in both.
        exceeds_ratio = exceeds_rate_ratio(train_count, holdout_count, int(in_train.sum()), int(in_holdout.sum()))
        is_ambiguous = (is_matched & in_train & in_holdout).any() and rates.is_fine_grained
        p_value = compute_rate_p(
            int(is_matched.sum()), len(fingerprints), counts[counts > 1].sum() / 2, len(pool.fingerprints) / 2
        )
        return Check("verbatim_matches", "guard", bool(exceeds_ratio or is_ambiguous or p_value <= _GUARD_P), evidence)

    # The duplicate rate among real rows estimates how often a non-memorizing model matches one.
    is_repeated = (counts > 1) & (in_train & in_holdout | (not pool.merged_duplicates))
    trial_count = len(fingerprints)
    rate_p = compute_rate_p(
        train_count, trial_count * pool.train_fraction, int(counts[is_repeated].sum()), len(pool.fingerprints)
    )
    index = SymbolIndex([split.rows if split.values is None else split.values for split in pool.splits], content_ids)
    masks = is_matched & in_train, is_matched & ~in_train, is_repeated
    isolated_train_count, isolated_holdout_count, isolated_repeated_count = (
        _count_isolated_rows(index, content_ids, first_rows[mask]) for mask in masks
    )
    isolated_count = isolated_train_count + isolated_holdout_count
    isolated_p = compute_rate_p(isolated_count, trial_count, isolated_repeated_count, len(pool.fingerprints) / 2)
    exceeds_ratio = exceeds_rate_ratio(
        isolated_train_count, isolated_holdout_count, int(in_train.sum()), int((~in_train).sum())
    )
    is_triggered = (
        (holdout_count == 0 and rate_p <= _GUARD_P)
        or isolated_p <= _GUARD_P
        or bool(exceeds_ratio and not isolated_repeated_count)
    )
    evidence += (
        f" {isolated_count:,} of those are far from every other row."
        if isolated_count
        else " All are similar to other rows."
    )
    return Check("verbatim_matches", "guard", is_triggered, evidence)


def _count_isolated_rows(index: SymbolIndex, content_ids: np.ndarray, rows: np.ndarray) -> int:
    """Count the `rows` that differ from every other row in four raw cells, or in half of a narrow table's cells."""
    if not len(rows):
        return 0
    examined_rows = rows[:_MAX_EXAMINED_ROWS]  # rows are in hash order, so this is an unbiased subsample
    nearest_distances = index.search(index.get_rows(examined_rows), k=1, exclude=content_ids[examined_rows]).distances[
        :, 0
    ]
    return round(float(np.mean(nearest_distances >= np.clip(np.ceil(index.width / 2), 2, 4))) * len(rows))
