"""Containers for a set of samples, as read and as encoded for search."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xxhash

from byrote.data.text import normalize_text
from byrote.runtime.spool import iterate_blocks

if TYPE_CHECKING:
    from byrote.data.columnar import ColumnarTable

CAPTION_FIELDS = ("text", "caption", "prompt")


@dataclass(frozen=True)
class Note:
    """A remark on input that was ignored, or on an assumption. `names` come from the user's data; `text` never does."""

    text: str
    names: tuple[str, ...] = ()


class LazyField(Sequence[object]):
    """A field whose values are read on access, since only a few of a million captions are ever needed."""

    def __init__(self, row_count: int, read_cell: Callable[[int], object]) -> None:
        self._row_count = row_count
        self._read_cell = read_cell

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, row: Any) -> Any:
        return self._read_cell(row)

    def __iter__(self) -> Iterator[object]:
        return map(self._read_cell, range(self._row_count))


@dataclass(kw_only=True)
class Samples:
    kind: ClassVar[str]

    source: str  # how messages refer to this set: its role and its path
    ids: Sequence[str] | Sequence[int]  # relative paths, or 0-based rows
    fields: dict[str, Sequence[object]] = field(default_factory=dict)  # captions or labels, one per item
    notes: list[Note] = field(default_factory=list)
    records: "ColumnarTable | Samples | None" = None  # the source table, if the items are one of its columns

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(kw_only=True)
class Matrix(Samples):
    kind = "rows of numbers"
    values: np.ndarray  # (n, d)


@dataclass(kw_only=True)
class Lines(Samples):
    kind = "lines of text"
    lines: list[str]


@dataclass(frozen=True)
class EncodedSamples:
    """One set of samples, encoded in one feature space."""

    rows: np.ndarray  # (n, d)
    fingerprints: np.ndarray  # (n,), of the raw values: equal fingerprints mean a verbatim match
    # Variants of the items that the model may have been trained on, such as square crops of a wide photo.
    crop_rows: np.ndarray | None = None
    crop_source_rows: np.ndarray | None = None  # for each of `crop_rows`, the index of its item in `rows`
    values: np.ndarray | None = None  # (n, d), a code for each raw value, if `rows` contains their bins
    # (n,), equal for rows that differ only by rounding error. None means the hashes of `rows`.
    row_hashes: np.ndarray | None = None

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "EncodedSamples":
        return cls(rows, hashes := fingerprint_rows(rows), row_hashes=hashes)

    def compute_row_hashes(self) -> np.ndarray:
        return fingerprint_rows(self.rows) if self.row_hashes is None else self.row_hashes


def fingerprint_rows(rows: np.ndarray, seed: int = 0) -> np.ndarray:
    """Compute a 64-bit hash of each row. Floats are hashed at float32 precision, and -0 as 0."""
    hashes = np.empty(len(rows), np.uint64)
    offset = 0
    for batch in iterate_blocks(rows):
        if batch.dtype.kind == "f":
            batch = batch.astype(np.float32) + np.float32(0)
        flat = np.ascontiguousarray(batch).reshape(len(batch), batch[:1].size)
        hashes[offset : offset + len(flat)] = [xxhash.xxh3_64_intdigest(row, seed) for row in flat]
        offset += len(flat)
    return hashes


def normalize_column_name(name: object) -> str:
    """Remove the differences of case and spacing that exporting a table introduces in a column name."""
    return "_".join(normalize_text(str(name)).replace("_", " ").replace("-", " ").split())


def escape_surrogates(name: str) -> str:
    """Escape lone surrogates: a file name need not be valid Unicode, but JSON and HTML must."""
    return name.encode(errors="backslashreplace").decode()
