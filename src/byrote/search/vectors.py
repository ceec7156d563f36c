"""Search by Euclidean distance: filter with a lower bound, then rank the remaining candidates exactly."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from byrote.runtime.jit import jit_kernel, make_read_only
from byrote.runtime.spool import convert_dtype
from byrote.runtime.threads import map_in_threads
from byrote.search.index import Index, limit_blas_threads
from byrote.search.projection import fit_projection
from byrote.search.ranking import Ranking, insert_candidate, is_eligible
from byrote.search.simd import QUERY_BLOCK_SIZE, VECTOR_PANEL_SIZE, bound_distances, find_lowest_bit

if TYPE_CHECKING:
    from byrote.search.cuda import CandidateFilter

_SAMPLE_ROWS = 2048
_BUILD_ROWS = 1024


class VectorIndex(Index):
    """An index of rows of bytes or finite floats, which are compared at float32 precision.

    `view_count` is the expected number of views per query. More views justify fitting a larger projection.
    """

    def __init__(
        self,
        parts: Sequence[np.ndarray],
        groups: np.ndarray | None = None,
        device: str | None = None,
        view_count: int = 1,
    ) -> None:
        # The kernel needs parts of one dtype; using the largest part's minimizes copying.
        largest_dtype = max(parts, key=len).dtype
        all_uint8 = all(part.dtype == np.uint8 for part in parts)
        dtype = largest_dtype if all_uint8 or largest_dtype == np.float64 else np.dtype(np.float32)
        super().__init__([make_read_only(convert_dtype(part, dtype)) for part in parts], groups, device)
        self._part_indices = np.searchsorted(self.starts, self.rows, side="right") - 1
        self._row_in_part = self.rows - self.starts[self._part_indices]

        def pack_panels(start: int) -> tuple[np.ndarray, np.ndarray]:
            rows = self.rows[start : start + _BUILD_ROWS]
            packed_count = -(-len(rows) // VECTOR_PANEL_SIZE)
            quantized, terms = self._projection.quantize(self.get_rows(rows), packed_count * VECTOR_PANEL_SIZE)
            pairs = quantized.view(np.int32).reshape(packed_count, VECTOR_PANEL_SIZE, -1)
            return pairs.transpose(0, 2, 1), terms.reshape(packed_count, VECTOR_PANEL_SIZE, 2).transpose(0, 2, 1)

        with limit_blas_threads():
            sample = np.random.default_rng(0).permutation(self.rows)[:_SAMPLE_ROWS]
            self._projection = fit_projection(self.get_rows(sample), len(self.rows), view_count)
            panel_count = -(-len(self.rows) // VECTOR_PANEL_SIZE)
            pair_count = self._projection.basis.shape[1] // 2 + 1
            panels = np.empty((panel_count, pair_count, VECTOR_PANEL_SIZE), np.int32)
            self._terms = np.empty((panel_count, 2, VECTOR_PANEL_SIZE), np.float32)
            starts = range(0, len(self.rows), _BUILD_ROWS)
            for start, (pairs, terms) in zip(starts, map_in_threads(pack_panels, starts), strict=True):
                panel_slice = slice(start // VECTOR_PANEL_SIZE, start // VECTOR_PANEL_SIZE + len(pairs))
                panels[panel_slice], self._terms[panel_slice] = pairs, terms
        self._panels = panels.view(np.int16)

    def _prepare_queries(self, queries: np.ndarray) -> np.ndarray:
        both_uint8 = queries.dtype == self.parts[0].dtype == np.uint8
        return make_read_only(convert_dtype(queries.reshape(-1, self.width), np.uint8 if both_uint8 else np.float32))

    def _scan_pool(self, queries: np.ndarray, ranking: Ranking) -> None:
        rows = self._prepare_queries(queries)
        quantized, terms = self._projection.quantize(rows, -(-len(rows) // QUERY_BLOCK_SIZE) * QUERY_BLOCK_SIZE)
        terms = np.column_stack([terms, np.full(len(terms), np.inf, np.float32)])
        terms[len(rows) :, 2] = -np.inf
        _scan_panels(
            (self._panels, self._terms, self.groups),
            (tuple(self.parts), self._part_indices, self._row_in_part),
            (rows, quantized.view(np.int32), terms),
            self._projection.scale**2,
            ranking,
        )

    def _compute_distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return _compute_paired_squared_distances(self._prepare_queries(queries), self.get_rows(rows))

    def _finalize_distances(self, distances: np.ndarray) -> np.ndarray:
        return np.sqrt(distances)

    def _make_filter(self, device: str) -> "CandidateFilter":
        from byrote.search.cuda import VectorFilter

        return VectorFilter(self.get_rows, self.rows, self.groups, device)


@jit_kernel(fastmath={"reassoc", "contract"})
def _compute_squared_distance(queries: np.ndarray, query: int, items: np.ndarray, item: int) -> float:
    """Compute the squared distance from differences, so that equal rows are at exactly 0."""
    if queries.itemsize == 1 and queries.shape[1] < 2**15:
        integer_total = np.int32(0)
        for axis in range(queries.shape[1]):
            integer_difference = np.int32(np.int32(queries[query, axis]) - np.int32(items[item, axis]))
            integer_total = np.int32(integer_total + np.int32(integer_difference * integer_difference))
        return float(integer_total)
    total = 0.0
    for axis in range(queries.shape[1]):
        difference = np.float64(np.float32(queries[query, axis])) - np.float64(np.float32(items[item, axis]))
        total += difference * difference
    return total


@jit_kernel()
def _compute_paired_squared_distances(queries: np.ndarray, items: np.ndarray) -> np.ndarray:
    return np.array([_compute_squared_distance(queries, pair, items, pair) for pair in range(len(queries))])


@jit_kernel(error_model="numpy")
def _scan_panels(
    filter_data: tuple, pool_data: tuple, query_data: tuple, scale_squared: float, ranking: Ranking
) -> None:
    panels, panel_terms, groups = filter_data
    parts, part_indices, row_in_part = pool_data
    rows, quantized, terms = query_data
    view_count = len(rows) // len(ranking.ids)
    last = ranking.ids.shape[1] - 1
    query_of_row = np.arange(len(quantized)) // view_count
    bounds = np.empty(QUERY_BLOCK_SIZE * VECTOR_PANEL_SIZE, np.float32)
    for panel in range(len(panels)):
        for first_row in range(0, len(quantized), QUERY_BLOCK_SIZE):
            bits = bound_distances(panels, panel_terms, panel, quantized, terms, first_row, bounds)
            while bits:
                lane = find_lowest_bit(bits)
                bits &= bits - np.uint64(1)
                row = first_row + lane // VECTOR_PANEL_SIZE
                position = panel * VECTOR_PANEL_SIZE + lane % VECTOR_PANEL_SIZE
                if row >= len(rows) or position >= len(groups) or bounds[lane] > terms[row, 2]:
                    continue
                query = query_of_row[row]
                if not is_eligible(ranking, query, groups[position]):
                    continue
                squared_distance = _compute_squared_distance(
                    rows, row, parts[part_indices[position]], row_in_part[position]
                )
                if squared_distance <= ranking.distances[query, last]:
                    insert_candidate(ranking, query, groups[position], squared_distance)
                    for view in range(query * view_count, (query + 1) * view_count):
                        terms[view, 2] = ranking.distances[query, last] * scale_squared
