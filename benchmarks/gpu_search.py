"""The exact search on a GPU, against a tiled float32 `addmm` and `topk`: 20,000 x 1,000,000 Gaussian vectors of 384.

Both start from arrays on the host and return arrays on the host, with k = 10.
"""

import numpy as np
import torch

from benchmarks.measuring import time_implementations
from byrote.search import VectorIndex

NEIGHBOR_COUNT, QUERY_TILE_ROWS = 10, 2_048


def search_with_torch(pool, queries):
    pool, queries = (torch.from_numpy(rows).cuda() for rows in (pool, queries))
    squared_norms = pool.square().sum(1)
    tiles = (torch.addmm(squared_norms, tile, pool.T, alpha=-2) for tile in queries.split(QUERY_TILE_ROWS))
    return torch.cat([tile.topk(NEIGHBOR_COUNT, largest=False).indices for tile in tiles]).cpu().numpy()


if __name__ == "__main__":
    pool, queries = np.split(np.random.default_rng(0).standard_normal((1_020_000, 384), np.float32), [1_000_000])
    implementations = {
        "byrote": lambda: VectorIndex([pool], device="cuda").search(queries, k=NEIGHBOR_COUNT).ids,
        "torch": lambda: search_with_torch(pool, queries),
    }
    ids, times = time_implementations(implementations, repeats=2)
    print(
        f"{torch.cuda.get_device_name()}: byrote {times['byrote']:.2f} s, torch {times['torch']:.2f} s: "
        f"{times['torch'] / times['byrote']:.2f}x; {np.mean(ids['byrote'] == ids['torch']):.3%} of the ids agree"
    )
