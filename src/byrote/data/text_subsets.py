"""Writers of a subset of a text file's records. They copy each record's text, so no cell is reformatted."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from byrote.data.tables import Table

_MAX_TRAILING_RECORDS = 16  # more than the summary rows that the reader drops


@dataclass(frozen=True)
class TextRecords:
    records: Sequence[str]  # one for each item, with its line ending
    header: str = ""

    def write(self, rows: np.ndarray, output_path: Path) -> None:
        with output_path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(chain([self.header], (self.records[row] for row in rows)))


class _DelimitedRecord(NamedTuple):
    text: str
    cells: list[str]  # those that are not blank


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def split_json_lines(text: str) -> TextRecords:
    return TextRecords([line for line in split_lines(text) if not _is_blank(line)])


def split_delimited(text: str, table: Table) -> TextRecords | None:
    """Find the text of the header and of each row of `table`, or return None unless every row's cells are found.

    Titles above the header and summary rows are omitted, because they were not compared.
    """
    lines, records, start = split_lines(text), [], 0
    reader = csv.reader(lines, delimiter=table.delimiter)
    try:
        for cells in reader:
            if filled_cells := _drop_blank_cells(cells):
                records.append(_DelimitedRecord("".join(lines[start : reader.line_num]), filled_cells))
            start = reader.line_num
    except csv.Error:  # the reader's parser accepts longer cells
        return None
    expected_rows = list(map(_drop_blank_cells, table.frame.to_numpy().tolist()))
    column_names = _drop_default_names(list(table.frame.columns))
    extra_count = len(records) - len(table)
    for first in range(extra_count, max(extra_count - _MAX_TRAILING_RECORDS, -1), -1):
        rows = records[first : first + len(table)]
        if all(record.cells == cells for record, cells in zip(rows, expected_rows, strict=True)):
            header_indices = (
                index for index in range(first) if _drop_default_names(records[index].cells) == column_names
            )
            header = records[next(header_indices, first) : first]
            return TextRecords([record.text for record in rows], "".join(record.text for record in header))
    return None


def _is_blank(text: str) -> bool:
    return not text.strip().strip("\x1a")


def _drop_blank_cells(cells: list[str]) -> list[str]:
    return [cell for cell in cells if not _is_blank(cell)]


def _drop_default_names(names: list[str]) -> list[str]:
    return [name.strip() for name in names if not name.strip().startswith("Unnamed: ")]
