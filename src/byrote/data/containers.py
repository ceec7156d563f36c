"""Access to an input's files by item id, for writers: in a directory, a zip archive or tar archives."""

import os
import posixpath
import shutil
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Protocol

from byrote.data.directories import is_hidden, walk_files
from byrote.data.files import get_data_suffix
from byrote.data.image_files import has_image_suffix
from byrote.data.tars import is_tar


class Container(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def export(self, names_by_target: Mapping[Path, str]) -> None:
        """Create each target path from the file of that name."""


class Directory:
    """Files relative to `root`. They are exported as symbolic links if `use_links` is true, and otherwise copied."""

    def __init__(self, root: Path, use_links: bool) -> None:
        self._root, self._use_links = root.absolute(), use_links

    def __contains__(self, name: str) -> bool:
        return os.path.isfile(self._root / name)  # noqa: PTH113 (Path.is_file raises an error for a long name)

    def export(self, names_by_target: Mapping[Path, str]) -> None:
        for target, name in names_by_target.items():
            if self._use_links:
                # The input may consist of links in an earlier output, which a later run can replace.
                target.symlink_to((self._root / name).resolve())
            else:
                with (self._root / name).open("rb") as stream:
                    _copy_stream(stream, target)


class ZipArchive:
    def __init__(self, path: Path) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._names = set(archive.namelist())

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def export(self, names_by_target: Mapping[Path, str]) -> None:
        with zipfile.ZipFile(self._path) as archive:
            for target, name in names_by_target.items():
                with archive.open(name) as stream:
                    _copy_stream(stream, target)


class TarArchives:
    """The members of `shards`, named as `read_tars` names them."""

    def __init__(self, shards: Mapping[str, Path]) -> None:
        self._members: dict[str, tuple[Path, tarfile.TarInfo]] = {}
        for shard, path in shards.items():
            prefix = f"{shard}/" if len(shards) > 1 else ""
            with tarfile.open(path) as archive:
                files = (member for member in archive if not member.isdir())
                self._members |= {prefix + posixpath.normpath(member.name): (path, member) for member in files}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def export(self, names_by_target: Mapping[Path, str]) -> None:
        jobs_by_shard = defaultdict(list)
        for target, name in names_by_target.items():
            path, member = self._members[name]
            jobs_by_shard[path].append((member, target))
        for path, jobs in jobs_by_shard.items():
            with tarfile.open(path) as archive:
                # Seeking backward in a gzipped archive decompresses it again from the start.
                for member, target in sorted(jobs, key=lambda job: job[0].offset):
                    stream = archive.extractfile(member)
                    assert stream is not None  # `read_tars` accepts only regular files and hard links
                    _copy_stream(stream, target)


def find_common_parent(paths: list[Path]) -> Path:
    return Path(os.path.commonpath([path.absolute().parent for path in paths]))


def open_container(paths: list[Path], is_listed: bool, has_volumes: bool, use_links: bool) -> Container:
    """Open the input that consists of `paths`. `is_listed` means that the user passed them as a list."""
    if len(paths) == 1 and (directory := paths[0]).is_dir():
        names = [name for name in walk_files(directory) if not is_hidden(name)]
        shards = {name: directory / name for name in names if is_tar(Path(name))}
        if shards and not has_volumes and not any(has_image_suffix(Path(name)) for name in names):
            return TarArchives(shards)
        return Directory(directory, use_links)
    parent = find_common_parent(paths)
    if all(map(is_tar, paths)):
        return TarArchives({path.absolute().relative_to(parent).as_posix(): path for path in paths})
    if len(paths) == 1 and get_data_suffix(paths[0].name) == ".zip":
        return ZipArchive(paths[0])
    return Directory(Path() if is_listed else parent, use_links)


def _copy_stream(stream: IO[bytes], target: Path) -> None:
    with target.open("xb") as file:  # names that differ only in case collide on some file systems
        shutil.copyfileobj(stream, file)
