"""Readers for directories and zip archives of images, with the metadata files that training scripts use."""

import io
import os
import posixpath
import threading
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from PIL import Image

from byrote.data.dicom import DicomHeader, is_dicom_file, open_dicom_frame, read_dicom_header
from byrote.data.files import check_decompressed_size
from byrote.data.image_files import (
    DECODING_ERRORS,
    MAX_FILE_BYTES,
    ImageFile,
    has_image_suffix,
    is_image_file,
    open_image_files,
)
from byrote.data.images import Images
from byrote.data.samples import Note, normalize_column_name
from byrote.data.sidecars import find_sidecars, is_auxiliary_file, read_caption
from byrote.data.tables import read_table
from byrote.errors import InputError

# These raise an error, because ignoring them like other files would silently omit part of the data.
_UNSUPPORTED_IMAGE_SUFFIXES = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".exr"}
METADATA_NAMES = {"metadata.jsonl", "metadata.csv", "metadata.parquet"}

Opener = Callable[[str], ImageFile]


def is_hidden(name: str) -> bool:
    *directories, file_name = name.lower().split("/")
    return file_name.startswith("._") or any(
        (part.strip(".") and part[0] == ".") or part == "__macosx" for part in directories
    )


def walk_files(directory: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the relative paths of all files, following symbolic links but not cycles of them."""
    if (resolved := directory.resolve()) in ancestors:
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from walk_files(Path(entry), f"{prefix}{entry.name}/", ancestors | {resolved})
            elif entry.is_file() or entry.is_symlink():
                yield prefix + entry.name


def read_zip(path: Path, source: str) -> Images:
    archive = zipfile.ZipFile(path)  # stays open while its images are in use
    lock = threading.Lock()
    members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    check_decompressed_size(sum(member.file_size for member in members.values()), path.stat().st_size, source)

    def open_member(name: str) -> io.BytesIO:
        if members[name].file_size > MAX_FILE_BYTES:
            raise InputError(f"{source}: {name} decompresses to over 1 GiB, the limit per file. Remove it.")
        with lock:
            return io.BytesIO(archive.read(name))

    return read_image_files(sorted(members), open_member, source)


def read_image_files(names: list[str], opener: Opener, source: str, is_listed: bool = False) -> Images:
    """Read the images among `names`, in that order.

    `is_listed` means that the user listed each file, so files in hidden directories are read too.
    """
    image_names: list[str] = []
    metadata_names, ignored_names, auxiliary_names, dicom_headers = [], [], [], {}
    for name in names:
        path = PurePosixPath(name.lower())
        if is_hidden(path.name if is_listed else name):
            ignored_names.append(name)
        elif is_auxiliary_file(name):
            auxiliary_names.append(name)
        elif path.suffix in _UNSUPPORTED_IMAGE_SUFFIXES:
            raise InputError(f"{source}: {name} has an unsupported image format. Convert it to PNG.")
        elif path.name in METADATA_NAMES:
            metadata_names.append(name)
        elif is_dicom_file(path, partial(opener, name)):
            dicom_headers[name] = read_dicom_header(partial(opener, name), f"{source}: {name}")
            (image_names if dicom_headers[name].frame_count else ignored_names).append(name)
        # Scraped images often lack a suffix.
        elif has_image_suffix(path) or is_image_file(partial(opener, name)):
            image_names.append(name)
        else:
            ignored_names.append(name)
    if not image_names:
        hint = (
            f"If {ignored_names[0]} contains the data, pass that file's path." if ignored_names else "Check the path."
        )
        raise InputError(f"{source}: it contains no images. {hint}")
    sidecars = find_sidecars(image_names, ignored_names)
    ignored_names = sorted(set(ignored_names) - set(sidecars.values()))
    notes = [Note("A trainer's masks and caches were ignored", tuple(auxiliary_names))] if auxiliary_names else []
    if ignored_names:
        notes.append(
            Note("Files that are not images, or are in hidden directories, were ignored", tuple(ignored_names))
        )
    fields = read_metadata(metadata_names, image_names, opener, source, notes)
    images = replace(
        open_image_files(lambda row: opener(image_names[row]), image_names, source),
        fields=fields,
        notes=notes,
        read_trainer_caption=lambda row: read_caption(image_names[row], sidecars, opener, source),
    )
    return _expand_dicom_frames(images, dicom_headers, opener) if dicom_headers else images


def _expand_dicom_frames(files: Images, headers: dict[str, DicomHeader], opener: Opener) -> Images:
    """Decode the files in `headers` as DICOM, with one item per frame. Frame 2 of "a.dcm" has the id "a.dcm#2"."""
    names = list(map(str, files.ids))
    frame_counts = [headers[name].frame_count if name in headers else 1 for name in names]
    items = [(row, frame_index) for row, count in enumerate(frame_counts) for frame_index in range(count)]
    ids = [f"{names[row]}#{frame_index}" if frame_counts[row] > 1 else names[row] for row, frame_index in items]

    def open_item(index: int) -> Image.Image:
        row, frame_index = items[index]
        if names[row] not in headers:
            return files.open(row)
        return open_dicom_frame(partial(opener, names[row]), frame_index, f"{files.source}: {ids[index]}")

    def get_size(index: int) -> tuple[int, int]:
        row = items[index][0]
        return headers[names[row]].size if names[row] in headers else files.size(row)

    if multiframe_names := tuple(name for name, count in zip(names, frame_counts, strict=True) if count > 1):
        files.notes.append(Note("Each frame of a multi-frame DICOM file is an item", multiframe_names))
    fields = {name: [cells[row] for row, _ in items] for name, cells in files.fields.items()}
    return replace(files, ids=ids, fields=dict(fields), open=open_item, size=get_size, read_trainer_caption=None)


def _normalize_path(path: str) -> str:
    """Normalize to NFC: macOS stores file names decomposed, while metadata files usually have them composed."""
    return posixpath.normpath(unicodedata.normalize("NFC", path))


def read_metadata(
    metadata_names: list[str], image_names: list[str], opener: Opener, source: str, notes: list[Note]
) -> dict[str, Sequence[object]]:
    row_by_name = {
        _normalize_path(image_name): row for row, image_name in enumerate(image_names if metadata_names else ())
    }
    fields: dict[str, list[object]] = {}
    for name in metadata_names:
        try:
            frame = read_table(opener(name), name, source).frame.rename(columns=normalize_column_name)
            files = [posixpath.join(posixpath.dirname(name), str(file).strip()) for file in frame.pop("file_name")]
        except (*DECODING_ERRORS, KeyError):
            notes.append(Note("Metadata that is not a table with a file_name column was ignored", (name,)))
            continue
        files = [_normalize_path(file.replace("\\", "/")) for file in files]
        if missing_files := tuple(file for file in files if file not in row_by_name):
            notes.append(Note("The metadata lists images that do not exist", missing_files))
        for column, values in frame.items():
            field = fields.setdefault(column, [None] * len(image_names))
            for file, value in zip(files, values, strict=True):
                if file in row_by_name:
                    field[row_by_name[file]] = value
    return dict(fields)
