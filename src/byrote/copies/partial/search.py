"""The partial matches of a set of samples, beside the leave-one-out matches that calibrate them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from byrote.copies.partial.contract import Candidates, PartMatcher
from byrote.copies.scores import COPY_THRESHOLD
from byrote.features.pool import Pool

_MAX_NATURAL_RATE = 0.15  # if more real items match another, a match alone is no evidence
_CHANCE_MARGIN = 1.8  # over the upper quartile of chance strengths, which is high for blurred images
_COMPARABLE_STRENGTH = 0.6  # of the best match's


class PartialSearch:
    """`get_chance_strengths` gives the leave-one-out queries' strengths. It is only called if a sample matches."""

    def __init__(
        self, pool: Pool, matcher: PartMatcher, candidates: Candidates, get_chance_strengths: Callable[[], np.ndarray]
    ) -> None:
        self.pool, self.matcher, self.candidates = pool, matcher, candidates
        self.rows, self.strengths = candidates.rows[:, 0], candidates.strengths[:, 0]
        self.has_matches = bool((self.strengths >= 1).any())
        self.chance_strengths = get_chance_strengths() if self.has_matches else np.zeros(1)

    @cached_property
    def is_natural(self) -> bool:
        """Whether real items commonly match each other, as with a shared backdrop or in a narrow domain."""
        return bool(np.mean(self.chance_strengths >= 1) > _MAX_NATURAL_RATE)

    @cached_property
    def match_threshold(self) -> float:
        """The strength from which a match counts in a test."""
        if self.is_natural:
            return float(np.quantile(self.chance_strengths, 0.95))
        return max(_CHANCE_MARGIN * float(np.quantile(self.chance_strengths, 0.75)), 1.0)

    @cached_property
    def copy_threshold(self) -> float:
        """The strength from which a single match is a copy."""
        if not self.is_natural:
            return max(self.match_threshold, self.matcher.min_copy_strength)
        high, highest = np.quantile(self.chance_strengths, [0.9, 0.99])
        return max(float(highest + max(highest - high, 0.1 * highest)), self.matcher.min_copy_strength)

    def score_training_matches(self, threshold: float, nearest_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's rank of its best training row, and a score below `COPY_THRESHOLD` from `threshold` on.

        What a holdout item shares with the sample too is no evidence, so that match's strength is subtracted.
        Of several versions of one training item, the one in `nearest_rows`, by whole items, is the closest.
        """
        rows, strengths, _ = self.candidates
        in_train = (rows >= 0) & (rows < self.pool.train_row_count)
        train_strengths = (strengths * in_train).max(axis=1)
        holdout_strengths = (strengths * (~in_train & (strengths >= 1))).max(axis=1)
        excess = np.minimum(train_strengths / threshold, train_strengths - holdout_strengths)
        scores = np.nextafter(COPY_THRESHOLD / np.maximum(excess, COPY_THRESHOLD), 0)
        is_nearest = (rows == nearest_rows[:, None]) & (strengths >= _COMPARABLE_STRENGTH * train_strengths[:, None])
        ranks = (in_train.astype(int) + (is_nearest & (strengths >= threshold))).argmax(axis=1)
        return ranks, np.where(excess > COPY_THRESHOLD, scores, 1.0)
