"""Readers for arrays in .npy, .npz and idx files."""

import math
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from byrote.data.files import check_decompressed_size, read_blocks
from byrote.data.images import convert_image_array
from byrote.data.samples import Matrix, Note, Samples, normalize_column_name
from byrote.data.volumes import convert_volume_array, find_volume_shape
from byrote.errors import InputError
from byrote.runtime.spool import Spool, convert_dtype

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_ABSOLUTE_VALUE = 1e30


def convert_array(values: np.ndarray, source: str, space: str) -> Samples:
    """Convert an array with one item per row to `Images`, `Volumes` or a `Matrix`, by its shape and `space`."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{source}: the array's dtype is {values.dtype}, which is not numeric. Pass a table instead.")
    if values.size == 0:
        raise InputError(f"{source}: the array is empty. Pass at least one item.")
    if values.ndim < 2:
        raise InputError(
            f"{source}: the array has shape {values.shape}, but needs at least 2 dimensions, with one row per item. "
            "Check that it is not the label array."
        )
    values = values if values.dtype.isnative else convert_dtype(values, values.dtype.newbyteorder("="))
    image_size = int(np.sqrt(values.shape[1]))
    if values.ndim == 2 and space in ("pixels", "dinov2") and image_size**2 == values.shape[1]:
        values = values.reshape(-1, image_size, image_size)
    if space == "auto" and (volume_shape := find_volume_shape(values.shape[1:])):
        return convert_volume_array(values, volume_shape, source)
    if values.ndim > 2 and space not in ("symbols", "vectors"):
        return convert_image_array(values, source)
    values = values.reshape(len(values), -1)
    if values.dtype.kind == "f" and not max(float(values.max()), -float(values.min())) < MAX_ABSOLUTE_VALUE:
        invalid_row = next(row for row, item in enumerate(values) if not float(np.abs(item).max()) < MAX_ABSOLUTE_VALUE)
        raise InputError(
            f"{source}: row {invalid_row} contains NaN, infinity or a magnitude of {MAX_ABSOLUTE_VALUE:g} or more. "
            "Remove or regenerate it."
        )
    return Matrix(source=source, ids=range(len(values)), values=values)


def read_npy(path: Path, source: str, space: str) -> Samples:
    return convert_array(np.lib.format.open_memmap(path, mode="r").view(np.ndarray), source, space)


def read_npz(path: Path, source: str, space: str) -> Samples:
    """Read the array of samples, which is the one with the most dimensions among those with several values per item.

    Arrays with one value per item, such as labels, become fields.
    """
    with zipfile.ZipFile(path) as archive:
        check_decompressed_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size, source)
        arrays = {name.removesuffix(".npy"): read_npz_member(archive, name) for name in archive.namelist()}
    readable = {key: array for key, array in arrays.items() if array is not None}
    candidate_keys = [key for key, array in readable.items() if array.ndim > 1 and array.size > len(array)]
    sample_keys = [
        key for key in candidate_keys if readable[key].ndim == max(readable[other].ndim for other in candidate_keys)
    ]
    if len(sample_keys) != 1:
        listing = ", ".join(f"{key} {'(pickled)' if array is None else array.shape}" for key, array in arrays.items())
        raise InputError(
            f"{source}: no single array can be identified as the samples, among: {listing}. Save it in a separate file."
        )
    samples = convert_array(readable.pop(sample_keys[0]), source, space)
    fields: dict[str, Sequence[object]] = {
        normalize_column_name(key): array.ravel().tolist()
        for key, array in readable.items()
        if array.size == len(samples)
    }
    samples.fields.update(fields)
    if other_keys := tuple(key for key in arrays if key != sample_keys[0]):
        samples.notes.append(Note("Other arrays in the file were not compared", other_keys))
    return samples


def read_npz_member(archive: zipfile.ZipFile, name: str) -> np.ndarray | None:
    """Read one array through a spool, because NumPy's reader would load all of it into memory.

    Returns None for a member that is not a .npy file, and for pickled objects, which are never unpickled.
    """
    if not name.endswith(".npy"):
        return None
    with archive.open(name) as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            return None
        shutil.copyfileobj(stream, spool := Spool())
    return np.frombuffer(spool.map_bytes(), dtype, math.prod(shape)).reshape(
        shape, order="F" if is_fortran_order else "C"
    )


def read_idx(path: Path, source: str, space: str) -> Samples:
    """Read MNIST's format: two zero bytes, a type code, the axis count, big-endian axis sizes, then the values."""
    (spool := Spool()).writelines(read_blocks(path, source))
    content = spool.map_bytes().data
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in _IDX_DTYPES:
        raise InputError(f"{source}: the file has no valid idx header. Download it again.")
    shape = np.frombuffer(content, ">u4", content[3], 4)
    values = np.frombuffer(content, _IDX_DTYPES[content[2]], offset=4 + shape.nbytes)
    if values.size != shape.prod(dtype=np.int64):
        raise InputError(
            f"{source}: the file does not contain the {shape[0]} items that its header declares. Download it again."
        )
    return convert_array(values.reshape(shape), source, space)
