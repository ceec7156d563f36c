"""The running top-k list of each query's nearest groups, which every scan updates."""

from typing import NamedTuple

import numpy as np
from numba import njit

from byrote.runtime.jit import jit_kernel
from byrote.search.simd import find_lowest_bit

# Votes are fixed-point integers with this scale, so that their sum does not depend on the order of the
# threads. It is divisible by 1 to 16, and 2^29 queries fit in an int64.
VOTE_SCALE = 720720 << 14


class Ranking(NamedTuple):
    ids: np.ndarray  # (queries, k), in order of (distance, id); -1 while empty
    distances: np.ndarray  # (queries, k); infinite while empty
    overflow: np.ndarray  # (queries, words): a bit for each group tied for first that does not fit in the list
    overflow_distance: np.ndarray  # (queries,): the distance of the groups in `overflow`
    exclude: np.ndarray  # (queries,): a group to skip, or -1
    eligible: np.ndarray  # (groups,): False for groups that every query skips


def make_ranking(k: int, exclude: np.ndarray, eligible: np.ndarray) -> Ranking:
    query_count = len(exclude)
    return Ranking(
        np.full((query_count, k), -1, np.int64),
        np.full((query_count, k), np.inf),
        np.zeros((query_count, len(eligible) // 64 + 1), np.uint64),
        np.full(query_count, -1.0),
        exclude,
        eligible,
    )


@njit(inline="always")
def insert_candidate(ranking: Ranking, query: int, group: int, distance: float) -> None:
    """Insert `group` at `distance`, unless the list has it at a smaller distance or has k better groups."""
    ids, distances = ranking.ids, ranking.distances
    last = ids.shape[1] - 1
    position = last
    for slot in range(last):
        if ids[query, slot] == group:
            position = slot
    dropped, dropped_distance = group, distance
    if distance < distances[query, position] or (
        distance == distances[query, position] and group < ids[query, position]
    ):
        dropped, dropped_distance = ids[query, position], distances[query, position]
        while position > 0 and (
            distance < distances[query, position - 1]
            or (distance == distances[query, position - 1] and group < ids[query, position - 1])
        ):
            ids[query, position], distances[query, position] = ids[query, position - 1], distances[query, position - 1]
            position -= 1
        ids[query, position], distances[query, position] = group, distance
    if dropped_distance == distances[query, 0] and dropped_distance == distances[query, last]:
        if ranking.overflow_distance[query] != dropped_distance:
            ranking.overflow_distance[query] = dropped_distance
            for word in range(ranking.overflow.shape[1]):
                ranking.overflow[query, word] = 0
        ranking.overflow[query, dropped >> 6] |= np.uint64(1) << np.uint64(dropped & 63)


@njit(inline="always")
def is_eligible(ranking: Ranking, query: int, group: int) -> bool:
    return (group != ranking.exclude[query]) & ranking.eligible[group]


@jit_kernel()
def insert_candidates(ranking: Ranking, queries: np.ndarray, groups: np.ndarray, distances: np.ndarray) -> None:
    for pair in range(len(queries)):
        insert_candidate(ranking, queries[pair], groups[pair], distances[pair])


@jit_kernel()
def count_votes(ranking: Ranking, tags: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Split each query's vote among the groups tied for first, and return the union of their tags."""
    tied_groups = np.empty(len(votes), np.int64)
    nearest_tags = np.zeros(len(ranking.ids), np.uint8)
    for query in range(len(ranking.ids)):
        min_distance, tie_count = ranking.distances[query, 0], 0
        has_overflow = ranking.overflow_distance[query] == min_distance
        for slot in range(ranking.ids.shape[1]):
            group = ranking.ids[query, slot]
            if group < 0 or ranking.distances[query, slot] != min_distance:
                break
            if has_overflow:
                ranking.overflow[query, group >> 6] |= np.uint64(1) << np.uint64(group & 63)
            else:
                tied_groups[tie_count] = group
                tie_count += 1
        for word in range(ranking.overflow.shape[1] if has_overflow else 0):
            bits = ranking.overflow[query, word]
            while bits:
                tied_groups[tie_count] = 64 * word + find_lowest_bit(bits)
                tie_count += 1
                bits &= bits - np.uint64(1)
        for group in tied_groups[:tie_count]:
            votes[group] += VOTE_SCALE // tie_count
            nearest_tags[query] |= tags[group]
    return nearest_tags
