"""Gaussian noise seeded per item, so that it is independent of batch size and order."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK_VALUES = 2**23


def generate_item_noise(seed: int, items: Sequence[int], shape: Sequence[int], draw_count: int) -> Iterator[Tensor]:
    """Yield `draw_count` noise tensors of shape (len(items), *shape).

    Each item has its own generator, which is read in blocks of many draws.
    """
    generators = [np.random.default_rng([seed, item]) for item in items]
    draws_per_block = max(_BLOCK_VALUES // (len(items) * math.prod(shape)), 1)
    for start in range(0, draw_count, draws_per_block):
        block = np.empty((len(items), min(draws_per_block, draw_count - start), *shape), np.float32)
        for generator, item_block in zip(generators, block, strict=True):
            generator.standard_normal(dtype=np.float32, out=item_block)
        yield from torch.from_numpy(block).unbind(1)


def derive_torch_seed(seed: int, item: int) -> int:
    """Derive the seed of the torch.Generator with which a pipeline generates the sample `item`."""
    return int(np.random.SeedSequence([seed, item]).generate_state(1, np.uint64)[0] >> 11)  # exact in JSON's floats
