"""Ownership of output files: byrote replaces or deletes only files that it recorded writing, and only if unchanged.

The manifest has the hash of each file or directory that a command wrote. Caches need no entry: their names are hashes.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from byrote.errors import DirectoryTakenError, InputError
from byrote.runtime.atomic import Content, remove_path, replace_atomically, write_atomically
from byrote.runtime.hashes import hash_files, hash_json
from byrote.runtime.results import REPORT_NAME, RESULT_NAME, RunIdentity, read_result_as

_MANIFEST_NAME = ".byrote-files.json"
_SPLIT_METADATA_NAME = "metadata.jsonl"


class _ManifestEntry(msgspec.Struct):
    writer: str  # the command
    hashes: list[str]  # of the content; two while it is being replaced


class OwnedFiles:
    """The files that the command `writer` may own in a directory that it has locked, by relative path."""

    def __init__(self, directory: Path, writer: str, names: Iterable[str]) -> None:
        self._directory, self._writer, self._names = directory, writer, list(names)
        try:
            self._entries = msgspec.json.decode(
                (directory / _MANIFEST_NAME).read_bytes(), type=dict[str, _ManifestEntry]
            )
        except (OSError, msgspec.DecodeError):
            self._entries = self._infer_entries()

    def _infer_entries(self) -> dict[str, _ManifestEntry]:
        """Infer the entries of a missing manifest, as in a copy made without hidden files.

        A valid result.json establishes ownership of its command's files.
        """
        try:
            writer = read_result_as(RunIdentity, self._directory / RESULT_NAME).command
        except InputError:
            return {}
        paths = {
            name: self._directory / name for name in (RESULT_NAME, REPORT_NAME, *self._names * (writer == self._writer))
        }
        return {
            name: _ManifestEntry(writer, [_hash_path(path)]) for name, path in paths.items() if _could_be_output(path)
        }

    def check_replaceable(self, overwrite: bool) -> None:
        """Raise DirectoryTakenError if any of the names exists and must not be replaced.

        `overwrite` only permits discarding edits to a recorded file.
        """
        for name in self._names:
            path, entry = self._directory / name, self._entries.get(name)
            if not os.path.lexists(path):
                continue
            is_file = path.is_file() and not path.is_symlink()
            if entry is None or not (is_file or self._is_unchanged(name)):
                cause = "is from another program or a different run, and byrote has no record of writing it"
                cause = "contains files that byrote did not put there" if path.is_dir() else cause
                raise DirectoryTakenError(f"{path} {cause}. Move it, or choose another --out.")
            if not (overwrite or self._is_unchanged(name)):
                raise DirectoryTakenError(
                    f"{path} has changed since byrote wrote it. Choose another --out, or pass --overwrite."
                )

    def list_leftovers(self) -> list[str]:
        """List the recorded files of other writers that this one will not replace."""
        other_names = (name for name, entry in self._entries.items() if entry.writer != self._writer)
        return [name for name in other_names if name not in self._names and os.path.lexists(self._directory / name)]

    def write(self, contents: Mapping[str, Content], overwrite: bool) -> None:
        """Replace the files together, and delete this writer's other files if they are unchanged."""
        self.check_replaceable(overwrite)  # again, since a file may have appeared during the run

        def update_manifest(temporary_paths: dict[Path, Path]) -> None:
            # Both hashes are valid until the rename, so the manifest matches the files whenever the process is killed.
            for name in contents:
                old_hashes = [_hash_path(self._directory / name)] if os.path.lexists(self._directory / name) else []
                self._entries[name] = _ManifestEntry(
                    self._writer, [_hash_path(temporary_paths[self._directory / name]), *old_hashes]
                )
            write_atomically(self._directory / _MANIFEST_NAME, msgspec.json.encode(self._entries))

        replace_atomically({self._directory / name: content for name, content in contents.items()}, update_manifest)
        for name, entry in self._entries.items():
            if entry.writer == self._writer and name not in contents and self._is_unchanged(name):
                remove_path(path := self._directory / name)
                if path.parent != self._directory:
                    with suppress(OSError):
                        path.parent.rmdir()

    def _is_unchanged(self, name: str) -> bool:
        path = self._directory / name
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        return is_inside and os.path.lexists(path) and _hash_path(path) in self._entries[name].hashes


def _hash_path(path: Path) -> str:
    if path.is_symlink():
        return hash_json(os.fsencode(path.readlink()))
    if path.is_dir():
        return hash_json([(os.fsencode(child.name), _hash_path(child)) for child in sorted(path.iterdir())])
    return hash_files([path])


def _could_be_output(path: Path) -> bool:
    """Return whether `path` is a regular file, or a directory of symlinks such as a split creates."""
    if path.is_symlink() or not path.is_dir():
        return path.is_file() and not path.is_symlink()
    return all(
        child.is_symlink() or child.is_dir() or child == path / _SPLIT_METADATA_NAME for child in path.rglob("*")
    )
