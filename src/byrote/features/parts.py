"""The parts of items in which partial copies are searched. Each list has one entry per set, the samples last."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from byrote.features.canvases import Canvases


class Sequences(NamedTuple):
    """Sequences of token codes, without padding."""

    tokens: np.ndarray  # (total length,)
    offsets: np.ndarray  # (n + 1,): sequence i is tokens[offsets[i] : offsets[i + 1]]

    @classmethod
    def from_matrix(cls, codes: np.ndarray, is_padded: bool) -> "Sequences":
        """Convert codes (n, length). If `is_padded`, code 0 is padding."""
        if not is_padded:
            return cls(codes.reshape(-1), np.arange(len(codes) + 1) * codes.shape[1])
        return cls(codes[codes > 0], np.cumulative_sum(np.count_nonzero(codes, axis=1), include_initial=True))


class CellColumn(NamedTuple):
    """One column of a table, through all sets."""

    name: str
    codes: np.ndarray  # (rows,): one for each distinct value, and 0 for a missing cell
    numbers: np.ndarray  # (rows,): NaN where the cell is not a number
    words: Sequence[str]  # the text of codes 1, 2, ...
    is_id: bool = False  # a generator may number its rows as the real data does


@dataclass(frozen=True)
class Parts:
    canvases: list[Canvases] = field(default_factory=list)
    sequences: dict[str, list[Sequences]] = field(default_factory=dict)  # by column name; "" outside a table
    columns: list[CellColumn] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.canvases or self.sequences or self.columns)
