"""Candidate filtering on a torch device. The remaining pairs are ranked on the CPU, so results are identical."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import torch

from byrote.search.ranking import Ranking

_TILE_ROWS = 16_384
_PAIRS_PER_BATCH = 8_192


class CandidateFilter(ABC):
    """A copy of the pool on the device, in tiles. `rows` are the pool's row indices, ordered by `groups`."""

    dtype: torch.dtype

    def __init__(
        self, get_rows: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, groups: np.ndarray, device: str
    ) -> None:
        self.device = device
        self.groups = torch.as_tensor(groups, device=device)
        self.tiles = {
            start: self._to_device(get_rows(rows[start : start + _TILE_ROWS]))
            for start in range(0, len(rows), _TILE_ROWS)
        }

    def _to_device(self, rows: np.ndarray) -> torch.Tensor:
        return torch.tensor(rows, dtype=self.dtype, device=self.device)

    @abstractmethod
    def compute_bounds(self, queries: torch.Tensor, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Compute lower and upper bounds, shape (queries, items), on the distances that the CPU would compute."""

    def find_candidates(self, queries: np.ndarray, ranking: Ranking) -> Iterator[np.ndarray]:
        """Yield batches (3, pairs) of the query, view and index in `rows` of pairs that could enter `ranking`.

        The caller inserts each batch before it requests the next, which tightens the cutoff.
        """
        query_count, view_count, width = queries.shape
        flat_queries = self._to_device(queries.reshape(-1, width))
        exclude = torch.as_tensor(ranking.exclude, device=self.device)
        eligible_groups = torch.tensor(ranking.eligible, device=self.device)
        k = ranking.ids.shape[1]
        for start, items in self.tiles.items():
            groups = self.groups[start : start + len(items)]
            lower, upper = (
                bound.view(query_count, view_count, -1) for bound in self.compute_bounds(flat_queries, items)
            )
            is_eligible = (groups != exclude[:, None]) & eligible_groups[groups]
            row_bounds = upper.amin(dim=1).masked_fill(~is_eligible, torch.inf)
            local_groups = groups - groups[0]
            group_bounds = row_bounds.new_full((query_count, max(int(local_groups[-1]) + 1, k)), torch.inf)
            group_bounds.scatter_reduce_(1, local_groups.expand(query_count, -1), row_bounds, "amin")
            kth_distances = torch.tensor(ranking.distances[:, -1], device=self.device)
            cutoff = torch.minimum(group_bounds.topk(k, largest=False).values[:, -1], kth_distances)
            is_candidate = (lower <= cutoff[:, None, None]) & is_eligible[:, None]
            pairs = is_candidate.nonzero().cpu().numpy() + np.array([0, 0, start])
            for offset in range(0, len(pairs), _PAIRS_PER_BATCH):
                yield np.ascontiguousarray(pairs[offset : offset + _PAIRS_PER_BATCH].T)


class SymbolFilter(CandidateFilter):
    dtype = torch.int32

    def compute_bounds(self, queries: torch.Tensor, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # The 0-norm counts mismatches, and float64 represents every code exactly.
        mismatches = torch.cdist(queries.double(), items.double(), p=0)
        return mismatches, mismatches


class VectorFilter(CandidateFilter):
    dtype = torch.float32

    def compute_bounds(self, queries: torch.Tensor, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # In float64, which is unaffected by autocast and the global TF32 setting.
        center = items.mean(dim=0, dtype=torch.float64)
        queries, items = queries - center, items - center
        squared_norms = queries.square().sum(dim=1, keepdim=True) + items.square().sum(dim=1)
        estimate = torch.addmm(squared_norms, queries, items.T, alpha=-2)
        error = 1e-9 * squared_norms  # well above float64's rounding error
        return estimate - error, estimate + error
