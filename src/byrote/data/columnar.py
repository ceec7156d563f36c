"""A common interface to Parquet files, Arrow files and Hugging Face `datasets`, which are read in batches."""

import os
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from byrote.data.files import check_decompressed_size, get_data_suffix
from byrote.errors import InputError
from byrote.runtime.spool import Spool

PARQUET_SUFFIXES = (".parquet", ".pq")
_BATCH_ROWS = 4096
_IMAGE_BATCH_ROWS = 16
_MAX_CACHE_BYTES = 2**27  # for a column's recent batches, which threads request slightly out of order


class ColumnarTable(ABC):
    schema: pa.Schema
    row_count: int

    @abstractmethod
    def iterate_batches(self, columns: list[str], batch_size: int = _BATCH_ROWS) -> Iterator[pa.Table]: ...

    @abstractmethod
    def read_cell(self, column: str, row: int) -> Any: ...

    def read_columns(self, columns: list[str]) -> pa.Table:
        return pa.concat_tables(self.iterate_batches(columns, 2**16), promote_options="permissive")

    def read_all(self) -> pa.Table:
        return self.read_columns(self.schema.names)


def is_columnar_file(path: Path) -> bool:
    return get_data_suffix(path.name) in (*PARQUET_SUFFIXES, ".arrow")


def find_shards(files: list[Path]) -> list[Path]:
    """Select the data shards. `datasets` stores derived data next to a saved dataset, as cache-*.arrow."""
    excluded_prefixes = ("cache-", "metadata.")
    return [file for file in files if is_columnar_file(file) and not file.name.startswith(excluded_prefixes)]


def is_dataset(value: Any) -> bool:
    """Check for a Hugging Face dataset without importing `datasets`, which is not a dependency."""
    return any(base.__module__.startswith("datasets.") for base in type(value).__mro__)


def list_metadata_columns(schema: pa.Schema) -> list[str]:
    """List the columns of non-binary scalars, or of lists of strings."""

    def is_metadata_type(data_type: pa.DataType) -> bool:
        if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
            return "string" in str(data_type.value_type) and is_metadata_type(data_type.value_type)
        return not (data_type.num_fields or isinstance(data_type, pa.BaseExtensionType) or "binary" in str(data_type))

    return [field.name for field in schema if is_metadata_type(field.type)]


def open_columnar_files(paths: Sequence[Path], source: str) -> ColumnarTable:
    if paths[0].suffix.lower() != ".arrow":
        return _ParquetTable(paths, source)
    return _MappedTable(pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in paths))


def open_dataset(dataset: Any, source: str) -> ColumnarTable:
    """Open the dataset's stored cells, ignoring any transform that was set for training."""
    if isinstance(dataset, dict):
        raise InputError(f"{source}: the dataset has the splits {', '.join(map(str, dataset))}. Pass one of them.")
    arrow_dataset = dataset.with_format("arrow")
    if hasattr(arrow_dataset, "__len__"):
        return _DatasetTable(arrow_dataset)
    # A stream can be read only once and sequentially, but the closest pairs need random access afterwards.
    batches = arrow_dataset.iter(_IMAGE_BATCH_ROWS)
    spool = Spool()
    if (first_batch := next(batches, None)) is None:
        raise InputError(f"{source}: the dataset is empty. Pass at least one item.")
    offsets = []
    for batch in chain([first_batch], batches):  # one schema per batch, since a column may start with nulls
        offsets.append(spool.tell())
        with pa.ipc.new_stream(spool, batch.schema) as writer:
            writer.write(batch)
    buffer = pa.py_buffer(spool.map_bytes())
    tables = (pa.ipc.open_stream(buffer.slice(offset)).read_all() for offset in offsets)
    return _MappedTable(pa.concat_tables(tables, promote_options="permissive"))


class _MappedTable(ColumnarTable):
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.schema = table.schema
        self.row_count = len(table)
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def iterate_batches(self, columns: list[str], batch_size: int = _BATCH_ROWS) -> Iterator[pa.Table]:
        selection = self._table.select(columns)
        return (selection.slice(start, batch_size) for start in range(0, self.row_count, batch_size))

    def read_cell(self, column: str, row: int) -> Any:
        return self._columns[column][row].as_py()


