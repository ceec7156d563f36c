"""Matching of tables by column name, and a shared symbol encoding of their cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import xxhash

from byrote.data.cells import Column, read_columns
from byrote.data.dates import align_dates
from byrote.data.samples import Note, normalize_column_name
from byrote.data.tables import Table
from byrote.data.text import is_free_text
from byrote.errors import InputError
from byrote.features.parts import CellColumn

BIN_COUNT = 100
_INDEX_NAME = re.compile(
    r"unnamed:_\d+(\.\d+)?|index|idx|level_0|index_level_0|row(_?(id|no|num|number|names?))?|id|uuid|guid|#"
)
_ID_NAME = re.compile(r".*(?i:[ _.-](id|uuid|key))|.*[a-z](Id|ID)|(?i:id[ _.-]).*")
_MIN_ROW_COUNT = 20  # with fewer rows, the values of any column may all be distinct


@dataclass(frozen=True)
class MatchedTables:
    """The encoded tables, in input order with the generated one last. All arrays have shape (rows, columns)."""

    names: list[list[str]]  # the compared columns, as each table names them
    numbers: list[np.ndarray]  # NaN where a cell is not a number
    values: list[np.ndarray]  # one code for each distinct value
    symbols: list[np.ndarray]  # the same, with numbers in quantile bins of the real sets
    hashes: list[str]  # of each table's compared cells
    notes: list[Note]
    # The primary comparison cannot detect an edited copy in these columns, so they are compared separately.
    text_columns: "list[TextColumn]" = field(default_factory=list)
    with_unique_numbers: "MatchedTables | None" = None  # also has the columns that were excluded as possible ids
    cell_columns: list[CellColumn] = field(default_factory=list)  # every column that all tables have, ids too


class TextColumn(NamedTuple):
    names: list[str]  # the column, as each table names it
    columns: list[Column]


def match_tables(tables: Sequence[Table], group_column: str | None) -> MatchedTables:
    name_maps = [{normalize_column_name(name): name for name in table.frame.columns} for table in tables]
    parsed_tables = [
        {normalize_column_name(name): column for name, column in read_columns(table).items()} for table in tables
    ]
    end_rows = np.cumsum([len(table) for table in tables])
    encoded_columns, unique_numbers, text_columns = {}, {}, {}
    cell_columns = {}
    id_names, disjoint_names, unmatched_names = [], [], []
    for key, name in {key: name for name_map in name_maps for key, name in name_map.items()}.items():
        matched_columns = [columns[key] for columns in parsed_tables if key in columns]
        if key == normalize_column_name(group_column or ""):
            continue
        if len(matched_columns) < len(tables):
            has_column = [key in columns for columns in parsed_tables]
            if _INDEX_NAME.fullmatch(key) or _ID_NAME.fullmatch(name) or _is_row_counter(matched_columns[0].numbers):
                id_names.append(name)
            elif has_column.count(False) == 2 or has_column == [False, True]:
                unmatched_names.append(name)
            else:
                raise InputError(
                    f"{tables[has_column.index(False)].source}: there is no column {name!r}, which "
                    f"{tables[has_column.index(True)].source} has. "
                    "Use the same header in every table, or drop that column."
                )
            continue
        matched_columns = align_dates(name, [table.source for table in tables], matched_columns)
        for columns, column in zip(parsed_tables, matched_columns, strict=True):
            columns[key] = column
        words = sorted({word for column in matched_columns for word in column.words})
        numbers, values, symbols = _encode_columns(matched_columns, words, int(end_rows[-2]))
        cell_columns[key] = CellColumn(name_maps[0][key], values, numbers, words)
        real_values, generated_values = np.split(values, [end_rows[-2]])
        is_disjoint = not np.isin(generated_values[generated_values > 0], real_values).any()
        has_numbers = [not np.isnan(part).all() for part in np.split(numbers, [end_rows[-2]])]
        if _INDEX_NAME.fullmatch(key) or _is_identifier(name, matched_columns, real_values):
            id_names.append(name)
            cell_columns[key] = cell_columns[key]._replace(is_id=True)
            continue
        if is_free_text(sorted({word for column in matched_columns[:-1] for word in column.words}), len(real_values)):
            text_columns[key] = TextColumn([name_map[key] for name_map in name_maps], matched_columns)
        if is_disjoint and _has_unique_integers(matched_columns[0]):
            # These are either newly generated ids, or measurements and timestamps that the generator perturbed.
            if has_numbers[1]:
                unique_numbers[key] = numbers, values, symbols
            else:
                id_names.append(name)
        elif is_disjoint and not all(has_numbers):
            _check_numbers_parsed(name, tables, matched_columns)
            disjoint_names += [name] * (key not in text_columns)
        else:
            _check_units(name, tables, matched_columns)
            encoded_columns[key] = numbers, values, symbols
    compared_keys = sorted({*encoded_columns, *unique_numbers, *text_columns})
    if len(compared_keys) < max(len(disjoint_names) + len(unmatched_names), 1):
        raise InputError(
            f"{tables[-1].source}: too few columns can be compared; these are ids, or have no counterpart: "
            f"{', '.join([*disjoint_names, *unmatched_names, *id_names][:8])}. "
            "Use the same columns and formats in every table."
        )
    names_by_note = {
        "Columns that only identify the row would hide a copy, and were not compared": id_names,
        "Columns in which the samples share no value with the real data were not compared": disjoint_names,
        "Columns that only one table has were not compared": unmatched_names,
        "Rows were compared both with and without the columns of unique numbers, which may be ids": [
            name_maps[0][key] for key in unique_numbers
        ],
        "Each column of free text was also compared separately": [name_maps[0][key] for key in text_columns],
    }
    notes = [Note(text, tuple(names)) for text, names in names_by_note.items() if names]
    hashes = [_hash_columns([columns[key] for key in compared_keys]) for columns in parsed_tables]

    def assemble_tables(encoded: dict[str, tuple[np.ndarray, ...]]) -> MatchedTables:
        keys = sorted(encoded)
        numbers, values, symbols = (
            np.split(np.column_stack([encoded[key][array_index] for key in keys]), end_rows[:-1]) if keys else []
            for array_index in range(3)
        )
        names = [[name_map[key] for key in keys] for name_map in name_maps]
        return MatchedTables(names, numbers, values, symbols, hashes, notes)

    return replace(
        assemble_tables({**encoded_columns}),
        text_columns=[text_columns[key] for key in sorted(text_columns)],
        with_unique_numbers=assemble_tables({**encoded_columns, **unique_numbers}) if unique_numbers else None,
        cell_columns=[cell_columns[key] for key in sorted(cell_columns)],
    )


def _hash_columns(columns: list[Column]) -> str:
    digest = xxhash.xxh3_128()
    for column in columns:
        for part in (column.numbers.tobytes(), column.word_ids.tobytes(), repr(column.words).encode()):
            digest.update(part)
    return digest.hexdigest()


def _encode_columns(
    columns: list[Column], words: list[str], real_row_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Encode one column of all tables as (numbers, value codes, symbol codes).

    Code 0 is a missing cell. Words come next, then the distinct numbers (value codes) or their bins (symbol codes).
    """
    vocabulary = {word: code for code, word in enumerate(words, 1)}
    values = np.concatenate(
        [np.array([*map(vocabulary.get, column.words), 0], np.int32)[column.word_ids] for column in columns]
    )
    symbols = values.copy()
    numbers = np.concatenate([column.numbers for column in columns])
    is_number = ~np.isnan(numbers)
    valid_numbers = numbers[is_number]
    # Non-integers are compared at float32 precision, because generators often output float32.
    is_fractional = valid_numbers != np.floor(valid_numbers)
    valid_numbers[is_fractional] = valid_numbers[is_fractional].astype(np.float32)
    values[is_number] = len(vocabulary) + 1 + np.unique(valid_numbers, return_inverse=True)[1]
    edges = _compute_bin_edges(valid_numbers[: np.count_nonzero(is_number[:real_row_count])])
    symbols[is_number] = len(vocabulary) + 1 + np.searchsorted(edges, valid_numbers)
    return numbers, values, symbols


