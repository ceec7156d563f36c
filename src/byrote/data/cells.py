"""Parsing of table cells, independent of formatting: `23`, `23.0` and ` 23 ` are the same value."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from byrote.data.tables import MISSING_VALUES, Table
from byrote.data.text import normalize_text
from byrote.errors import InputError

_BOOLEAN_VALUES = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NUMBER_FORMATTING = re.compile(r"^[$€£¥']\s*|(?<=^[-(])[$€£¥]|\s*[$€£¥]$|(?<=\d)[ '’](?=\d{3}(?!\d))")  # noqa: RUF001
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[-+]?(?=\{decimal_mark}?\d)([1-9]\d{{0,2}}(\{group_mark}\d{{2,3}})*\{group_mark}\d{{3}}|\d*)"
        rf"(\{decimal_mark}\d*)?(e[-+]?\d+)?%?"
    )
    for decimal_mark, group_mark in (".,", ",.")
}
_DATE_PATTERN = re.compile(
    r"(\d{1,4}[-/. ] ?(\d{1,2}|[a-z]{3,9})[-/., ] ?\d{1,4}|[a-z]{3,9}\.? \d{1,2},? \d{4})([ t,].*\d:\d.*)?"
)


@dataclass(frozen=True)
class Column:
    """A parsed column, in which each cell is a number, a word (any other text) or missing."""

    numbers: np.ndarray  # (n,) float64; NaN where the cell is not a number. Dates are seconds since 1970.
    word_ids: np.ndarray  # (n,) indices into `words`; -1 where the cell is not a word
    words: list[str]
    is_date: bool = False


def read_columns(table: Table) -> dict[str, Column]:
    columns, text_columns = {}, {}
    for name, cells in table.frame.items():
        if (numbers := _convert_numeric_cells(cells)) is not None:
            columns[name] = Column(numbers, np.full(len(numbers), -1), [], pd.api.types.is_datetime64_any_dtype(cells))
        else:
            text_columns[name] = _factorize_texts(cells)
    parses = {name: _parse_numbers(distinct_texts) for name, (_, distinct_texts) in text_columns.items()}
    marks_in_use = {next(iter(by_mark)) for by_mark in parses.values() if len(by_mark) == 1}
    for name, (text_indices, distinct_texts) in text_columns.items():
        location = f"{table.source}: column {name!r}"
        numbers = _resolve_decimal_mark(parses[name], marks_in_use, table.delimiter, distinct_texts, location)
        is_date = False
        if np.isnan(numbers).all():
            numbers = _parse_dates(distinct_texts, location)
            is_date = not np.isnan(numbers).all()
        is_word = np.isnan(numbers) & np.array([text not in MISSING_VALUES for text in distinct_texts])
        word_ids = np.where(is_word, np.cumsum(is_word) - 1, -1)
        words = [distinct_texts[index] for index in np.flatnonzero(is_word)]
        columns[name] = Column(numbers[text_indices], word_ids[text_indices], words, is_date)
    return {name: columns[name] for name in table.frame.columns}


def _convert_numeric_cells(cells: pd.Series) -> np.ndarray | None:
    """Convert a column to float64, or return None if its text must be parsed cell by cell."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return convert_to_seconds(pd.to_datetime(cells, utc=True))
    if pd.api.types.is_numeric_dtype(cells) or pd.api.types.is_bool_dtype(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    try:  # Arrow parses unformatted numbers much faster than the regular expressions in this module
        numbers = cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)
    except (ValueError, TypeError, NotImplementedError):
        return None
    moderate_numbers = numbers[np.abs(numbers) < 1e15]
    thousandths = moderate_numbers * 1000
    may_have_group_marks = (np.abs(thousandths - thousandths.round()) < 1e-6).all() and (moderate_numbers % 1).any()
    return None if may_have_group_marks else numbers


def _factorize_texts(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each cell's index into the distinct cells, and the normalized text of those."""
    indices, distinct_cells = pd.factorize(cells.map(str, na_action="ignore") if cells.dtype == object else cells)
    texts = [" ".join(normalize_text(str(cell)).split()) for cell in distinct_cells.tolist()]
    return indices, [*(_BOOLEAN_VALUES.get(text, text) for text in texts), ""]  # a missing cell has index -1


def _parse_numbers(texts: list[str]) -> dict[str, np.ndarray]:
    """Parse `texts` with each decimal mark, and return the results of the marks that parse the most of them."""
    stripped = [_NUMBER_FORMATTING.sub("", text.replace("\N{MINUS SIGN}", "-")).replace(" %", "%") for text in texts]
    stripped = [f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text for text in stripped]
    parses = {}
    for decimal_mark, group_mark in (".,", ",."):
        canonical = (
            text.replace(group_mark, "").replace(decimal_mark, ".")
            if _NUMBER_PATTERNS[decimal_mark].fullmatch(text)
            else "nan"
            for text in stripped
        )
        parses[decimal_mark] = np.array(
            [float(text[:-1]) / 100 if text[-1] == "%" else float(text) for text in canonical]
        )
    min_failure_count = min(np.isnan(numbers).sum() for numbers in parses.values())
    return {
        decimal_mark: numbers
        for decimal_mark, numbers in parses.items()
        if np.isnan(numbers).sum() == min_failure_count
    }


def _resolve_decimal_mark(
    parses: dict[str, np.ndarray], marks_in_use: set[str], delimiter: str, texts: list[str], location: str
) -> np.ndarray:
    if len(parses) == 1 or np.array_equal(parses["."], parses[","], equal_nan=True):
        return next(iter(parses.values()))
    if len(marks_in_use) == 1 or delimiter != ";":
        return parses["," if marks_in_use == {","} else "."]
    example = texts[np.flatnonzero(~np.isclose(parses["."], parses[","], equal_nan=True))[0]]
    raise InputError(
        f"{location} contains {example!r}, whose separator may be a decimal or a thousands separator. "
        "Save the table with commas as the delimiter."
    )


def _parse_dates(texts: list[str], location: str) -> np.ndarray:
    """Parse `texts` to seconds since 1970. The result is all NaN unless every non-missing text is a date."""
    date_texts = pd.Series([None if text in MISSING_VALUES else text.upper() for text in texts], dtype=object)
    parses: list[np.ndarray] = []
    if date_texts.notna().any() and all(text in MISSING_VALUES or _DATE_PATTERN.fullmatch(text) for text in texts):
        first_text = date_texts.dropna().iloc[0]
        is_year_first, is_dotted = first_text[:4].isdigit(), first_text[:3].count(".") > 0
        for day_first in [False] if is_year_first else [True] if is_dotted else [False, True]:
            with warnings.catch_warnings(action="ignore"):  # pandas warns when it overrides `dayfirst`
                guessed_format = guess_datetime_format(first_text, dayfirst=day_first)
                for date_format in ("ISO8601", guessed_format) if guessed_format else ("mixed",):
                    dates = pd.to_datetime(
                        date_texts, format=date_format, dayfirst=day_first, utc=True, errors="coerce"
                    )
                    if dates.count() == date_texts.count():
                        parses.append(convert_to_seconds(dates))
                        break
    if len(parses) == 2 and not np.array_equal(parses[0], parses[1], equal_nan=True):
        raise InputError(
            f"{location} contains dates such as {first_text!r}, in which the order of day and month is ambiguous. "
            "Format them as 2024-01-31."
        )
    return parses[0] if parses else np.full(len(texts), np.nan)


def convert_to_seconds(dates: pd.Series) -> np.ndarray:
    return ((dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(seconds=1)).to_numpy(
        np.float64, na_value=np.nan
    )
