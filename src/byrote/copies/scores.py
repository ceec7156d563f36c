"""The copy score: a query's distance to its nearest item over the RMS distance to the next nine items."""

from dataclasses import dataclass

import numpy as np

from byrote.features.pool import Pool
from byrote.runtime.context import RunContext
from byrote.search import Neighbors

COPY_THRESHOLD = 1 / 3  # a lower score is a copy
CLOSE_THRESHOLD = 1 / 2  # a lower score is a close match
SCALE_NEIGHBOR_COUNT = 9
MIN_QUERY_COUNT, MAX_QUERY_COUNT = 2_000, 10_000  # real items that are scored against the others
_MIN_CLUSTER_SIZE = 5  # fewer near-duplicates than this leave enough unrelated items among ten neighbors
_CLUSTER_SEARCH_DEPTH = 128
_CLUSTER_DISTANCE_RATIO = 0.4  # of the median distance to the fifth neighbor


@dataclass(frozen=True)
class NeighborScores:
    neighbors: Neighbors
    scales: np.ndarray  # (m,) RMS distance to the nine neighbors after the first; 0 where there is none
    scores: np.ndarray  # (m,) distance to the first over that scale
    train_items: np.ndarray  # (m,) the nearest item that has a member in train
    train_distances: np.ndarray
    fifth_distance: float  # the median distance to the fifth neighbor


def score_neighbors(
    pool: Pool,
    queries: np.ndarray,
    context: RunContext,
    stage: str,
    exclude: np.ndarray | None = None,
    median_fifth_distance: float | None = None,
) -> NeighborScores:
    """Search the pool for `queries` and score them.

    `median_fifth_distance` is the `fifth_distance` of the pool's own items. By default it is computed from the queries.
    """

    def search(indices: np.ndarray, k: int, eligible: np.ndarray | None = None) -> Neighbors:
        excluded = None if exclude is None else exclude[indices]
        return pool.index.search(
            queries[indices],
            k=k,
            augmenter=pool.space.augmenter,
            exclude=excluded,
            eligible=eligible,
            context=RunContext(directory=context.directory),
        )

    neighbors = pool.index.search(
        queries, augmenter=pool.space.augmenter, exclude=exclude, tags=pool.tags, context=context, stage=stage
    )
    distances = smooth_distances(neighbors.distances, pool)
    scales = compute_rms(distances[:, 1:])
    fifth_distance = float(np.median(distances[:, _MIN_CLUSTER_SIZE - 1]))
    in_cluster = np.flatnonzero(
        distances[:, _MIN_CLUSTER_SIZE - 1] < _CLUSTER_DISTANCE_RATIO * (median_fifth_distance or fifth_distance)
    )
    if len(in_cluster):
        scales[in_cluster] = _compute_scales_past_cluster(
            smooth_distances(search(in_cluster, _CLUSTER_SEARCH_DEPTH).distances, pool)
        )

    is_train = pool.has_train[neighbors.ids] & (neighbors.ids >= 0)
    first_train = np.arange(len(queries)), is_train.argmax(axis=1)
    train_items, train_distances = neighbors.ids[first_train], neighbors.distances[first_train]
    if len(without_train := np.flatnonzero(~is_train.any(axis=1))):
        nearest_train = search(without_train, 1, pool.has_train)
        train_items[without_train], train_distances[without_train] = (
            nearest_train.ids[:, 0],
            nearest_train.distances[:, 0],
        )
    return NeighborScores(
        neighbors, scales, divide_by_scales(distances[:, 0], scales), train_items, train_distances, fifth_distance
    )


def smooth_distances(distances: np.ndarray, pool: Pool) -> np.ndarray:
    """Add one to Hamming distances, so that an exact match scores lower for an isolated row than a frequent one."""
    return distances if pool.space.is_continuous else distances + 1


def divide_by_scales(distances: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.divide(distances, scales, out=np.ones(len(scales)), where=scales > 0)


def compute_rms(distances: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(distances)
    return np.sqrt(np.square(distances).sum(axis=1, where=is_finite) / np.maximum(is_finite.sum(axis=1), 1))


def _compute_scales_past_cluster(distances: np.ndarray) -> np.ndarray:
    """Compute the scale from the neighbors after distance first doubles, since near-duplicates mask each other."""
    gaps = (2 * distances[:, :-1] < distances[:, 1:]) & np.isfinite(distances[:, 1:])
    gaps[:, : _MIN_CLUSTER_SIZE - 1] = False
    starts = gaps.argmax(axis=1) + 1
    padded = np.pad(distances, ((0, 0), (0, SCALE_NEIGHBOR_COUNT)), constant_values=np.inf)
    return compute_rms(np.take_along_axis(padded, starts[:, None] + np.arange(SCALE_NEIGHBOR_COUNT), axis=1))


def compute_item_scores(pool: Pool, query_scores: NeighborScores) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest score of the queries that have each item as nearest (else 1), and that query (else -1)."""
    ids, distances = query_scores.neighbors.ids, query_scores.neighbors.distances
    ranked = np.argsort(query_scores.scores, kind="stable")
    ranks, columns = np.nonzero(((distances == distances[:, :1]) & (ids >= 0))[ranked])
    items, first_indices = np.unique(ids[ranked[ranks], columns], return_index=True)
    scores, best_queries = np.ones(len(pool.tags)), np.full(len(pool.tags), -1)
    best_queries[items] = ranked[ranks[first_indices]]
    scores[items] = query_scores.scores[best_queries[items]]
    return scores, best_queries
