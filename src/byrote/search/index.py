"""The search logic common to both metrics: distribute queries to processes and threads, rank, and count votes."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import ThreadpoolController

from byrote.runtime import process_group
from byrote.runtime.cache import Arrays, concatenate_chunks
from byrote.runtime.context import NO_CONTEXT, RunContext
from byrote.runtime.devices import get_default_device
from byrote.runtime.hashes import hash_arrays, hash_bytes
from byrote.runtime.threads import get_thread_count, map_in_threads
from byrote.search.ranking import VOTE_SCALE, Ranking, count_votes, insert_candidates, make_ranking

if TYPE_CHECKING:
    from byrote.search.cuda import CandidateFilter

Augmenter = Callable[[np.ndarray], np.ndarray]
"""Maps queries (b, d) to their augmented views (b, views, d), such as flips and crops."""

_BATCH_ROWS = 512
_LONG_SEARCH_COMPARISONS = 5e11  # a shorter search ends before CUDA has started, and is not worth caching
_CHUNK_QUERIES = 2048


@dataclass(frozen=True)
class Neighbors:
    """Each query's nearest distinct groups, ordered by distance and then by id.

    If there are fewer than k, the remaining entries have id -1 and an infinite distance.
    """

    ids: np.ndarray  # (queries, k)
    distances: np.ndarray  # (queries, k)
    votes: np.ndarray  # (groups,): one per query, split equally among all the groups tied for first
    nearest_tags: np.ndarray  # (queries,): the bitwise union of those groups' tags


class Index(ABC):
    """A pool of rows, given in parts that are never concatenated, so that it may be as large as memory.

    `groups` gives each row's group, numbered from 0, or -1 to omit the row. A group's distance is that of its nearest
    row. `device` is the torch device for candidate filtering; None selects CUDA when it is faster.
    """

    def __init__(self, parts: Sequence[np.ndarray], groups: np.ndarray | None, device: str | None) -> None:
        self.parts = list(parts)
        self.starts = np.cumsum([0, *map(len, parts)])
        self.width = parts[0].shape[1]
        groups = np.arange(self.starts[-1]) if groups is None else groups
        self.rows = np.argsort(groups, kind="stable")[np.count_nonzero(groups < 0) :]
        self.groups = groups[self.rows].astype(np.int64)
        self.group_count = int(self.groups[-1]) + 1
        self.device = device

    def get_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of the pool at the indices `rows`, which run through all parts."""
        result = np.empty((len(rows), self.width), np.result_type(*self.parts))
        for start, part in zip(self.starts, self.parts, strict=False):
            is_in_part = (rows >= start) & (rows < start + len(part))
            result[is_in_part] = part[rows[is_in_part] - start]
        return result

    def search(
        self,
        queries: np.ndarray,
        *,
        k: int = 10,
        augmenter: Augmenter | None = None,
        exclude: np.ndarray | None = None,
        eligible: np.ndarray | None = None,
        tags: np.ndarray | None = None,
        context: RunContext = NO_CONTEXT,
        stage: str = "Searching",
    ) -> Neighbors:
        """Find the `k` nearest groups of each query, in one pass over the pool.

        Args:
            queries: Query rows, shape (m, d).
            k: Number of neighbors per query.
            augmenter: Augments each query. A query's distance is the minimum over its views.
            exclude: A group for each query to skip, or -1, shape (m,).
            eligible: Mask of the eligible groups, shape (groups,).
            tags: Bit flags to report for the nearest groups, shape (groups,).
            context: Receives progress, and caches the chunks of a long search.
            stage: Progress label.
        """
        if queries.shape[1:] != (self.width,):
            raise ValueError(f"queries of shape {queries.shape} do not match the index: expected (n, {self.width})")
        augment = augmenter or (lambda batch: batch[:, None])
        excluded = np.full(len(queries), -1) if exclude is None else exclude.astype(np.int64)
        eligible = np.ones(self.group_count, bool) if eligible is None else eligible
        flags = np.zeros(self.group_count, np.uint8) if tags is None else tags
        first_views = augment(queries[:1])
        is_long = len(queries) * first_views.size * len(self.rows) > _LONG_SEARCH_COMPARISONS
        candidate_filter = self._filter if self.device or (is_long and self._fits_on_gpu) else None
        chunk_size = _CHUNK_QUERIES if is_long else -(-len(queries) // process_group.get_size()) or 1
        chunks = [slice(start, start + chunk_size) for start in range(0, len(queries), chunk_size)]

        def search_chunk(rows: slice) -> Arrays:
            def report_progress(done: int) -> None:
                context.progress(stage, rows.start + done, len(queries))

            return self._search_chunk(
                queries[rows], k, augment, excluded[rows], eligible, flags, candidate_filter, report_progress
            )

        if is_long and context.directory:
            search_hash = hash_arrays([first_views, eligible, flags, np.array([k])]) + self._hash
            named_chunks = (
                (hash_bytes((search_hash + hash_arrays([queries[rows], excluded[rows]])).encode()), rows)
                for rows in chunks
            )
            results = context.open_cache("search").map_jobs(named_chunks, search_chunk)
        else:
            results = process_group.map_across_ranks(
                chunks, partial(map, search_chunk), f"of {len(queries)} in {len(self.rows)}"
            )
        ids, distances = np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
        votes, nearest_tags = np.zeros(self.group_count, np.int64), np.empty(len(queries), np.uint8)
        for rows, result in zip(chunks, results, strict=True):
            ids[rows], distances[rows], nearest_tags[rows] = result["ids"], result["distances"], result["tags"]
            votes[result["voted"]] += result["votes"]
            context.progress(stage, min(rows.stop, len(queries)), len(queries))
        return Neighbors(ids, self._finalize_distances(distances), votes / VOTE_SCALE, nearest_tags)

    def _search_chunk(
        self,
        queries: np.ndarray,
        k: int,
        augment: Augmenter,
        exclude: np.ndarray,
        eligible: np.ndarray,
        tags: np.ndarray,
        candidate_filter: "CandidateFilter | None",
        report_progress: Callable[[int], None],
    ) -> Arrays:
        batch_size = max(min(_BATCH_ROWS // augment(queries[:1]).shape[1], -(-len(queries) // get_thread_count())), 16)

        def rank_batch(start: int) -> Ranking:
            rows = augment(queries[start : start + batch_size])
            ranking = make_ranking(k, exclude[start : start + batch_size], eligible)
            if candidate_filter is None:
                self._scan_pool(rows, ranking)
            else:
                for query, view, position in candidate_filter.find_candidates(rows, ranking):
                    distances = self._compute_distances(rows[query, view], self.rows[position])
                    insert_candidates(ranking, query, self.groups[position], distances)
            return ranking

        votes, results = np.zeros(self.group_count, np.int64), []
        map_batches = map if candidate_filter else map_in_threads
        with limit_blas_threads():
            for ranking in map_batches(rank_batch, range(0, len(queries), batch_size)):
                results.append(
                    {"ids": ranking.ids, "distances": ranking.distances, "tags": count_votes(ranking, tags, votes)}
                )
                report_progress(min(len(results) * batch_size, len(queries)))
        return concatenate_chunks(results) | {"voted": (voted := np.flatnonzero(votes)), "votes": votes[voted]}

    @cached_property
    def _hash(self) -> str:
        return type(self).__name__ + hash_arrays([*self.parts, self.rows, self.groups])

    @cached_property
    def _filter(self) -> "CandidateFilter":
        return self._make_filter(self.device or "cuda")

    @cached_property
    def _fits_on_gpu(self) -> bool:
        return _has_cuda_memory(4 * len(self.rows) * self.width)

    @abstractmethod
    def _make_filter(self, device: str) -> "CandidateFilter":
        """Create this metric's candidate filter on a torch device."""

    @abstractmethod
    def _scan_pool(self, queries: np.ndarray, ranking: Ranking) -> None:
        """Insert every row that could enter the ranking of `queries`, shape (b, views, d)."""

    @abstractmethod
    def _compute_distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Compute the exact distance from each query to its row, as `_scan_pool` would insert it."""

    def _finalize_distances(self, distances: np.ndarray) -> np.ndarray:
        return distances


def limit_blas_threads() -> "ThreadpoolController":
    """Limit BLAS to one thread: the search's threads already use all cores, so BLAS threads would only spin."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _has_cuda_memory(byte_count: int) -> bool:
    """Return whether a GPU has `byte_count` bytes free, plus working memory."""
    # Without NVIDIA's driver the slow import of torch is unnecessary.
    if shutil.which("nvidia-smi") is None or get_default_device() != "cuda":
        return False
    import torch

    return byte_count + 2**31 < torch.cuda.mem_get_info()[0]
