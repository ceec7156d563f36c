"""Dispatch from any supported input to the reader that converts it to samples."""

import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from byrote.data import columnar
from byrote.data.arrays import convert_array, read_idx, read_npy, read_npz
from byrote.data.dicom import is_dicom_file
from byrote.data.directories import is_hidden, read_image_files, read_zip, walk_files
from byrote.data.files import expand_path_pattern, get_data_suffix, read_text, translate_read_errors
from byrote.data.image_files import has_image_suffix
from byrote.data.images import wrap_pil_images
from byrote.data.records import convert_columnar_table, convert_data_frame
from byrote.data.samples import Samples
from byrote.data.sequences import parse_lines
from byrote.data.summary_rows import drop_summary_rows
from byrote.data.tables import TABLE_SUFFIXES, Table, read_table
from byrote.data.tars import is_tar, read_tars
from byrote.data.volume_files import has_volume_suffix, is_nifti, read_volume_files
from byrote.errors import InputError

_IDX_NAME = re.compile(r".*(ubyte|\.idx\d?)(\.gz)?", re.IGNORECASE)


def read_samples(data: Any, role: str, space: str = "auto") -> Samples:
    """Read a set of samples from a path, an array, a list, a data frame or a Hugging Face dataset.

    `role` names the set in messages. `space` determines whether an array is read as images or as rows of numbers.
    """
    samples = _read_input(data, role, space)
    return drop_summary_rows(samples) if isinstance(samples, Table) else samples


def _read_input(data: Any, role: str, space: str) -> Samples:
    if isinstance(data, str | os.PathLike):
        with translate_read_errors(source := f"{role} ({data})"):
            paths = expand_path_pattern(data, source)
            return _read_paths(paths, source, space) if paths[1:] else _read_path(paths[0], source, space)
    if columnar.is_dataset(data):
        with translate_read_errors(role):
            return convert_columnar_table(columnar.open_dataset(data, role), role, space, Path())
    if isinstance(data, pd.DataFrame):
        return convert_data_frame(data, role, space)
    if isinstance(data, list | tuple | pd.Series) and len(items := list(data)):
        return _read_items(items, role, space)
    if (values := _convert_to_numpy(data)).ndim == 0:
        raise InputError(
            f"{role}: the type {type(data).__name__} is not supported. "
            "Pass a path, an array, a list, a data frame or a Hugging Face dataset."
        )
    return convert_array(values, role, space)


def _read_path(path: Path, source: str, space: str) -> Samples:
    suffix = get_data_suffix(path.name)
    if path.is_dir():
        return _read_directory(path, source, space)
    if is_tar(path) or columnar.is_columnar_file(path) or _is_image_path(path) or is_nifti(path.name):
        return _read_paths([path], source, space)
    if suffix == ".jsonl":
        return convert_data_frame(read_table(path, path.name, source).frame, source, space)
    if suffix in TABLE_SUFFIXES:
        return read_table(path, path.name, source)
    if suffix == ".zip":
        return read_zip(path, source)
    if suffix in (".npy", ".npz"):
        return (read_npy if suffix == ".npy" else read_npz)(path, source, space)
    if _IDX_NAME.fullmatch(path.name):
        return read_idx(path, source, space)
    if suffix == ".txt":
        return parse_lines(io.StringIO(read_text(path, source), newline=None).readlines(), source, space)
    raise InputError(
        f"{source}: this file type is not supported. Pass a directory, zip or tar of images, "
        "or a .npy, .npz, idx, .nii, .csv, .tsv, .jsonl, .parquet or .txt file."
    )


def _is_image_path(path: Path) -> bool:
    return has_image_suffix(path) or (path.is_file() and is_dicom_file(path, lambda: path))


def _read_directory(directory: Path, source: str, space: str) -> Samples:
    """Read the directory's volumes or images, or else its shards. Parquet files next to tars are only metadata."""
    names = sorted(walk_files(directory))
    if volumes := read_volume_files(names, directory.joinpath, source):
        return volumes
    if not any(has_image_suffix(Path(name)) and not is_hidden(name) for name in names):
        visible_paths = {name: directory / name for name in names if not is_hidden(name)}
        if tars := {name: path for name, path in visible_paths.items() if is_tar(path)}:
            return read_tars(tars, source)
        if shards := columnar.find_shards(list(visible_paths.values())):
            return _read_columnar(shards, source, space, directory)
    return read_image_files(names, directory.joinpath, source)


def _read_paths(paths: list[Path], source: str, space: str) -> Samples:
    parent = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    paths_by_name = {path.absolute().relative_to(parent).as_posix(): path for path in paths}
    if all(map(is_tar, paths)):
        return read_tars(paths_by_name, source)
    if all(map(columnar.is_columnar_file, paths)):
        return _read_columnar(paths, source, space, parent)
    if volumes := read_volume_files(list(paths_by_name), parent.joinpath, source):
        return volumes
    if any(map(_is_image_path, paths)):
        return read_image_files(list(paths_by_name), parent.joinpath, source)
    raise InputError(
        f"{source}: multiple files must be all tar archives, all Parquet files, images or volumes. "
        "Pass files of one such type."
    )


def _read_columnar(paths: list[Path], source: str, space: str, directory: Path) -> Samples:
    return convert_columnar_table(columnar.open_columnar_files(paths, source), source, space, directory)


def _read_items(items: list[Any], role: str, space: str) -> Samples:
    if all(isinstance(item, Image.Image) for item in items):
        return wrap_pil_images(items, role)
    if all(isinstance(item, str | os.PathLike) for item in items):
        names = list(map(os.fspath, items))
        is_path_list = isinstance(items[0], os.PathLike) or (_is_file_path(names[0]) and _is_file_path(names[-1]))
        if is_tar(first_path := Path(names[0])) or columnar.is_columnar_file(first_path):
            with translate_read_errors(role):
                return _read_paths(
                    [path for name in names for path in expand_path_pattern(name, f"{role} ({name})")], role, space
                )
        if has_volume_suffix(names[0]) and (volumes := read_volume_files(names, Path, role, is_listed=True)):
            return volumes
        if is_path_list or has_image_suffix(first_path):
            return read_image_files(names, Path, role, is_listed=True)
        return parse_lines(names, role, space)
    arrays = [_convert_to_numpy(item) for item in items]
    if len(shapes := {array.shape for array in arrays}) == 1:
        return convert_array(np.stack(arrays), role, space)
    raise InputError(
        f"{role}: its items have different shapes, such as {' and '.join(map(str, sorted(shapes)[:2]))}. "
        "Pass images of mixed sizes as PIL images, and sequences of mixed lengths as strings."
    )


def _is_file_path(text: str) -> bool:
    """Check whether `text` is a file path, rather than a line of text that happens to equal a file's name."""
    # Path.is_file raises an error for long text.
    return ("/" in text or bool(get_data_suffix(text))) and os.path.isfile(text)  # noqa: PTH113


def _convert_to_numpy(data: Any) -> np.ndarray:
    if hasattr(data, "detach"):  # a torch tensor, detected without importing torch
        data = data.detach().cpu()
        data = data.float() if data.is_floating_point() and data.element_size() < 4 else data
    return np.asarray(data)
