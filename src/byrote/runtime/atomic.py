"""Atomic writes, which a killed process or a full disk cannot leave incomplete."""

import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from byrote.errors import OutputError

Content = bytes | Callable[[Path], object]  # a file's bytes, or a function that creates a file or directory at a path
_TEMPORARY_SUFFIX = ".byrote-part"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise OutputError(
            f"{path} cannot be written ({cause}). Free disk space, or choose another --out or $BYROTE_CACHE."
        ) from error


def replace_atomically(
    contents: Mapping[Path, Content], before_rename: Callable[[dict[Path, Path]], None] | None = None
) -> None:
    """Write all `contents` to temporary paths, then rename them in order.

    A failed write therefore leaves all the old files unchanged. `before_rename` receives a mapping from each target
    path to its completely written temporary path.
    """
    temporary_paths = {path: _make_temporary_path(path) for path in contents}
    try:
        for path, content in contents.items():
            with translate_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                _write_content(temporary_paths[path], content)
        if before_rename:
            before_rename(temporary_paths)
        for path, temporary_path in temporary_paths.items():
            with translate_write_errors(path):
                is_directory = temporary_path.is_dir() and path.is_dir()
                obsolete_path = path.replace(_make_temporary_path(path)) if is_directory else temporary_path
                temporary_path.replace(path)
                temporary_paths[path] = obsolete_path
    finally:
        for temporary_path in temporary_paths.values():
            remove_path(temporary_path)


def write_atomically(path: Path, content: Content) -> None:
    replace_atomically({path: content})


def write_array(path: Path, array: np.ndarray) -> None:
    np.save(buffer := io.BytesIO(), array)
    write_atomically(path, buffer.getvalue())


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files that a killed process left in `directory`."""
    for temporary_path in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
        remove_path(temporary_path)


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{_TEMPORARY_SUFFIX}")


def _write_content(path: Path, content: Content) -> None:
    if callable(content):
        content(path)
        return
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def remove_path(path: Path) -> None:
    if os.path.lexists(path):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
