"""Allocator tuning that avoids page faults in code that repeatedly allocates and frees megabytes."""

import numpy as np


def reuse_freed_memory() -> None:
    """Raise glibc's trim threshold by allocating and freeing one large block.

    glibc retains freed memory up to twice the largest block freed so far, of at most 32 MiB (mallopt(3)). With a lower
    threshold, decoding photos or running a small network on the CPU spends up to a quarter of its time on page faults.
    """
    np.empty(2**25 - 2**16, np.uint8)