def _compute_bin_edges(real_numbers: np.ndarray) -> np.ndarray:
    """Put each edge halfway between a quantile and the next real value, so that a jittered 23.01 shares 23's bin."""
    real_numbers = np.sort(real_numbers[np.isfinite(real_numbers)])
    if not len(real_numbers):
        return real_numbers
    quantiles = np.unique(real_numbers[(np.arange(1, BIN_COUNT) * len(real_numbers) - 1) // BIN_COUNT])
    quantiles = quantiles[quantiles < real_numbers[-1]]
    return quantiles / 2 + real_numbers[np.searchsorted(real_numbers, quantiles, side="right")] / 2


def _is_row_counter(numbers: np.ndarray) -> bool:
    return len(numbers) >= _MIN_ROW_COUNT and bool(np.isfinite(numbers).all() and (np.diff(numbers) == 1).all())


def _is_identifier(name: str, columns: list[Column], real_values: np.ndarray) -> bool:
    """Check for an id column. A generator assigns new ids, so even an exact copy differs from its source there."""
    if _ID_NAME.fullmatch(name) and len(np.unique(real_values)) > min(len(real_values) / 2, BIN_COUNT):
        return True
    if any(_is_row_counter(column.numbers) for column in columns):
        return True
    return _has_unique_integers(train_column := columns[0]) and bool(
        np.ptp(train_column.numbers) < 10 * len(train_column.numbers)
    )


def _has_unique_integers(column: Column) -> bool:
    numbers = column.numbers
    is_integer = len(numbers) >= _MIN_ROW_COUNT and np.isfinite(numbers).all() and not (numbers % 1).any()
    return bool(is_integer) and len(np.unique(numbers)) == len(numbers)


def _check_numbers_parsed(name: str, tables: Sequence[Table], columns: list[Column]) -> None:
    """Raise an error if the samples have text in a column of measurements.

    Measurements can identify a row, so such a column must not be excluded from the comparison.
    """
    numbers = columns[0].numbers
    if (
        columns[-1].words
        and len(np.unique(numbers[np.isfinite(numbers)])) > min(len(numbers) / 2, BIN_COUNT) >= _MIN_ROW_COUNT
    ):
        raise InputError(
            f"{tables[-1].source}: column {name!r} has text such as {columns[-1].words[0][:40]!r}, where "
            f"{tables[0].source} has numbers. Store both as plain numbers, or drop that column."
        )


def _check_units(name: str, tables: Sequence[Table], columns: list[Column]) -> None:
    magnitudes = [np.abs(column.numbers[np.isfinite(column.numbers)]) for column in columns]
    for table, magnitude in zip(tables[1:], magnitudes[1:], strict=True):
        if len(magnitude) and len(magnitudes[0]) >= _MIN_ROW_COUNT:
            smaller, larger = sorted((magnitudes[0], magnitude), key=np.median)
            if np.quantile(larger, 0.1) > np.quantile(smaller, 0.9) and np.median(larger) > 50 * np.median(smaller) > 0:
                raise InputError(
                    f"{table.source}: column {name!r} has a median magnitude of {np.median(magnitude):.3g}, but "
                    f"{np.median(magnitudes[0]):.3g} in {tables[0].source}. Use the same unit and format in both."
                )
