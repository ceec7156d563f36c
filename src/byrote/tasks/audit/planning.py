"""The sample count or holdout size that would bound the excess below a limit."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from byrote.tasks.audit.bias_tests import TrainShare

_CANDIDATE_COUNTS = np.geomspace(10, 1e7, 400)
# The observed share varies with new data. This many extra standard errors allow for that.
_MARGIN_Z = 0.84


class RequiredSizes(NamedTuple):
    """Two sizes, either of which suffices. None if the bound already meets the limit, or no size would meet it."""

    sample_count: int | None
    holdout_count: int | None


def compute_variance_floor(share: TrainShare, sample_count: int) -> float:
    """Compute 1 / effective_size - 1 / sample_count.

    This variance comes from votes that concentrate on some items, and more samples do not reduce it.
    """
    return max(1 / share.effective_size - 1 / sample_count, 0)


def find_sample_count(share: TrainShare, sample_count: int, limit: float, z: float) -> int | None:
    """Find the number of samples at which the bound is below `limit`, assuming the same excess."""
    variance_floor = compute_variance_floor(share, sample_count)
    sufficient_counts = (
        count
        for count in _CANDIDATE_COUNTS
        if replace(share, effective_size=1 / (1 / count + variance_floor)).compute_excess_bound(z) < limit
    )
    return _round_up(next(sufficient_counts, None))


def plan_sizes(share: TrainShare, sample_count: int, in_train: np.ndarray, limit: float) -> RequiredSizes:
    """Plan an audit's sizes. `in_train` is per unit, so with groups the holdout is counted in groups."""
    if share.excess_bound <= limit:
        return RequiredSizes(None, None)
    train_count, holdout_count, z = int(in_train.sum()), int((~in_train).sum()), 1.96 + _MARGIN_Z
    variance_floor, surplus = compute_variance_floor(share, sample_count), max(share.observed - share.expected, 0)

    def compute_bound(new_holdout_count: float) -> float:
        expected = train_count / (train_count + new_holdout_count)
        effective_size = 1 / (1 / sample_count + variance_floor * len(in_train) / (train_count + new_holdout_count))
        return replace(
            share, observed=min(expected + surplus, 1), expected=expected, effective_size=effective_size
        ).compute_excess_bound(z)

    sufficient_counts = (
        count
        for count in _CANDIDATE_COUNTS
        if holdout_count < count <= 10 * train_count and compute_bound(count) < limit
    )
    return RequiredSizes(find_sample_count(share, sample_count, limit, z), _round_up(next(sufficient_counts, None)))


def _round_up(count: float | None) -> int | None:
    """Round up to two significant digits."""
    if count is None:
        return None
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
