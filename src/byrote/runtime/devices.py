"""Selection of the torch device, and of batch sizes that fit its memory."""

import os
from collections.abc import Callable

from byrote.errors import InputError


def get_default_device() -> str:
    import torch

    is_cpu_forced = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"  # by `accelerate launch --cpu`
    return "cuda" if torch.cuda.is_available() and not is_cpu_forced else "cpu"


class AdaptiveBatcher:
    """Splits a batch into slices that fit on the GPU. Each out-of-memory error halves their size permanently."""

    def __init__(self) -> None:
        self._max_size = 2**31

    def __call__[Result](self, compute: Callable[[slice], Result], row_count: int) -> list[Result]:
        """Call `compute` on consecutive slices that cover `row_count` rows, and return its results."""
        import torch

        results, start = [], 0
        while start < row_count:
            size = min(self._max_size, row_count - start)
            try:
                results.append(compute(slice(start, start + size)))
                start += size
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise InputError(
                        "A batch of size 1 does not fit in the GPU's memory. Free GPU memory, or pass --device cpu."
                    ) from error
                self._max_size = (size + 1) // 2
        return results
