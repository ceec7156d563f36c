"""MinHash signatures of text, which are robust to small edits and offsets."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from byrote.runtime.jit import jit_kernel

SIGNATURE_LENGTH = 32
SHINGLE_LENGTH = 4
_BATCH_SIZE = 10_000
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=SIGNATURE_LENGTH, dtype=np.uint64) * 2 + 1


def compute_signatures(texts: Sequence[str]) -> np.ndarray:
    """Compute uint8 signatures of shape (len(texts), SIGNATURE_LENGTH).

    The fraction of equal bytes in two rows estimates the Jaccard similarity of the texts' character shingles.
    """
    batches = [np.empty((0, SIGNATURE_LENGTH), np.uint8)]
    for batch in batched(texts, _BATCH_SIZE):
        padded = [f" {text} ".ljust(SHINGLE_LENGTH) for text in batch]
        code_points = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32)
        batches.append(_compute_min_hashes(code_points, np.cumsum([0, *map(len, padded)]), _MULTIPLIERS))
    return np.concatenate(batches)


@jit_kernel()
def _compute_min_hashes(code_points: np.ndarray, offsets: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    signatures = np.empty((len(offsets) - 1, len(multipliers)), np.uint8)
    minima = np.empty(len(multipliers), np.uint64)
    for text in range(len(signatures)):
        minima[:] = np.uint64(2**64 - 1)
        for start in range(offsets[text], offsets[text + 1] - SHINGLE_LENGTH + 1):
            shingle = np.uint64(0)
            for index in range(start, start + SHINGLE_LENGTH):
                shingle = (shingle ^ np.uint64(code_points[index])) * np.uint64(0x9E3779B97F4A7C15)
                shingle ^= shingle >> np.uint64(32)
            for index in range(len(multipliers)):
                minima[index] = min(minima[index], shingle * multipliers[index])
        for index in range(len(multipliers)):
            signatures[text, index] = minima[index] >> np.uint64(16) & np.uint64(255)  # a minimum's top bits are zero
    return signatures
