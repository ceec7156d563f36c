"""Removal of the summary rows below a spreadsheet's records: totals, averages and separator lines."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from byrote.data.samples import Note
from byrote.data.tables import Table
from byrote.data.text import normalize_text

_SUMMARY_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|suma|somme|gesamt(summe|ergebnis)?|average|avg|mean|median|count"
    r"|итого|合計|合计|总计)( general| général| \(.*\))?[:.]?"
)
_SEPARATOR_LINE = re.compile(r"[-=_]{3,}")
_MAX_SUMMARY_ROWS = 5
_MIN_RECORDS = 5
_INSPECTED_ROWS = 50


def drop_summary_rows(table: Table) -> Table:
    """Drop trailing rows that are not records. They would be outliers, and match each other across tables."""
    frame = table.frame
    labels: list[str] = []
    while len(frame) > _MIN_RECORDS and len(labels) < _MAX_SUMMARY_ROWS and (label := _find_summary_label(frame)):
        frame = frame.iloc[:-1]
        labels = [label, *labels]
    if not labels:
        return table
    notes = [*table.notes, Note("Summary rows below the records were ignored", tuple(labels))]
    return replace(table, frame=frame.infer_objects(), ids=range(len(frame)), notes=notes)


def _find_summary_label(frame: pd.DataFrame) -> str:
    """Return the label that marks the last row as a summary, or an empty string if the row is a record."""
    cells = {name: str(cell).strip() for name, cell in frame.iloc[-1].items() if pd.isna(cell) is not True}
    cells = {name: cell for name, cell in cells.items() if cell}
    if cells and all(map(_SEPARATOR_LINE.fullmatch, cells.values())):
        return next(iter(cells.values()))
    text_cells = {name: cell for name, cell in cells.items() if re.search(r"^\D*[^\W\d]", cell)}
    if len(text_cells) == 1 < len(cells):
        ((name, label),) = text_cells.items()
        # A label that occurs elsewhere in the column is one of its categories.
        if (
            _SUMMARY_LABEL.fullmatch(normalize_text(label))
            and (frame[name].astype(str).str.strip() == label).sum() == 1
        ):
            return label
    sum_count = sum(_ends_with_sum(frame[name]) for name in cells)
    return next(iter(text_cells.values()), "sum") if sum_count >= (1 if len(cells) < frame.shape[1] else 2) else ""


def _ends_with_sum(cells: pd.Series) -> bool:
    def parse_numbers(part: pd.Series) -> np.ndarray:
        return pd.to_numeric(part.astype(str), errors="coerce").to_numpy(np.float64, na_value=np.nan)

    # The first rows rule out nearly every column before all of its cells are parsed.
    *first_values, last_value = np.abs(
        np.nan_to_num(parse_numbers(cells.iloc[[*range(min(_INSPECTED_ROWS, len(cells) - 1)), -1]]))
    )
    if not last_value > 2 * max(first_values) > 0:
        return False
    numbers = parse_numbers(cells)
    return bool(np.isclose(np.nansum(numbers[:-1]), numbers[-1], rtol=1e-5))
