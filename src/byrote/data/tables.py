"""Readers for tables in delimited text, JSON Lines and Parquet."""

import csv
import io
import json
import operator
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from byrote.data.columnar import PARQUET_SUFFIXES
from byrote.data.files import get_data_suffix, read_text
from byrote.data.samples import Note, Samples, normalize_column_name
from byrote.errors import InputError

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".jsonl"}  # text formats only
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "?", "-", "\\n"}
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(kw_only=True)
class Table(Samples):
    kind = "a table"
    frame: pd.DataFrame
    delimiter: str = ","


def make_table(frame: pd.DataFrame, source: str, delimiter: str = ",") -> Table:
    names = [str(name).strip() or f"Unnamed: {index}" for index, name in enumerate(frame.columns)]
    if duplicate_names := [name for name, count in Counter(map(normalize_column_name, names)).items() if count > 1]:
        raise InputError(f"{source}: two columns are named {duplicate_names[0]!r}. Rename one, or add a header row.")
    if frame.empty:
        raise InputError(f"{source}: the table has no rows. Pass at least one.")
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    return Table(source=source, ids=range(len(frame)), frame=frame, delimiter=delimiter)


def read_table(file: Path | io.BytesIO, name: str, source: str) -> Table:
    suffix = get_data_suffix(name)
    if suffix in PARQUET_SUFFIXES:
        return make_table(pd.read_parquet(file), source)
    text = read_text(file, source)
    if suffix == ".jsonl":
        return make_table(pd.DataFrame(parse_json_lines(text, source)), source)
    return read_delimited(text, source)


def parse_json_lines(text: str, source: str) -> list[Any]:
    values = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            values += [json.loads(line)] if line.strip().strip("\x1a") else []
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source}: line {line_number} is not JSON ({error.msg}). Put one complete record on each line."
            ) from error
    return values


def read_delimited(text: str, source: str, may_have_units: bool = True) -> Table:
    head = io.StringIO(text[: 2**22], newline="").readlines()[:200]
    layouts = (_infer_layout(head, candidate) for candidate in _DELIMITERS)
    _, delimiter, skipped_lines, header = max(layouts, key=lambda layout: layout.score)
    if not (column_count := len(header)):
        raise InputError(f"{source}: the table has no rows. Pass at least one.")
    ragged_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{delimiter}\x1a'):
            ragged_rows.append(row)
        return "skip"

    index_names = [str(index) for index in range(column_count)]
    frame = pyarrow.csv.read_csv(
        io.BytesIO(text[sum(map(len, head[:skipped_lines])) :].encode() + b"\n"),
        pyarrow.csv.ReadOptions(column_names=index_names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=handle_ragged_row),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(index_names, pa.string())),
    ).to_pandas(types_mapper=pd.ArrowDtype)
    if ragged_rows:
        raise InputError(
            f"{source}: the row {ragged_rows[0].text[:60]!r} has {ragged_rows[0].actual_columns} cells "
            f"where the others have {column_count}. Fix or remove it."
        )
    is_filled = frame.apply(lambda column: column.str.strip() != "").to_numpy(bool)
    names = [cell.strip() for cell in header]
    is_index_header = any(names == [str(start + index) for index in range(column_count)] for start in (0, 1))
    is_headerless = all(map(_NUMBER.fullmatch, names)) and not is_index_header
    row_mask = is_filled.any(axis=1)
    row_mask[0] &= is_headerless
    first_row, *next_rows = frame.loc[np.flatnonzero(row_mask)[:20]].to_numpy().tolist() or [[]]
    if has_units := may_have_units and _is_unit_row(first_row, next_rows):
        row_mask[row_mask.argmax()] = False
    column_mask = is_filled.any(axis=0)
    frame = frame.set_axis(index_names if is_headerless else names, axis=1)
    table = make_table(frame.loc[row_mask, column_mask], source, delimiter)
    if titles := tuple(line.strip() for line in head[:skipped_lines] if line.strip(f' \t\r\n"{delimiter}')):
        table.notes.append(Note("Lines above the header were ignored", titles))
    if has_units:
        table.notes.append(Note("A row of units below the header was ignored", tuple(filter(str.strip, first_row))))
    return table


def _is_unit_row(row: list[str], next_rows: list[list[str]]) -> bool:
    """Check whether `row` contains no number, and has text such as "kg" above a numeric column."""
    is_numeric = [all(_NUMBER.fullmatch(cell.strip()) for cell in column) for column in zip(*next_rows, strict=True)]
    has_text = [cell.strip().casefold() not in MISSING_VALUES for cell in row]
    return not any(_NUMBER.fullmatch(cell.strip()) for cell in row) and any(map(operator.and_, is_numeric, has_text))


class _Layout(NamedTuple):
    score: tuple[int, int]  # rows with the most common column count (0 for a single column), and that count
    delimiter: str
    skipped_lines: int
    header: list[str]


def _infer_layout(head: list[str], delimiter: str) -> _Layout:
    reader = csv.reader(head, delimiter=delimiter)
    rows = []
    start_line = 0
    for cells in islice(reader, 100):
        if filled_count := sum(bool(cell.strip()) for cell in cells):
            rows.append((start_line, cells, filled_count))
        start_line = reader.line_num
    if not rows:
        return _Layout((0, 0), delimiter, 0, [])
    column_count = Counter(len(cells) for _, cells, _ in reversed(rows)).most_common(1)[0][0]
    regular_rows = [row for row in rows if len(row[1]) == column_count]
    # A spreadsheet pads a title to the table's width, but leaves those cells empty.
    max_filled_count = max(filled_count for _, _, filled_count in regular_rows)
    start_line, header, _ = next(
        row for row in regular_rows if 2 * row[2] > max_filled_count or (row[2] and not row[1][0].strip())
    )
    # Decimal commas can split every row into the same number of cells, but not the header above them.
    return _Layout((len(regular_rows) * (column_count > 1), column_count), delimiter, start_line, header)
