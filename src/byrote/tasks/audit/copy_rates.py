"""Tests of whether samples match training items more often than unseen real data would.

The chance rate comes from the pool's leave-one-out (LOO) matches, so these tests need no holdout, and gain power where
the holdout is small. With a holdout, the training set must also be matched at twice the holdout's rate.

Hits are counted on singletons, the items that occur once. Leaving one row out turns an item that occurs twice into a
singleton that the row matches, which gives the chance rate (the Good-Turing estimate). Frequent rows, which
non-memorizing models reproduce, then count in neither the observed rate nor the chance rate.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betainc

from byrote.copies.pairing import Pairing, find_first_indices
from byrote.copies.scores import CLOSE_THRESHOLD, COPY_THRESHOLD, smooth_distances
from byrote.data.samples import EncodedSamples
from byrote.features.pool import HOLDOUT, TRAIN, Pool
from byrote.stats.significance import compute_rate_p
from byrote.tasks.audit.bias_tests import COPY_P, exceeds_rate_ratio
from byrote.tasks.audit.null_distribution import NullDistribution
from byrote.tasks.audit.results import Check

# In low dimensions most non-copies score below 1/3, so only a lower threshold separates copies from them.
_SCORE_THRESHOLDS = (COPY_THRESHOLD, 0.1, 0.01, 0.001)
# Non-memorizing models favor dense regions and frequent rows, so they may match at this multiple of the chance rate.
_CONTINUOUS_ALLOWANCE, _DISCRETE_ALLOWANCE = 2, 3
# If no pair of real items is as close as the matches, one pair in this many is assumed to be a natural duplicate.
_PRIOR_PAIR_COUNT = 1e6
_MAX_ACCIDENTAL_DUPLICATES = 2  # up to this many duplicated items are assumed to be accidental
_MAX_NATURAL_RATE = 0.25  # of unseen real items that could be natural duplicates of isolated singletons
_MIN_HIT_COUNT = 4  # fewer distinct items can be records that were entered twice
_NEAR_EXACT_SCORE = 0.05
_MAX_CONTROL_ITEMS, _MAX_EXAMINED_ROWS = 100, 4_000
_EXPECTED_FALSE_REPEATS = 0.01  # expected number of significantly repeated items for a non-memorizing model


@dataclass(frozen=True)
class _Criterion:
    """One definition of a match, applied to the samples and to the leave-one-out queries."""

    sample_mask: np.ndarray  # (samples,)
    loo_mask: np.ndarray  # (queries,)


class CopyRates:
    """The leave-one-out tests of one set of samples."""

    def __init__(self, null_distribution: NullDistribution, pairing: Pairing) -> None:
        self._null_distribution, self._pairing, self._pool = null_distribution, pairing, null_distribution.pool
        self._scores, self._items = pairing.neighbor_scores.scores, pairing.neighbor_scores.neighbors.ids[:, 0]
        self._sample_count, self._has_holdout = len(self._scores), len(self._pool.splits) > 1
        self._is_verbatim = np.max(pairing.verbatim_rows, axis=0) >= 0
        self._allowance = _CONTINUOUS_ALLOWANCE if self._pool.space.is_continuous else _DISCRETE_ALLOWANCE
        self._threshold = null_distribution.compute_isolation_threshold(self._sample_count)
        self._train_trial_count = self._sample_count * self._pool.train_fraction

    @cached_property
    def is_fine_grained(self) -> bool:
        """Whether items are images or unrounded numbers, which a non-memorizing model never reproduces."""
        if not self._pool.space.is_continuous or self._pool.space.make_positive_controls:
            return self._pool.space.is_continuous
        real_rows = self._pool.index.get_rows(self._pool.order[: _MAX_EXAMINED_ROWS // 4])
        sample_rows = self._pairing.generated.rows[
            self._select_unmatched(self._scores < COPY_THRESHOLD)[: len(real_rows) + 100]
        ]
        columns = np.sort(np.unique(np.concatenate([real_rows, sample_rows])[:, :256], axis=0), axis=0)
        has_repeats = ((columns[1:] == columns[:-1]) & (columns[1:] != 0)).any(axis=0)  # zeros may be from a ReLU
        return bool(has_repeats.mean() < 0.5)

    def estimate_chance_copies(self) -> float:
        """Estimate how many of as many unseen real items would equal or nearly copy a real item."""
        null_distribution = self._null_distribution
        loo_mask = null_distribution.loo_is_verbatim | (null_distribution.chance_scores < COPY_THRESHOLD)
        return float(loo_mask.mean()) * self._sample_count

    @cached_property
    def _near_copy_outcome(self) -> tuple[bool, float, _Criterion]:
        outcomes = [
            self._test_rate(criterion)
            for threshold in _SCORE_THRESHOLDS
            for criterion in self._make_criteria(self._scores < threshold, threshold)
        ]
        outcomes += map(self._test_isolated, self._make_criteria(self._isolated_match_mask, self._threshold))
        # `min` takes the first of ties, so without any hit the evidence is that of the widest threshold.
        return min(outcomes, key=lambda outcome: (not outcome[0], outcome[1]))

    def find_proven_samples(self) -> np.ndarray:
        """Mask the samples that a positive near-copy test counted on training items."""
        is_conclusive, _, criterion = self._near_copy_outcome
        return (criterion.sample_mask | self._isolated_match_mask) & self._pool.has_train[self._items] & is_conclusive

    def test_verbatim_rate(self, name: str) -> Check:
        """Test the number of singleton training rows that samples equal."""
        contents = self._pool.distinct_rows
        indices = find_first_indices(self._pairing.generated.fingerprints, contents.fingerprints)
        hit_counts = np.bincount(indices[indices >= 0], minlength=len(contents.fingerprints))
        hit_counts *= contents.multiplicities == 1
        pool_size, pair_count = int(contents.multiplicities.sum()), int(np.count_nonzero(contents.multiplicities == 2))
        hit_count, trial_count = self._subsample(hit_counts[contents.in_train], pool_size)
        p_value = compute_rate_p(hit_count, self._allowance * trial_count, pair_count, pool_size / 2)
        train_count, is_conclusive = self._compare_split_rates(hit_counts > 0, contents.in_train, _MIN_HIT_COUNT)
        evidence = (
            f"Samples exactly match {train_count:,} distinct training items that occur only once; unseen real data "
            f"would match about {min(2 * pair_count * self._train_trial_count / pool_size, pool_size):,.1f}."
        )
        is_conclusive &= p_value <= COPY_P
        if not is_conclusive:
            is_hit = (indices >= 0) & (hit_counts[indices] > 0)
            is_conclusive, isolated_p, _ = self._test_isolated(
                _Criterion(is_hit, self._null_distribution.loo_is_verbatim)
            )
            p_value = isolated_p if is_conclusive else p_value
        return Check(name, "copy", is_conclusive, evidence, p_value)

    def test_near_copy_rate(self, name: str) -> Check:
        """Test the number of training items that samples nearly copy, at each threshold and for isolated matches."""
        is_conclusive, p_value, criterion = self._near_copy_outcome
        hit_mask, chance_count = self._count_hits(criterion) > 0, criterion.loo_mask.mean() * self._train_trial_count
        evidence = (
            f"Samples nearly copy {np.count_nonzero(hit_mask & self._pool.has_train):,} distinct training items"
            + f" and {np.count_nonzero(hit_mask & ~self._pool.has_train):,} holdout items" * self._has_holdout
            + f"; unseen real data would be that close to about {chance_count:,.1f}."
        )
        return Check(name, "copy", is_conclusive, evidence, p_value)

    def test_repeats(self) -> tuple[Check, Check]:
        """Test for items that samples repeat far more often than their frequency in the real data explains.

        Mode collapse also repeats samples, but its modes match a training item only at the chance rate.

        Returns:
            The test, and a guard that triggers if any such item is a training item.
        """
        pool, null_distribution = self._pool, self._null_distribution
        is_match = (self._scores < COPY_THRESHOLD) | self._is_verbatim
        vote_counts, match_counts = (
            np.bincount(ids, minlength=len(pool.tags)) for ids in (self._items, self._items[is_match])
        )
        mode_count = int(self._is_overrepresented(vote_counts).sum())
        is_repeated = self._is_overrepresented(match_counts)
        if is_repeated.any() and not self.is_fine_grained:
            is_repeated &= pool.tags != TRAIN | HOLDOUT  # a row that is also in the holdout is a frequent row
        # Modes lie in dense regions, where a table's rows are matched far more often than on average.
        is_sparse = np.isin(np.arange(len(pool.tags)), self._items[self._scores < CLOSE_THRESHOLD])
        hit_count, exceeds_ratio = self._compare_split_rates(is_repeated & is_sparse, pool.has_train, 1)
        train_count = int(np.count_nonzero(is_repeated & pool.has_train))
        loo_mask = null_distribution.chance_scores < np.where(
            null_distribution.loo_is_verbatim, CLOSE_THRESHOLD, COPY_THRESHOLD
        )
        p_value = null_distribution.compute_rate_p(
            hit_count, self._allowance * mode_count * pool.train_fraction, loo_mask
        )
        # A table's most probable row can be a singleton, so one item is conclusive only in fine-grained data.
        is_conclusive = exceeds_ratio and p_value <= COPY_P and (hit_count > 1 or self.is_fine_grained)
        evidence = "No training item is copied more often than its frequency in the real data explains."
        if train_count:
            evidence = (
                f"{match_counts[is_repeated & pool.has_train].sum():,} samples are copies of only {train_count:,} "
                f"training item{'s' * (train_count > 1)}, far more often than the real data explains."
            )
        return (
            Check("repeated_copies", "copy", is_conclusive, evidence, p_value),
            Check("few_repeated_copies", "guard", train_count > 0, evidence),
        )

    def _is_overrepresented(self, sample_counts: np.ndarray) -> np.ndarray:
        """Test, per item, whether its count among the samples is significant given its count among the real rows."""
        items, row_counts = np.flatnonzero(sample_counts > 1), np.bincount(self._pool.item_of_row)
        sample_fraction = self._sample_count / (self._sample_count + row_counts.sum())
        mask = np.zeros(len(sample_counts), bool)
        p_values = betainc(sample_counts[items], row_counts[items] + 1, sample_fraction)
        mask[items] = p_values <= _EXPECTED_FALSE_REPEATS / len(mask)
        return mask

    def _make_criteria(self, sample_mask: np.ndarray, threshold: float) -> list[_Criterion]:
        """Build the match criteria.

        One counts matches of singletons. In fine-grained data, another counts inexact matches of any item, which no
        duplicate explains.
        """
        null_distribution, is_singleton = self._null_distribution, self._pool.multiplicities[self._items] == 1
        loo_mask = (null_distribution.chance_scores < threshold) & (null_distribution.loo_multiplicities <= 2)
        criteria = [_Criterion(sample_mask & is_singleton, loo_mask)]
        if sample_mask.any() and (null_distribution.loo_multiplicities > 1).any() and self.is_fine_grained:
            criteria.append(_Criterion(sample_mask & ~self._is_verbatim, null_distribution.loo_scores < threshold))
        return criteria

    def _count_hits(self, criterion: _Criterion) -> np.ndarray:
        return np.bincount(self._items[criterion.sample_mask], minlength=len(self._pool.tags))

    def _subsample(self, hit_counts: np.ndarray, pool_size: int) -> tuple[float, float]:
        """Compute the expected number of items hit by at most `pool_size` of the samples, and the trial count.

        With more samples than items, the number of distinct hits saturates while the trial count would keep growing.
        """
        fraction = min(pool_size / self._sample_count, 1)
        return float((1 - (1 - fraction) ** hit_counts[hit_counts > 0]).sum()), fraction * self._train_trial_count

    def _compare_split_rates(self, hit_mask: np.ndarray, in_train: np.ndarray, min_hit_count: int) -> tuple[int, bool]:
        """Count the training hits, and test that they reach `min_hit_count` and twice the rate of the other hits."""
        train_count, other_count = int(hit_mask[in_train].sum()), int(hit_mask[~in_train].sum())
        train_size, other_size = int(in_train.sum()), int((~in_train).sum())
        exceeds_ratio = bool(exceeds_rate_ratio(train_count, other_count, train_size, other_size))
        return train_count, exceeds_ratio and train_count >= min(min_hit_count, train_size)

    def _test_rate(self, criterion: _Criterion) -> tuple[bool, float, _Criterion]:
        hit_counts, has_train = self._count_hits(criterion), self._pool.has_train
        hit_count, trial_count = self._subsample(hit_counts[has_train], self._pool.effective_size)
        p_value = self._null_distribution.compute_rate_p(hit_count, self._allowance * trial_count, criterion.loo_mask)
        p_value = min(p_value * len(_SCORE_THRESHOLDS), 1.0)
        return (
            self._compare_split_rates(hit_counts > 0, has_train, _MIN_HIT_COUNT)[1] and p_value <= COPY_P,
            p_value,
            criterion,
        )

    @cached_property
    def _isolated_match_mask(self) -> np.ndarray:
        """The samples below the isolation threshold. An image must also be as close as its match's degraded copies."""
        pool, mask = self._pool, self._scores < self._threshold
        if not (pool.space.make_positive_controls and mask.any()):
            return mask
        sample_indices = np.flatnonzero(mask)[np.argsort(self._scores[mask], kind="stable")]
        pairs = self._pairing.pair_with_nearest(sample_indices)
        # Positive controls are made for the closest items only; the others use the median of those limits.
        rows = list(dict.fromkeys(pair.train for pair in pairs))[:_MAX_CONTROL_ITEMS]
        controls = pool.space.make_positive_controls(np.array(rows))
        control_neighbors = pool.index.search(
            controls.reshape(-1, controls.shape[2]), k=1, augmenter=pool.space.augmenter
        )
        limits = control_neighbors.distances.reshape(len(rows), -1).max(axis=1)
        limit_by_row, median_limit = dict(zip(rows, limits, strict=True)), np.median(limits)
        sample_limits = [limit_by_row.get(pair.train, median_limit) for pair in pairs]
        mask[sample_indices] = self._pairing.neighbor_scores.neighbors.distances[sample_indices, 0] <= sample_limits
        return mask

    def _test_isolated(self, criterion: _Criterion) -> tuple[bool, float, _Criterion]:
        """Test isolated matches against the rate of natural duplicates, which would also pair up the other samples.

        This makes the test valid for a training set that is too small to estimate a rate from.
        """
        pool, null_distribution, hit_counts = self._pool, self._null_distribution, self._count_hits(criterion)
        if not hit_counts.any():
            return False, 1.0, criterion
        is_one_hit_sufficient = not self._has_holdout and self.is_fine_grained
        hit_count, is_conclusive = self._compare_split_rates(
            hit_counts > 0, pool.has_train, 1 if is_one_hit_sufficient else _MIN_HIT_COUNT
        )
        if not is_conclusive:
            return False, 1.0, criterion
        chance_rate, scores = float(criterion.loo_mask.mean()), self._scores[criterion.sample_mask]
        sample_pair_count, compared_pair_count = self._count_sample_pairs(criterion.sample_mask)
        # A fine-tune copies few items many times. Each sample counts, unless the data has frequent items.
        if (
            is_one_hit_sufficient
            and not sample_pair_count
            and np.count_nonzero(pool.multiplicities > 1) <= _MAX_ACCIDENTAL_DUPLICATES
        ):
            hit_count = int(hit_counts.sum())
        # If the training set has exact duplicates, a few exact matches may be further duplicates.
        is_explicable = self._is_verbatim[criterion.sample_mask].all() and null_distribution.loo_is_verbatim.any()
        if is_explicable and hit_count < min(_MIN_HIT_COUNT, int(pool.has_train.sum())):
            return False, 1.0, criterion
        has_no_duplicates = not chance_rate and not sample_pair_count
        compared_pair_count += _PRIOR_PAIR_COUNT * has_no_duplicates
        p_value = compute_rate_p(
            hit_count,
            self._train_trial_count,
            chance_rate * null_distribution.effective_query_count + sample_pair_count,
            null_distribution.effective_query_count + compared_pair_count / pool.effective_size,
        )
        # One accidental duplicate in a small training set implies a high chance rate, which must not explain this many.
        is_sparse = self.is_fine_grained or (not pool.space.is_continuous and np.median(scores) < COPY_THRESHOLD)
        if is_sparse and not sample_pair_count and criterion.sample_mask.mean() >= max(_MAX_NATURAL_RATE, chance_rate):
            return True, p_value, criterion
        if not self.is_fine_grained and hit_count < 2 * chance_rate * self._train_trial_count:
            return False, p_value, criterion  # a model that is smoother than the data has fewer duplicates of its own
        is_near_exact = is_one_hit_sufficient and has_no_duplicates and scores.min() < _NEAR_EXACT_SCORE
        return p_value <= COPY_P or bool(is_near_exact), p_value, criterion

    def _select_unmatched(self, match_mask: np.ndarray) -> np.ndarray:
        """Select the indices outside `match_mask`, in hash order, which is independent of the input order."""
        indices = np.flatnonzero(~match_mask)
        return indices[np.argsort(self._pairing.generated.fingerprints[indices], kind="stable")]

    def _count_sample_pairs(self, hit_mask: np.ndarray) -> tuple[float, float]:
        """Count the pairs of other samples that are about as close to each other as the hits, and the pairs compared.

        Three or more samples that are close but not identical are a mode of the generator, not natural duplicates.
        """
        generated, threshold = self._pairing.generated, self._threshold
        is_matched = self._is_verbatim | (self._scores < max(threshold, COPY_THRESHOLD))
        indices = self._select_unmatched(is_matched)[:_MAX_EXAMINED_ROWS]
        if len(indices) < 2:
            return 0, 0
        sample_pool = Pool(
            [EncodedSamples(generated.rows[indices], generated.fingerprints[indices])], self._pool.space, None, 0
        )
        items, first_rows = np.unique(sample_pool.item_of_row, return_index=True)
        distances = sample_pool.index.search(generated.rows[indices[first_rows]], k=2, exclude=items).distances
        # Columns: the distance to itself, then to its two nearest neighbors.
        distances = smooth_distances(np.pad(distances, ((0, 0), (1, 0))), sample_pool)
        if self.is_fine_grained:
            threshold = min(threshold, max(2 * self._scores[hit_mask].max(), _NEAR_EXACT_SCORE))
        is_close = distances < threshold * self._pairing.neighbor_scores.scales[indices[first_rows], None]
        # In fine-grained data, a seed that is used twice explains no inexact match.
        counts_identical = self._is_verbatim[hit_mask].any() | (is_close[:, 0] & (not self.is_fine_grained))
        # A generator may repeat one default output, which must not dominate the count.
        identical_count = np.minimum(sample_pool.item_sizes - 1, _MIN_HIT_COUNT)[counts_identical].sum()
        close_count = np.count_nonzero((sample_pool.item_sizes == 1) & is_close[:, 1] & ~is_close[:, 2]) / 2
        return float(identical_count + close_count), len(indices) * (len(indices) - 1) / 2
