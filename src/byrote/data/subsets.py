"""Writers that save a subset of the items in the format of the input."""

import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from byrote.data import columnar
from byrote.data.arrays import read_npz_member
from byrote.data.containers import find_common_parent, open_container
from byrote.data.directories import is_hidden, walk_files
from byrote.data.file_subsets import FileSubsetWriter, encode_json_lines
from byrote.data.files import expand_path_pattern, get_data_suffix, read_text, translate_read_errors
from byrote.data.images import Images
from byrote.data.samples import Matrix, Samples
from byrote.data.tables import TABLE_SUFFIXES, Table
from byrote.data.tars import is_tar
from byrote.data.text_subsets import TextRecords, split_delimited, split_json_lines, split_lines
from byrote.errors import InputError
from byrote.runtime.output_lock import StrPath
from byrote.runtime.spool import concatenate_blocks, iterate_blocks

_ROW_GROUP_SIZE = 256
_IMAGE_CELL_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # the storage format of `datasets.Image`


@dataclass(frozen=True)
class SubsetWriter:
    suffix: str  # of the output; empty for a directory
    write: Callable[[np.ndarray, Path], object]  # takes ascending row indices and the output path
    names: Sequence[str] = ()  # for a directory, each row's relative path in it


def make_subset_writer(data: Any, samples: Samples, *, use_links: bool, tiles: Samples | None = None) -> SubsetWriter:
    """Choose the output format for `samples`, which `read_samples` read from `data`.

    Args:
        data: The user's input: a path, a pattern, a list, an array, a data frame or a dataset.
        samples: The items as they were read.
        use_links: Refer to the input's image and volume files instead of copying them. Archives are always extracted.
        tiles: The items after contact sheets were split. If given, row indices refer to these.
    """
    items = samples if tiles is None else tiles
    with translate_read_errors(samples.source):
        paths = list_input_paths(data, samples)
        if isinstance(samples.ids[0], str):
            is_listed = _is_list(data) and not is_tar(paths[0])
            container = open_container(paths, is_listed, not isinstance(samples, Images), use_links)
            files = FileSubsetWriter(items, container, is_listed)
        elif (originals := _find_pil_images(data, samples)) or items is not samples:
            files = FileSubsetWriter(items, None, False, originals)
        else:
            return _make_single_file_writer(data, paths, samples, use_links)
    return SubsetWriter("", files.write, files.names)


def list_input_paths(data: Any, samples: Samples) -> list[Path]:
    """List the files or the directory that `samples` was read from. The list is empty for data in memory."""
    if isinstance(data, str | os.PathLike):
        return expand_path_pattern(data, samples.source)
    if not _is_list(data) or not isinstance(first_item := next(iter(data)), str | os.PathLike):
        return []
    if is_tar(Path(first_item)) or columnar.is_columnar_file(Path(first_item)):
        return [path for pattern in data for path in expand_path_pattern(pattern, samples.source)]
    return list(map(Path, data)) if isinstance(samples.ids[0], str) else []


def check_output_directory(out: StrPath, input_paths: Iterable[Path], output_stems: Sequence[str]) -> None:
    """Raise InputError if `out` is inside an input, or if an input is one of the outputs `output_stems` in `out`.

    A stem with any suffix counts, because a run deletes the outputs of an earlier run in another format.
    """
    directory = Path(out).resolve()
    for path in input_paths:
        if directory.is_relative_to(resolved_path := path.resolve()):
            raise InputError(
                f"{os.fspath(out)} is inside the data directory {path}, so the output would be read as data. "
                "Choose another --out."
            )
        for location in (resolved_path, path.parent.resolve() / path.name):  # a link's target, and the link itself
            parts = location.relative_to(directory).parts if location.is_relative_to(directory) else ()
            if parts and parts[0].removesuffix(Path(parts[0]).suffix) in output_stems:
                raise InputError(f"{path} would be overwritten by the output. Choose another --out.")


def _is_list(data: Any) -> bool:
    return isinstance(data, list | tuple | pd.Series)


def _find_pil_images(data: Any, samples: Samples) -> list[Image.Image]:
    if not isinstance(samples, Images):
        return []
    columns = [cells for _, cells in data.items()] if isinstance(data, pd.DataFrame) else [data] * _is_list(data)
    return next((list(cells) for cells in columns if all(isinstance(cell, Image.Image) for cell in cells)), [])


def _make_single_file_writer(data: Any, paths: list[Path], samples: Samples, use_links: bool) -> SubsetWriter:
    suffix = get_data_suffix(paths[0].name) if len(paths) == 1 and paths[0].is_file() else ""
    if suffix in (*TABLE_SUFFIXES, ".txt"):
        return _make_text_writer(read_text(paths[0], samples.source), suffix, samples)
    if suffix == ".npz":
        return SubsetWriter(suffix, partial(_write_npz, paths[0], len(samples)))
    if isinstance(samples.records, columnar.ColumnarTable):
        directory = Path() if not paths else paths[0] if paths[0].is_dir() else find_common_parent(paths)
        resolve_cell = partial(_resolve_image_cell, directory, use_links) if isinstance(samples, Images) else None
        return SubsetWriter(".parquet", partial(_write_parquet, samples.records, resolve_cell))
    original = samples.records or samples
    if isinstance(original, Table):
        table = _convert_to_arrow(data, paths, original)
        return SubsetWriter(".parquet", lambda rows, output_path: pq.write_table(table.take(rows), output_path))
    if _is_list(data) and isinstance(next(iter(data)), str):
        strings = list(data)
        return _make_string_writer([strings[int(index)] for index in samples.ids])
    assert isinstance(original, Matrix | Images) and original.values is not None
    if suffix == ".npy":
        data = np.lib.format.open_memmap(paths[0], mode="r")
    elif paths:  # an idx file
        data = original.values
    return SubsetWriter(".npy", partial(_write_npy, original.values, *_get_array_layout(data, original.values)))


