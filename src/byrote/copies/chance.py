"""The scores that unseen real data would have, estimated once for any number of sample sets."""

from dataclasses import dataclass

import numpy as np

from byrote.copies.scores import (
    CLOSE_THRESHOLD,
    COPY_THRESHOLD,
    MAX_QUERY_COUNT,
    MIN_QUERY_COUNT,
    divide_by_scales,
    score_neighbors,
    smooth_distances,
)
from byrote.features.pool import Pool
from byrote.runtime.context import NO_CONTEXT, RunContext
from byrote.stats.significance import compute_rate_p

_EXPECTED_FALSE_COPIES = 0.01  # among all samples of an ideal model
_IMAGE_THRESHOLD_RANGE = (0.2, 0.7)
_FIT_MARGIN = 10


@dataclass(frozen=True)
class ChanceScores:
    """The statistics of leave-one-out (LOO) queries.

    The queries are pool rows, selected independently of their split, that simulate the samples of an ideal model.
    """

    pool: Pool
    loo_scores: np.ndarray  # against the other items
    chance_scores: np.ndarray  # the same, except that a query with a duplicate matches it
    loo_multiplicities: np.ndarray  # of each query's item
    loo_is_verbatim: np.ndarray  # another unit has the same raw values
    median_loo_distance: float  # smoothed distance to the nearest other item
    fifth_distance: float
    real_distances: np.ndarray  # to the nearest training item, from the holdout or else from the queries
    neighbor_ids: np.ndarray  # (queries, 10)

    @property
    def effective_query_count(self) -> float:
        """The effective number of queries. A close pair is counted twice if both of its items are queries."""
        pool_size = self.pool.effective_size
        query_count = min(len(self.loo_scores), pool_size)
        return query_count / (1 + query_count / pool_size)

    def compute_rate_p(self, hit_count: float, trial_count: float, loo_mask: np.ndarray) -> float:
        """Compute the one-sided p-value that `hit_count / trial_count` exceeds the rate of `loo_mask` (queries,)."""
        return compute_rate_p(
            hit_count, trial_count, loo_mask.mean() * self.effective_query_count, self.effective_query_count
        )

    def extrapolate_min_score(self, sample_count: int) -> float:
        """Extrapolate the score that `sample_count` samples of a non-memorizing model are expected to exceed.

        Near 0, scores follow a power law, which is fitted to the queries. Its exponent is the data's intrinsic
        dimension, which for vectors is at most their width.
        """
        first_decile, median = np.quantile(self.loo_scores, [0.1, 0.5])
        if first_decile == 0:
            return 0.0
        inverse_dimension = max(
            np.log(median / first_decile) / np.log(5), self.pool.space.is_continuous / self.pool.index.width
        )
        return float(first_decile * (10 * _EXPECTED_FALSE_COPIES / sample_count) ** inverse_dimension)

    def compute_isolation_threshold(self, sample_count: int) -> float:
        """Compute the score below which the only chance explanation of a match is a natural duplicate."""
        space = self.pool.space
        if space.make_positive_controls:
            return float(np.clip(self.extrapolate_min_score(sample_count), *_IMAGE_THRESHOLD_RANGE))
        # Images are also checked against positive controls. Other data gets a margin for the error of the fit instead.
        threshold = self.extrapolate_min_score(_FIT_MARGIN * sample_count)
        # The lower limit keeps a score of 0 below the threshold.
        return float(np.clip(threshold, 1e-12, COPY_THRESHOLD if space.is_continuous else CLOSE_THRESHOLD))


def estimate_chance_scores(pool: Pool, sample_count: int, context: RunContext = NO_CONTEXT) -> ChanceScores:
    query_count = int(np.clip(2 * sample_count, MIN_QUERY_COUNT, MAX_QUERY_COUNT))
    query_rows = pool.order[:query_count]
    holdout_indices = np.flatnonzero(pool.order >= pool.train_row_count)[: query_count // 2]
    # A small holdout has too few rows among the queries for its histogram, so more are added.
    rows = np.concatenate([query_rows, pool.order[holdout_indices[holdout_indices >= query_count]]])
    query_items = pool.item_of_row[rows]
    neighbor_scores = score_neighbors(
        pool, pool.index.get_rows(rows), context, "Comparing the real data with itself", query_items
    )

    scores, scales = neighbor_scores.scores[: len(query_rows)], neighbor_scores.scales[: len(query_rows)]
    multiplicities = pool.multiplicities[query_items[: len(query_rows)]]
    real_distances = neighbor_scores.train_distances
    if len(pool.splits) > 1:
        real_distances = np.where(pool.has_train[query_items], 0, neighbor_scores.train_distances)[
            rows >= pool.train_row_count
        ]
    distinct_indices = np.searchsorted(pool.distinct_rows.fingerprints, pool.fingerprints[query_rows])
    return ChanceScores(
        pool,
        scores,
        np.where(
            multiplicities > 1, divide_by_scales(smooth_distances(np.zeros(len(query_rows)), pool), scales), scores
        ),
        multiplicities,
        pool.distinct_rows.multiplicities[distinct_indices] > 1,
        float(np.median(smooth_distances(neighbor_scores.neighbors.distances[:, 0], pool))),
        neighbor_scores.fifth_distance,
        real_distances[np.isfinite(real_distances)],
        neighbor_scores.neighbors.ids[: len(query_rows)],
    )
