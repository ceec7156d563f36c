"""Numba compilation settings for byrote's inner loops."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit


def jit_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a Numba decorator for a kernel that releases the GIL.

    The kernel is compiled once per installation, provided that a cache directory is writable.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # no writable cache, as in a read-only container without a home directory
            return njit(nogil=True, **options)(function)

    return compile_function


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view.

    Numba compiles separate kernels for writable and read-only arrays, and a memory-mapped file is read-only.
    """
    view = array.view()
    view.flags.writeable = False
    return view