def _make_text_writer(text: str, suffix: str, samples: Samples) -> SubsetWriter:
    if suffix == ".txt":
        lines = split_lines(text)
        return SubsetWriter(suffix, TextRecords([lines[int(index)] for index in samples.ids]).write)
    if suffix == ".jsonl":
        return SubsetWriter(suffix, split_json_lines(text).write)
    assert isinstance(samples, Table)
    if records := split_delimited(text, samples):
        return SubsetWriter(suffix, records.write)
    frame, delimiter = samples.frame, samples.delimiter
    return SubsetWriter(suffix, lambda rows, path: frame.iloc[rows].to_csv(path, sep=delimiter, index=False))


def _make_string_writer(strings: list[str]) -> SubsetWriter:
    lines = [string.rstrip("\r\n") for string in strings]
    if any("\n" in line or "\r" in line for line in lines):
        return SubsetWriter(
            ".jsonl", lambda rows, path: path.write_bytes(encode_json_lines([{"text": strings[row]} for row in rows]))
        )
    return SubsetWriter(".txt", TextRecords([f"{line}\n" for line in lines]).write)


def _convert_to_arrow(data: Any, paths: list[Path], table: Table) -> pa.Table:
    """Get the rows of `table` with their stored types. pandas turns integers into floats if any is missing."""
    if paths:
        if (directory := paths[0]).is_dir():
            names = sorted(walk_files(directory))
            paths = columnar.find_shards([directory / name for name in names if not is_hidden(name)])
        return columnar.open_columnar_files(paths, table.source).read_all()
    if columnar.is_dataset(data) and hasattr(data, "__len__"):  # a stream may have another order when it is read again
        return columnar.open_dataset(data, table.source).read_all()

    def convert_column(cells: pd.Series) -> pa.Array:
        try:
            return pa.array(cells)
        except (pa.ArrowException, OverflowError):  # cells are arrays with several axes, or have mixed types
            values = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
            are_lists = all(isinstance(value, list) for value in values)
            return pa.array(values if are_lists else cells.map(str, na_action="ignore"))

    return pa.table({name: convert_column(cells) for name, cells in table.frame.items()})


def _resolve_image_cell(directory: Path, use_links: bool, cell: dict[str, Any] | None) -> dict[str, Any] | None:
    """Make an image that is stored as a path independent of `directory`: by its absolute path, or by its bytes."""
    if not cell or cell["bytes"] or not cell["path"]:
        return cell
    path = (directory / cell["path"]).absolute()
    return {"bytes": None, "path": str(path)} if use_links else {"bytes": path.read_bytes(), "path": path.name}


def _write_parquet(
    records: columnar.ColumnarTable, resolve_cell: Callable[[Any], Any] | None, rows: np.ndarray, output_path: Path
) -> None:
    row_mask = np.bincount(rows, minlength=records.row_count) > 0
    schema, image_columns, offset = records.schema, [], 0
    for index, field in enumerate(records.schema):
        if (
            resolve_cell
            and pa.types.is_struct(field.type)
            and {child.name for child in field.type} == {"bytes", "path"}
        ):
            schema = schema.set(index, field.with_type(_IMAGE_CELL_TYPE))
            image_columns.append((index, field.name, resolve_cell))
    with pq.ParquetWriter(output_path, schema) as writer:
        for batch in records.iterate_batches(schema.names, _ROW_GROUP_SIZE):
            subset = batch.filter(row_mask[offset : offset + len(batch)]).select(schema.names)
            for index, name, resolve in image_columns:
                cells = pa.array(map(resolve, subset[name].to_pylist()), _IMAGE_CELL_TYPE)
                subset = subset.set_column(index, name, cells)
            writer.write(subset.cast(schema))
            offset += len(batch)


def _get_array_layout(data: Any, values: np.ndarray) -> tuple[tuple[int, ...], np.dtype]:
    """Get the item shape and the dtype of `data`, which the reader may have changed in `values`."""
    items = list(data) if _is_list(data) else data
    item_shape = tuple(np.shape(items[0]) if _is_list(data) else np.shape(data)[1:])
    if isinstance(data, np.ndarray):
        return item_shape, data.dtype
    is_half = all(str(getattr(item, "dtype", "")) == "torch.float16" for item in (items if _is_list(data) else [data]))
    return item_shape, np.dtype(np.float16) if is_half else values.dtype


def _select_rows(values: np.ndarray, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return concatenate_blocks(block.astype(dtype, copy=False) for block in iterate_blocks(values, rows))


def _write_npy(
    values: np.ndarray, item_shape: tuple[int, ...], dtype: np.dtype, rows: np.ndarray, output_path: Path
) -> None:
    with output_path.open("wb") as file:
        np.save(file, _select_rows(values, rows, dtype).reshape(len(rows), *item_shape))


def _write_npz(input_path: Path, row_count: int, rows: np.ndarray, output_path: Path) -> None:
    """Write the arrays that have one entry for each item. Any other array could contain the omitted items."""
    with zipfile.ZipFile(input_path) as archive, zipfile.ZipFile(output_path, "w") as output_archive:
        for name in archive.namelist():
            if (array := read_npz_member(archive, name)) is None:
                continue
            array = array.ravel() if array.size == row_count and array.shape[:1] != (row_count,) else array
            if array.shape[:1] == (row_count,):
                with output_archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, _select_rows(array, rows, array.dtype), allow_pickle=False)
