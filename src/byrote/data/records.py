"""Conversion of table rows to samples: the images of one column, the arrays of one column, or all cells."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from byrote.data.arrays import convert_array
from byrote.data.columnar import ColumnarTable, list_metadata_columns
from byrote.data.image_files import ImageFile, has_image_suffix, is_image_file, open_image_files
from byrote.data.images import wrap_pil_images
from byrote.data.samples import Note, Samples, normalize_column_name
from byrote.data.tables import make_table
from byrote.errors import InputError
from byrote.runtime.spool import concatenate_blocks

_ITEM_COLUMN_NAMES = ("image", "img", "jpg", "png", "embedding", "embeddings", "input_ids")
_MIN_ARRAY_SIZE = 16  # a shorter list, such as a bounding box or a few tags, is an ordinary cell
_INSPECTED_ROWS = 16


def convert_columnar_table(table: ColumnarTable, source: str, space: str, directory: Path) -> Samples:
    """Convert a columnar table to samples. Images stored as paths are resolved relative to `directory`."""
    if not table.row_count:
        raise InputError(f"{source}: the table has no rows. Pass at least one.")
    names = table.schema.names
    column, has_images = _find_item_column(next(table.iterate_batches(names, _INSPECTED_ROWS)).to_pydict(), source)
    if column is None:
        return make_table(table.read_all().to_pandas(), source)
    if has_images:
        samples: Samples = _open_image_cells(partial(table.read_cell, column), table.row_count, source, directory)
    else:
        arrays = (_convert_array_cells(batch[column], column, source) for batch in table.iterate_batches([column]))
        samples = _convert_array_blocks(arrays, column, source, space)
    samples.records = table
    metadata_columns = [name for name in list_metadata_columns(table.schema) if name != column]
    return _attach_fields(
        samples,
        table.read_columns(metadata_columns).to_pandas(ignore_metadata=True) if metadata_columns else pd.DataFrame(),
        column,
        names,
    )


def convert_data_frame(frame: pd.DataFrame, source: str, space: str) -> Samples:
    table = make_table(frame, source)
    frame = table.frame
    column, has_images = _find_item_column(
        {name: cells[:_INSPECTED_ROWS].tolist() for name, cells in frame.items()}, source
    )
    if column is None:
        return table
    cells = frame[column].tolist()
    if not has_images:
        samples = _convert_array_blocks((np.asarray(cell)[None] for cell in cells), column, source, space)
    elif all(isinstance(cell, Image.Image) for cell in cells):
        samples = wrap_pil_images(cells, source)
    else:
        samples = _open_image_cells(cells.__getitem__, len(cells), source, Path())
    samples.records = table
    return _attach_fields(samples, frame.drop(columns=column), column, list(frame.columns))


def _find_item_column(first_cells: dict[str, list[Any]], source: str) -> tuple[str | None, bool]:
    """Find the column that contains the items, from the first cells of each column.

    Returns:
        The column's name, or None if the rows themselves are the items, and whether it contains images.
    """
    image_columns = [name for name, cells in first_cells.items() if any(map(_is_image_cell, cells))]
    for candidates in (
        image_columns,
        [name for name, cells in first_cells.items() if _is_array_column(name, cells, len(first_cells))],
    ):
        preferred = [name for name in candidates if normalize_column_name(name) in _ITEM_COLUMN_NAMES]
        if len(candidates) > 1 and len(preferred) != 1:
            raise InputError(
                f"{source}: the items could be in {candidates[0]!r} or in {candidates[1]!r}. "
                "Keep only one of these columns."
            )
        if candidates:
            return (preferred or candidates)[0], candidates is image_columns
    return None, False


def _is_image_cell(cell: Any) -> bool:
    if isinstance(cell, dict):  # the storage format of `datasets.Image`
        return cell.keys() == {"bytes", "path"} or has_image_suffix(Path(str(cell.get("path"))))
    return isinstance(cell, Image.Image) or (isinstance(cell, bytes) and is_image_file(partial(io.BytesIO, cell)))


def _is_array_column(name: str, cells: list[Any], column_count: int) -> bool:
    """Check whether a column's cells are the items, as numeric arrays.

    Variable-length lists, such as a customer's orders, are ordinary cells, unless the column is the only one or has
    one of `_ITEM_COLUMN_NAMES`.
    """
    shapes = {_get_numeric_shape(cell) for cell in cells if isinstance(cell, list | np.ndarray)}
    could_be_items = len(shapes) == 1 or column_count == 1 or normalize_column_name(name) in _ITEM_COLUMN_NAMES
    return could_be_items and any(math.prod(shape) >= _MIN_ARRAY_SIZE for shape in shapes)


def _get_numeric_shape(cell: list[Any] | np.ndarray) -> tuple[int, ...]:
    try:
        values = np.asarray(cell)
    except ValueError:  # ragged
        return ()
    return values.shape if values.dtype.kind in "biuf" else ()


def _open_image_cells(read_cell: Callable[[int], Any], row_count: int, source: str, directory: Path) -> Samples:
    def get_file(row: int) -> ImageFile:
        cell = read_cell(row)
        record = cell if isinstance(cell, dict) else {"bytes": cell}
        if isinstance(record.get("bytes"), bytes):
            return io.BytesIO(record["bytes"])
        if record.get("path"):
            return directory / record["path"]
        raise InputError(f"{source}: row {row} has no image. Remove the rows without one.")

    return open_image_files(get_file, range(row_count), source)


def _convert_array_cells(cells: pa.ChunkedArray, column: str, source: str) -> np.ndarray:
    values = cells.combine_chunks()
    shape = [len(cells)]
    values = getattr(values, "storage", values)
    while values.type.num_fields and not values.null_count:
        if len(lengths := pc.unique(pc.list_value_length(values))) > 1:
            break
        values = values.flatten()
        shape = [*shape, lengths[0].as_py()]
    if values.type.num_fields or values.null_count:
        raise _make_ragged_error(column, source)
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _convert_array_blocks(blocks: Iterable[np.ndarray], column: str, source: str, space: str) -> Samples:
    layouts = set()

    def check_layout(block: np.ndarray) -> np.ndarray:
        layouts.add((block.shape[1:], block.dtype))
        if len(layouts) > 1:
            raise _make_ragged_error(column, source)
        return block

    return convert_array(concatenate_blocks(map(check_layout, blocks)), source, space)


def _make_ragged_error(column: str, source: str) -> InputError:
    return InputError(
        f"{source}: the arrays in column {column!r} differ in size or dtype, or are missing. "
        "Store an array of the same shape and dtype in every row."
    )


def _attach_fields(samples: Samples, frame: pd.DataFrame, column: str, names: Sequence[str]) -> Samples:
    samples.fields.update({normalize_column_name(name): cells.array for name, cells in frame.items()})
    if other_columns := tuple(name for name in names if name != column):
        samples.notes.append(Note("The items are in one column, and the others were not compared", other_columns))
    return samples
