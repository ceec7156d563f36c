"""Tests of whether samples copy parts of training items: regions, spans, or rare values.

The matchers are blind to the split, so the test against the holdout is exact. The tests against the leave-one-out rate
need no holdout. They leave out whole copies, on both sides, which other tests cover.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from byrote.copies.partial.contract import STRONG_MATCH
from byrote.copies.partial.search import PartialSearch
from byrote.stats.significance import compute_hypergeometric_tails, compute_rate_p
from byrote.tasks.audit.bias_tests import COPY_P, exceeds_rate_ratio
from byrote.tasks.audit.results import Check

_ALLOWANCE = 3  # non-memorizing models favor typical parts, so they may match at this multiple of the chance rate
_STRONG_MARGIN = 1.2  # over the strongest leave-one-out match
_MIN_HIT_COUNT, _MIN_IMAGE_HIT_COUNT = 4, 2  # distinct items
_GUARD_P = 0.01
_MAX_NATURAL_RATE = 0.25  # of unseen real items that have a strong match
_NO_MATCH = "No sample shares a region, a span or a rare value with a real item."
_MAX_FALSE_DISCOVERY_RATE = 0.1


class PartialOutcome(NamedTuple):
    test: Check
    guard: Check
    proven_strengths: dict[int, float]  # by search: from this strength on, few matches are due to chance


class _Hits:
    """The samples whose best match has at least the strength `threshold`, counted on the units that they match."""

    def __init__(self, search: PartialSearch, threshold: float, is_counted: np.ndarray | bool = True) -> None:
        self.search, self.threshold, pool = search, threshold, search.pool
        units = pool.unit_of_row[search.rows[(search.strengths >= threshold) & is_counted]]
        self.counts = np.bincount(units, minlength=len(pool.in_train))
        self.train_count = int(np.count_nonzero(self.counts[pool.in_train]))
        self.holdout_count = int(np.count_nonzero(self.counts)) - self.train_count
        self._split_sizes = int(pool.in_train.sum()), int((~pool.in_train).sum())
        self.exceeds_ratio = bool(exceeds_rate_ratio(self.train_count, self.holdout_count, *self._split_sizes))
        self.chance_rate = float(np.mean(search.chance_strengths >= threshold))

    def is_overwhelming(self) -> bool:
        """Without a holdout, one accidental pair inflates a small set's chance rate. It cannot explain this many."""
        sample_rate = self.counts.sum() / len(self.search.rows)
        is_frequent = sample_rate >= max(_MAX_NATURAL_RATE, _ALLOWANCE * self.chance_rate)
        return bool(is_frequent and self.train_count >= _MIN_HIT_COUNT and not self._split_sizes[1])

    def compute_split_p(self) -> float:
        if not (self.exceeds_ratio and self._split_sizes[1]):
            return 1.0
        return float(
            compute_hypergeometric_tails(self.train_count + self.holdout_count, *self._split_sizes)[self.train_count]
        )

    def compute_rate_p(self, is_strong: bool, in_train_only: bool = True) -> float:
        """Compare the distinct hits with the leave-one-out rate, for all samples and for one sample per unit."""
        search, pool = self.search, self.search.pool
        counts = self.counts[(self.counts > 0) & (pool.in_train | (not in_train_only))]
        is_image = not search.matcher.column_names and pool.space.is_continuous
        if len(counts) < (_MIN_IMAGE_HIT_COUNT if is_strong and is_image else _MIN_HIT_COUNT):
            return 1.0
        query_count = len(search.chance_strengths) / (1 + len(search.chance_strengths) / len(pool.order))
        baseline = self.chance_rate * query_count, query_count + is_strong * search.matcher.prior_query_count
        trial_count = (
            len(search.rows) * (pool.train_fraction if in_train_only else 1) * (1 if is_strong else _ALLOWANCE)
        )
        # With more samples than units, the distinct hits saturate while the trials would keep growing.
        fractions = {1.0, min(len(pool.in_train) / len(search.rows), 1.0)}
        return len(fractions) * min(
            compute_rate_p(float((1 - (1 - fraction) ** counts).sum()), fraction * trial_count, *baseline)
            for fraction in fractions
        )


def run_partial_tests(searches: Sequence[PartialSearch], is_whole_copy: np.ndarray) -> PartialOutcome:
    """Test each search, and report the most significant one."""
    tests, guards, proven_strengths = [], [], {}
    for index, search in enumerate(searches):
        if not search.has_matches:
            continue
        test, guard, hits = _test_search(search, is_whole_copy)
        tests.append(test)
        guards.append(guard)
        chance_count = hits.chance_rate * len(search.rows) * search.pool.train_fraction
        if test.fired and chance_count <= _MAX_FALSE_DISCOVERY_RATE * hits.counts.sum():
            proven_strengths[index] = hits.threshold
    tests.append(Check("partial_copy", "copy", False, _NO_MATCH, 1.0))
    guards.append(Check("few_partial_copies", "guard", False, _NO_MATCH))
    return PartialOutcome(
        min(tests, key=lambda check: (not check.fired, check.p_value)),
        min(guards, key=lambda check: not check.fired),
        proven_strengths,
    )


def _test_search(search: PartialSearch, is_whole_copy: np.ndarray) -> tuple[Check, Check, _Hits]:
    """Return the test, the guard, and the hits that decided the test."""
    matches, weak = _Hits(search, search.match_threshold), _Hits(search, 1.0, ~is_whole_copy)
    strong = _Hits(search, max(STRONG_MATCH, _STRONG_MARGIN * search.chance_strengths.max()), ~is_whole_copy)
    rate_tests = (weak, False), (strong, True)
    outcomes = [(matches.compute_split_p(), matches)]
    outcomes += [(hits.compute_rate_p(is_strong), hits) for hits, is_strong in rate_tests if hits.exceeds_ratio]
    p_value, decisive = min(outcomes, key=lambda outcome: outcome[0])
    p_value = min(p_value * search.matcher.test_count, 1.0)
    is_positive = p_value <= COPY_P
    if not is_positive and (frequent := _Hits(search, STRONG_MATCH, ~is_whole_copy)).is_overwhelming():
        is_positive, decisive = True, frequent
    any_split_p = min(hits.compute_rate_p(is_strong, in_train_only=False) for hits, is_strong in rate_tests)
    is_suspicious = min(p_value, any_split_p * search.matcher.test_count) <= _GUARD_P or strong.exceeds_ratio
    suspicious = decisive if p_value <= _GUARD_P else strong if strong.exceeds_ratio else weak
    return (
        Check("partial_copy", "copy", is_positive, _describe_hits(decisive), p_value),
        Check("few_partial_copies", "guard", is_suspicious, _describe_hits(suspicious)),
        decisive,
    )


def _describe_hits(hits: _Hits) -> str:
    search, pool = hits.search, hits.search.pool
    return (
        f"Samples share {search.matcher.subject} with {hits.train_count:,} distinct training items"
        + f" and {hits.holdout_count:,} holdout items" * (len(pool.splits) > 1)
        + f"; among unseen real data, about {hits.chance_rate * len(search.rows) * pool.train_fraction:,.1f} would."
    )