class _DatasetTable(ColumnarTable):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.schema = dataset.data.schema
        self.row_count = len(dataset)

    def iterate_batches(self, columns: list[str], batch_size: int = _BATCH_ROWS) -> Iterator[pa.Table]:
        return self._dataset.select_columns(columns).iter(batch_size)

    def read_cell(self, column: str, row: int) -> Any:
        return self._dataset[row][column][0].as_py()


class _ParquetTable(ColumnarTable):
    """Parquet shards as one table.

    A row group can only be read sequentially and may contain gigabytes, so `read_cell` keeps a cursor in one.
    """

    def __init__(self, paths: Sequence[Path], source: str) -> None:
        self._paths = paths
        self._row_groups = []
        row_counts = []
        self.schema = pq.read_schema(paths[0])
        for path in paths:
            metadata = pq.read_metadata(path)
            if set(metadata.schema.to_arrow_schema().names) != set(self.schema.names):
                raise InputError(
                    f"{source}: {path.name} has different columns from {paths[0].name}. Pass shards of one dataset."
                )
            row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            value_count = sum(
                group.column(index).num_values for group in row_groups for index in range(group.num_columns)
            )
            check_decompressed_size(
                max(value_count, sum(group.total_byte_size for group in row_groups)), path.stat().st_size, source
            )
            self._row_groups += [(path, index) for index in range(len(row_groups))]
            row_counts += [group.num_rows for group in row_groups]
        self._start_rows = [0, *accumulate(row_counts)]
        self.row_count = self._start_rows[-1]
        self._lock = threading.Lock()
        self._cache: dict[tuple[str, int, int], pa.Array] = {}
        self._cache_bytes = 0
        self._cursor: tuple[str, int, int] = "", -1, 0  # column, row group index, index of the next batch

    def _read_batches(
        self, path: Path, columns: list[str], batch_size: int, row_groups: list[int] | None = None
    ) -> Iterator[Any]:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(batch_size, row_groups, columns, use_threads=False)

    def iterate_batches(self, columns: list[str], batch_size: int = _BATCH_ROWS) -> Iterator[pa.Table]:
        return (pa.table(batch) for path in self._paths for batch in self._read_batches(path, columns, batch_size))

    def read_all(self) -> pa.Table:
        """Read all columns, including the Hive partition columns in directory names, such as year=2024."""
        from pyarrow import dataset

        files = [str(path.absolute()) for path in self._paths]
        base_directory = os.path.commonpath([path.absolute().parent for path in self._paths])
        return dataset.dataset(
            files, format="parquet", partitioning="hive", partition_base_dir=base_directory
        ).to_table()

    def read_cell(self, column: str, row: int) -> Any:
        group_index = bisect_right(self._start_rows, row) - 1
        batch_index, offset = divmod(row - self._start_rows[group_index], _IMAGE_BATCH_ROWS)
        with self._lock:
            if (key := (column, group_index, batch_index)) not in self._cache:
                if self._cursor[:2] != key[:2] or self._cursor > key:
                    path, index_in_file = self._row_groups[group_index]
                    self._remaining_batches = self._read_batches(path, [column], _IMAGE_BATCH_ROWS, [index_in_file])
                    self._cursor = column, group_index, 0
                while self._cursor <= key:
                    self._cache_next_batch()
            return self._cache[key][offset].as_py()

    def _cache_next_batch(self) -> None:
        while self._cache_bytes > _MAX_CACHE_BYTES:
            self._cache_bytes -= self._cache.pop(next(iter(self._cache))).nbytes
        key, self._cursor = self._cursor, ("", -1, 0)  # so that the row group is reopened after an error
        cells = next(self._remaining_batches).column(0)
        if key not in self._cache:
            self._cache[key] = cells
            self._cache_bytes += cells.nbytes
        self._cursor = *key[:2], key[2] + 1
