"""Writer of a subset of images or volumes as a directory, with their captions and metadata."""

import os
import posixpath
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from byrote.data.containers import Container, TarArchives, find_common_parent
from byrote.data.images import Images
from byrote.data.samples import Samples, escape_surrogates
from byrote.runtime.threads import map_in_threads

_SIDECAR_SUFFIXES = (".txt", ".caption", ".json", ".cls")
_PART_ID = re.compile(r"(.+)#\d+", re.DOTALL)  # a tile of a contact sheet, or a DICOM frame
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class FileSubsetWriter:
    """Exports each item that is a whole file, and encodes any other item as PNG.

    Args:
        samples: The items.
        container: The files that the ids name, or None if the ids are row indices.
        is_listed: The ids are paths that the user listed, which are made relative to their common parent.
        originals: The user's PIL images, which keep their mode, unlike those of `samples.open`.
    """

    def __init__(
        self, samples: Samples, container: Container | None, is_listed: bool, originals: Sequence[Image.Image] = ()
    ) -> None:
        self._samples, self._container, self._originals = samples, container, originals
        self._ids = list(map(str, samples.ids))
        self._file_names = [self._find_file_name(item_id) for item_id in self._ids]
        if container is None:
            width = len(str(len(samples) - 1))
            names = ["#".join(part.zfill(width) for part in item_id.split("#")) for item_id in self._ids]
        elif is_listed:
            paths = [Path(os.path.abspath(item_id)) for item_id in self._ids]  # noqa: PTH100 (links keep their names)
            parent = find_common_parent(paths)
            names = [path.relative_to(parent).as_posix() for path in paths]
        else:
            names = list(map(_confine_name, self._ids))
        self.names = _make_unique([name if self._is_file(row) else f"{name}.png" for row, name in enumerate(names)])

    def _find_file_name(self, item_id: str) -> str | None:
        """Find the file that contains the item. "a.png#5" is a part of "a.png", even if a file has that name too."""
        if self._container is None:
            return None
        match = _PART_ID.fullmatch(item_id)
        return (match and self._find_file_name(match[1])) or (item_id if item_id in self._container else None)

    def _is_file(self, row: int) -> bool:
        return self._file_names[row] == self._ids[row]

    def write(self, rows: np.ndarray, output_directory: Path) -> None:
        targets = {row: output_directory / self.names[row] for row in rows.tolist()}
        for directory in {output_directory, *(target.parent for target in targets.values())}:
            directory.mkdir(parents=True, exist_ok=True)
        if self._container is not None:
            item_files = {target: self._ids[row] for row, target in targets.items() if self._is_file(row)}
            self._container.export(self._find_sidecars(self._container, targets) | item_files)
        encoded_rows = [row for row in targets if not self._is_file(row)]
        list(map_in_threads(lambda row: self._open_image(row).save(targets[row], "PNG"), encoded_rows))
        # DreamBooth's script opens every file as an image, so metadata.jsonl is written only if the input had metadata.
        if fields := {name: cells for name, cells in self._samples.fields.items() if name != "file_name"}:
            records = [
                {"file_name": escape_surrogates(self.names[row])} | {name: cells[row] for name, cells in fields.items()}
                for row in targets
            ]
            (output_directory / "metadata.jsonl").write_bytes(encode_json_lines(records))

    def _find_sidecars(self, container: Container, targets: dict[int, Path]) -> dict[Path, str]:
        sidecars: dict[Path, str] = {}
        item_files = set(self._file_names)
        for row, target in targets.items():
            if (file_name := self._file_names[row]) is None:
                continue
            stems = [_split_suffix(file_name)[0]]
            if isinstance(container, TarArchives):  # in WebDataset, an item's files share the name up to the first dot
                directory, base_name = posixpath.split(file_name)
                stems.append(posixpath.join(directory, base_name.split(".")[0]))
            for suffix in _SIDECAR_SUFFIXES:
                for name in (stem + suffix for stem in stems):
                    if name in container and name not in item_files:
                        sidecars.setdefault(target.with_name(_split_suffix(target.name)[0] + suffix), name)
        return sidecars

    def _open_image(self, row: int) -> Image.Image:
        if self._originals and self._ids[row].isdigit():
            original = self._originals[int(self._ids[row])]
            if original.mode in _PNG_MODES:
                return ImageOps.exif_transpose(original)
        assert isinstance(self._samples, Images)  # a volume is always a whole file
        return self._samples.open(row)


def encode_json_lines(records: Sequence[object]) -> bytes:
    def convert_to_builtin(cell: object) -> object:
        return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else None if cell is pd.NA else str(cell)

    return msgspec.json.Encoder(enc_hook=convert_to_builtin).encode_lines(records)


def _split_suffix(name: str) -> tuple[str, str]:
    """Split "a/b.nii.gz" into "a/b" and ".nii.gz"."""
    stem, suffix = posixpath.splitext(name)
    stem = posixpath.splitext(stem)[0] if suffix.lower() == ".gz" else stem
    return stem, name[len(stem) :]


def _confine_name(name: str) -> str:
    """Remove the root and ".." from an archive member's name, so that it stays in the output directory."""
    path = PurePosixPath(name.replace(os.sep, "/").removeprefix(Path(name).drive))
    return "/".join(part for part in path.parts if part not in (path.root, ".."))


def _make_unique(names: list[str]) -> list[str]:
    reserved_names, unique_names = set(names), dict[str, None]()
    for name in names:
        if name in unique_names:
            stem, suffix = _split_suffix(name)
            candidates = (f"{stem}-{number}{suffix}" for number in count(2))
            name = next(candidate for candidate in candidates if candidate not in reserved_names)
            reserved_names.add(name)
        unique_names[name] = None
    return list(unique_names)
