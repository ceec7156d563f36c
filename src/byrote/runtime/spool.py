"""Arrays that may exceed memory. A large one is written to a temporary file and memory-mapped."""

import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from byrote.errors import InputError

_MAX_MEMORY_BYTES = 2**28
_BLOCK_VALUES = 2**22


class Spool(io.RawIOBase):
    """A byte buffer that is written once, sequentially, and then read."""

    def __init__(self) -> None:
        self._file: IO[bytes] = io.BytesIO()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def write(self, content: Any) -> int:
        with _translate_disk_errors():
            if isinstance(buffer := self._file, io.BytesIO) and self.tell() + len(content) > _MAX_MEMORY_BYTES:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it must live as long as its memory map)
                self._file.write(buffer.getbuffer())
            return self._file.write(content)

    def map_bytes(self) -> np.ndarray:
        """Return all written bytes as a uint8 array."""
        if isinstance(self._file, io.BytesIO):
            return np.frombuffer(self._file.getvalue(), np.uint8)
        with _translate_disk_errors(), self._file:
            self._file.flush()
            return np.memmap(self._file, np.uint8, "r").view(np.ndarray)


@contextmanager
def _translate_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A large temporary file cannot be written to {tempfile.gettempdir()} ({error.strerror}). "
            "Free disk space, or set $TMPDIR."
        ) from error


class RowBuffer:
    """An array that grows by blocks with the same dtype and row shape."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._row_count = 0

    def extend(self, block: np.ndarray) -> None:
        self._dtype, self._row_shape = block.dtype, block.shape[1:]
        self._spool.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8))
        self._row_count += len(block)

    def to_array(self) -> np.ndarray:
        return self._spool.map_bytes().view(self._dtype).reshape(self._row_count, *self._row_shape)


def concatenate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    buffer = RowBuffer()
    for block in blocks:
        buffer.extend(block)
    return buffer.to_array()


def iterate_blocks(values: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield `values`, or only its `rows`, in blocks of a few million elements.

    At least one block is yielded, even for an empty array.
    """
    block_rows = max(_BLOCK_VALUES // max(values[:1].size, 1), 1)
    for start in range(0, max(len(values if rows is None else rows), 1), block_rows):
        yield values[start : start + block_rows] if rows is None else values[rows[start : start + block_rows]]


def map_blocks(values: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return concatenate_blocks(map(transform, iterate_blocks(values)))


def convert_dtype(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Convert `values` to `dtype` in C order, without a copy if it already has both."""
    is_converted = values.dtype == dtype and values.flags.c_contiguous
    return values if is_converted else map_blocks(values, lambda block: block.astype(dtype))
