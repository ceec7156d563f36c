"""Search by Hamming distance: the number of positions at which two sequences differ."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from byrote.runtime.jit import jit_kernel
from byrote.search.index import Index
from byrote.search.ranking import Ranking, insert_candidate, is_eligible
from byrote.search.simd import QUERY_BLOCK_SIZE, SYMBOL_PANEL_SIZE, count_matches, find_lowest_bit

if TYPE_CHECKING:
    from byrote.search.cuda import CandidateFilter


class SymbolIndex(Index):
    """An index of rows of non-negative integer codes below 2^31."""

    def __init__(
        self, parts: Sequence[np.ndarray], groups: np.ndarray | None = None, device: str | None = None
    ) -> None:
        super().__init__(parts, groups, device)
        # One code above the pool's maximum represents every symbol that occurs only in queries.
        self._unseen_code = max(int(part.max()) for part in parts) + 1
        self._panels = np.zeros(
            (-(-len(self.rows) // SYMBOL_PANEL_SIZE), self.width, SYMBOL_PANEL_SIZE),
            np.min_scalar_type(self._unseen_code),
        )
        positions = np.full(self.starts[-1], -1)
        positions[self.rows] = np.arange(len(self.rows))
        for start, part in zip(self.starts, parts, strict=False):
            _fill_panels(part, positions[start:], self._panels)

    def _scan_pool(self, queries: np.ndarray, ranking: Ranking) -> None:
        query_count, view_count, _ = queries.shape
        words = np.zeros((-(-query_count * view_count // QUERY_BLOCK_SIZE) * QUERY_BLOCK_SIZE, self.width), np.uint32)
        words[: query_count * view_count] = queries.reshape(-1, self.width)
        multiplier = 0xFFFFFFFF // np.iinfo(self._panels.dtype).max
        words = np.minimum(words, self._unseen_code) * np.uint32(multiplier)
        min_matches = np.zeros(len(words), np.min_scalar_type(self.width + 1))
        min_matches[query_count * view_count :] = self.width + 1
        _scan_panels(self._panels, self.groups, words, view_count, min_matches, ranking)

    def _compute_distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return (queries != self.get_rows(rows)).sum(axis=1, dtype=np.float64)

    def _make_filter(self, device: str) -> "CandidateFilter":
        from byrote.search.cuda import SymbolFilter

        return SymbolFilter(self.get_rows, self.rows, self.groups, device)


@jit_kernel()
def _fill_panels(part: np.ndarray, positions: np.ndarray, panels: np.ndarray) -> None:
    for row in range(len(part)):
        if positions[row] >= 0:
            panel, lane = positions[row] // SYMBOL_PANEL_SIZE, positions[row] % SYMBOL_PANEL_SIZE
            for column in range(part.shape[1]):
                panels[panel, column, lane] = part[row, column]


@jit_kernel(error_model="numpy")
def _scan_panels(
    panels: np.ndarray,
    groups: np.ndarray,
    words: np.ndarray,
    view_count: int,
    min_matches: np.ndarray,
    ranking: Ranking,
) -> None:
    length, last = words.shape[1], ranking.ids.shape[1] - 1
    matches = np.empty((QUERY_BLOCK_SIZE, SYMBOL_PANEL_SIZE), min_matches.dtype)
    masks = np.empty(QUERY_BLOCK_SIZE, np.uint64)
    query_of_row = np.arange(len(words)) // view_count
    for panel in range(len(panels)):
        for first_row in range(0, len(words), QUERY_BLOCK_SIZE):
            if not count_matches(panels, panel, words, first_row, min_matches, matches, masks):
                continue
            for row in range(first_row, first_row + QUERY_BLOCK_SIZE):
                bits, query = masks[row - first_row], query_of_row[row]
                while bits:
                    lane = find_lowest_bit(bits)
                    bits &= bits - np.uint64(1)
                    position = panel * SYMBOL_PANEL_SIZE + lane
                    match_count = matches[row - first_row, lane]
                    if (
                        position < len(groups)
                        and match_count >= min_matches[row]
                        and is_eligible(ranking, query, groups[position])
                    ):
                        insert_candidate(ranking, query, groups[position], float(length - match_count))
                        kth_distance = ranking.distances[query, last]
                        if kth_distance <= length:
                            # Groups come in order of id, so a later tie loses, unless it is a tie for first.
                            tie_loses = view_count == 1 and kth_distance > ranking.distances[query, 0]
                            min_matches[row] = length - int(kth_distance) + tie_loses
