"""Readers for prompts and their labels, from text files, tables, JSON or Python objects."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from byrote.data import columnar
from byrote.data.files import expand_path_pattern, get_data_suffix, read_text, translate_read_errors
from byrote.data.samples import Note, escape_surrogates, normalize_column_name
from byrote.data.tables import MISSING_VALUES, TABLE_SUFFIXES, make_table, parse_json_lines, read_delimited
from byrote.errors import InputError

MAX_PROMPT_CHARACTERS = 100_000
_FILE_SUFFIXES = {".txt", ".json", ".ndjson", *TABLE_SUFFIXES, *columnar.PARQUET_SUFFIXES}
_PROMPT_COLUMNS = ("prompt", "prompts", "caption", "captions", "text")
_LABEL_VALUES = dict.fromkeys(("1", "1.0", "true", "yes", "y", "memorized", "memorised"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n", "benign", "unmemorized", "unmemorised"), False
)


@dataclass(frozen=True)
class Prompts:
    source: str
    texts: list[str]
    labels: list[bool | None] | None = None  # True for a prompt that is known to be memorized
    notes: list[Note] = field(default_factory=list)


def read_prompts(data: Any, role: str, column: str | None = None, labels: str | None = None) -> Prompts:
    """Read prompts and their optional labels from a path, a dataset, a data frame or an iterable.

    `column` names the prompt column (by default `prompt`, `caption` or `text`), and `labels` names the label column
    (by default `memorized`).
    """
    source = role
    notes: list[Note] = []
    if isinstance(data, str | os.PathLike):
        source = f"{role} ({escape_surrogates(os.fspath(data))})"
        with translate_read_errors(source):
            data = _read_files(
                expand_path_pattern(data, source),
                source,
                (normalize_column_name(column),) if column else _PROMPT_COLUMNS,
                notes,
            )
    elif columnar.is_dataset(data):
        with translate_read_errors(source):
            data = _read_metadata_columns(columnar.open_dataset(_drop_image_columns(data), source))
    if not isinstance(data, pd.DataFrame):
        data = pd.DataFrame({"prompt": pd.Series(list(data), dtype=object)})
        column = None
    frame = make_table(data, source).frame if len(data) else data
    if frame.empty:
        raise InputError(f"{source}: it contains no prompts. Pass at least one.")
    prompt_column = _find_column(frame, source, column, _PROMPT_COLUMNS)
    if prompt_column is None and frame.shape[1] > 1:
        raise _make_missing_column_error(
            frame, source, "prompt, caption or text", "Select the prompt column with --column."
        )
    prompt_column = prompt_column or frame.columns[0]
    # An image may have several captions.
    if any(isinstance(cell, list | np.ndarray) for cell in frame[prompt_column].tolist()):
        frame = frame.explode(prompt_column)
    texts = [_read_prompt_cell(cell, source) for cell in frame[prompt_column].tolist()]
    label_column = _find_column(frame, source, labels, ("memorized", "memorised"))
    label_values = label_column and [
        read_label(cell, source) for cell, text in zip(frame[label_column].tolist(), texts, strict=True) if text
    ]
    if not any(texts):
        raise InputError(f"{source}: it contains no prompts. Pass at least one.")
    if empty_count := texts.count(""):
        notes.append(Note(f"Rows without a prompt were ignored ({empty_count:,})"))
    return Prompts(source, list(filter(None, texts)), label_values or None, notes)


def read_prompt_arguments(prompts: Any, column: str | None = None) -> list[str]:
    """Collect prompts from strings, from files passed as path objects, or from a data frame or a dataset.

    A string is never opened as a file, since it may come from a request to a service. A single string that looks like
    a file name is an error.
    """
    if isinstance(prompts, str) and is_prompt_file_name(prompts):
        raise InputError(
            f"The prompt {prompts[:80]!r} looks like a file name. Pass a pathlib.Path to read the file, or a list to "
            "use the text."
        )
    if isinstance(prompts, os.PathLike | pd.DataFrame) or columnar.is_dataset(prompts):
        return read_prompts(prompts, "prompts", column).texts
    entries = [prompts] if isinstance(prompts, str) else list(prompts)
    parts = (
        read_prompts(entry, "prompts", column).texts if isinstance(entry, os.PathLike) else [entry] for entry in entries
    )
    return validate_prompts([text for part in parts for text in part])


def is_prompt_file_name(text: str) -> bool:
    """Check whether `text` is an existing path, or one word with a prompt file's suffix, like a mistyped file name."""
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    # Path's own methods raise an error for a long prompt.
    exists = os.path.isfile(path) or ("/" in text and os.path.isdir(path))  # noqa: PTH112, PTH113
    return exists or (len(text.split()) == 1 and get_data_suffix(text) in _FILE_SUFFIXES)


