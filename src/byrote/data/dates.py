"""Alignment of a date column that another table stores as numbers: serial dates, Unix time or 20240131."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from byrote.data.cells import Column, convert_to_seconds
from byrote.errors import InputError

_SECONDS_PER_DAY = 86_400
_SERIAL_OF_1970 = 25_569  # in the 1900 date system, which spreadsheets use by default
_MARGIN_SECONDS = 366 * _SECONDS_PER_DAY


def align_dates(name: str, sources: Sequence[str], columns: list[Column]) -> list[Column]:
    """Convert each table's column to dates, if any of them has dates.

    Raises:
        InputError: If a column contains text, or numbers that no known encoding maps into the other tables' date range.
    """
    date_sources = [source for source, column in zip(sources, columns, strict=True) if column.is_date]
    dates = np.concatenate([[], *(column.numbers[np.isfinite(column.numbers)] for column in columns if column.is_date)])
    if not len(dates):
        return columns
    margin = max(np.ptp(dates), _MARGIN_SECONDS)

    def convert_column(source: str, column: Column) -> Column:
        is_present = np.isfinite(column.numbers)
        if column.is_date or not (is_present.any() or column.words):
            return column
        for seconds in _iterate_decodings(column.numbers) if is_present.any() else ():
            if dates.min() - margin <= np.median(seconds[is_present]) <= dates.max() + margin:
                return replace(column, numbers=seconds, is_date=True)
        example = column.words[0][:40] if column.words else f"{column.numbers[is_present][0]:.15g}"
        raise InputError(
            f"{source}: column {name!r} has values such as {example!r}, where {date_sources[0]} has dates. "
            "Format all of them as 2024-01-31 or 2024-01-31 08:30:00."
        )

    return list(map(convert_column, sources, columns))


def _iterate_decodings(numbers: np.ndarray) -> Iterator[np.ndarray]:
    """Yield seconds since 1970 under each encoding. Unix time is last, since it maps any small number to 1970."""
    # A serial date's fraction has at most 10 digits, which is accurate to a hundredth of a second.
    yield ((numbers - _SERIAL_OF_1970) * _SECONDS_PER_DAY).round(2)
    yield convert_to_seconds(
        pd.to_datetime(pd.Series(numbers).map("{:.0f}".format), format="%Y%m%d", utc=True, errors="coerce")
    )
    for units_per_second in (1e9, 1e6, 1e3, 1):
        if units_per_second == 1 or np.nanmedian(np.abs(numbers)) > 1e7 * units_per_second:
            yield numbers / units_per_second