def validate_prompts(prompts: str | Sequence[str]) -> list[str]:
    """Validate one or several prompts, and return them as a list without stripping or dropping any."""
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts or not all(isinstance(text, str) and len(text) <= MAX_PROMPT_CHARACTERS for text in texts):
        raise InputError(
            f"Prompts must be a string or a non-empty list of strings, "
            f"each of up to {MAX_PROMPT_CHARACTERS:,} characters."
        )
    return list(map(escape_surrogates, texts))


def _read_files(
    paths: list[Path], source: str, column_names: tuple[str, ...], notes: list[Note]
) -> pd.DataFrame | list[str]:
    files = sorted(paths[0].rglob("*")) if paths[0].is_dir() else paths
    if shards := columnar.find_shards(files) if paths[0].is_dir() else list(filter(columnar.is_columnar_file, files)):
        return _read_metadata_columns(columnar.open_columnar_files(shards, source))
    if paths[1:]:
        raise InputError(f"{source}: the pattern matches several files, which must then be Parquet. Concatenate them.")
    suffix = get_data_suffix(paths[0].name)
    if "\0" in (text := read_text(paths[0], source, is_json=suffix == ".json")):
        raise InputError(f"{source}: the file is not text. Pass a .txt, .csv, .json, .jsonl or .parquet file.")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _convert_json(json.loads(text) if suffix == ".json" else parse_json_lines(text, source))
    lines = [line for line in map(str.strip, io.StringIO(text, newline=None)) if line.strip("\x1a")]
    if suffix not in TABLE_SUFFIXES or not lines:
        return lines
    # With a single-column header, commas are part of the prompts, whether or not those are quoted.
    if normalize_column_name(lines[0].strip('"')) in column_names:
        rows = csv.reader(io.StringIO("\n".join(lines[1:])), delimiter="\0", strict=True)
        return [row[0] for row in rows if row]
    table = read_delimited(text, source, may_have_units=False)
    if not any(normalize_column_name(name) in column_names for name in table.frame):
        fix = "Select the prompt column with --column, or save a file without a header as .txt."
        raise _make_missing_column_error(table.frame, source, " or ".join(column_names[::2]), fix)
    notes += table.notes
    return table.frame


def _drop_image_columns(dataset: Any) -> Any:
    """Keep only the metadata columns, because a streaming dataset would otherwise be spooled with its images."""
    features = None if isinstance(dataset, dict) else dataset.features
    return dataset.select_columns(columnar.list_metadata_columns(features.arrow_schema)) if features else dataset


def _read_metadata_columns(table: columnar.ColumnarTable) -> pd.DataFrame:
    columns = columnar.list_metadata_columns(table.schema)
    return table.read_columns(columns).to_pandas() if table.row_count and columns else pd.DataFrame()


def _convert_json(content: Any) -> pd.DataFrame:
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        if len(lists) != 1 or not all(isinstance(item, dict) for item in lists[0]):
            return pd.DataFrame(content)
        content = lists[0]
    items = content if isinstance(content, list) else [content]
    return pd.DataFrame([item if isinstance(item, dict) else {"prompt": item} for item in items], dtype=object)


def _find_column(frame: pd.DataFrame, source: str, requested: str | None, defaults: tuple[str, ...]) -> str | None:
    names = {normalize_column_name(name): name for name in frame}
    if requested and normalize_column_name(requested) not in names:
        raise _make_missing_column_error(frame, source, repr(requested), "Check the name.")
    return next(
        (names[name] for name in ([normalize_column_name(requested)] if requested else defaults) if name in names), None
    )


def _make_missing_column_error(frame: pd.DataFrame, source: str, expected: str, fix: str) -> InputError:
    available = ", ".join(repr(str(name)[:40]) for name in frame.columns[:8])
    return InputError(f"{source}: there is no column named {expected}, only {available}. {fix}")


def _read_prompt_cell(cell: Any, source: str) -> str:
    if isinstance(cell, dict | list | bytes | np.ndarray):
        raise InputError(f"{source}: a prompt is a {type(cell).__name__}, not text. Pass strings.")
    text = "" if pd.isna(cell) else escape_surrogates(str(cell).strip())
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"{source}: a prompt has over {MAX_PROMPT_CHARACTERS:,} characters. Put one prompt on each line."
        )
    return text


def read_label(cell: Any, source: str) -> bool | None:
    label = str(cell).strip().casefold()
    if label not in _LABEL_VALUES and label not in MISSING_VALUES and label != "unclear":
        raise InputError(f"{source}: the label {label[:40]!r} is not recognized. Use 1 for memorized, 0 for benign.")
    return _LABEL_VALUES.get(label)
