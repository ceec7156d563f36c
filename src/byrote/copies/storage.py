"""The file of a `CopyIndex`: an uncompressed .npz archive of arrays, one of which holds JSON metadata.

Images are stored as they were encoded and indexed. Other data is stored as it was read, since its encoding depends on
the samples.
"""

__lazy_modules__ = ["byrote.copies.partial.regions"]

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd
from PIL import Image

from byrote.copies.chance import ChanceScores
from byrote.copies.finder import CopyFinder
from byrote.copies.matches import escape_id
from byrote.copies.partial.regions import RegionMatcher
from byrote.data.arrays import read_npz_member
from byrote.data.images import Images, composite_on_white
from byrote.data.samples import EncodedSamples, Lines, Matrix, Samples
from byrote.data.tables import Table
from byrote.data.volumes import Volumes
from byrote.errors import InputError
from byrote.features.canvases import Canvases
from byrote.features.comparison import Comparison, ImageFormat
from byrote.features.image_spaces import restore_comparison
from byrote.features.previews import Id
from byrote.runtime.atomic import write_atomically
from byrote.runtime.context import NO_CONTEXT
from byrote.runtime.progress import ignore_progress

FORMAT_VERSION = 1
_EXAMPLE_COUNT, _EXAMPLE_SIZE = 32, 256
_METADATA_NAME = "byrote_index"
_SPLIT_NAMES = "train", "holdout"


@dataclass(frozen=True)
class IndexContents:
    space: str
    group_column: str | None
    train_ids: Sequence[Id]
    finder: CopyFinder
    real: Sequence[Samples]  # for loaded images, a few reduced training images, which identify contact sheets
    images: Comparison | None


@dataclass(frozen=True)
class _Version:
    format_version: int


@dataclass(frozen=True)
class _Metadata(_Version):
    space: str
    seed: int
    group_column: str | None
    train_ids: list[Id]
    image_format: ImageFormat | None
    kinds: list[Literal["images", "matrix", "lines", "table"]] = field(default_factory=list)
    delimiters: list[str] = field(default_factory=list)


def save_index(contents: IndexContents, path: Path) -> None:
    if path.exists() and not is_index_file(path):
        raise InputError(f"{path} exists and is not a byrote index, so it is not replaced. Choose another path.")
    finder, images = contents.finder, contents.images
    metadata = _Metadata(
        FORMAT_VERSION,
        contents.space,
        finder.seed,
        contents.group_column,
        list(map(escape_id, contents.train_ids)),
        images.image_format if images else None,
    )
    sections: dict[str, dict[str, Any]] = {"pool": {"group_codes": finder.group_codes}}
    if images:
        for index, encoded in enumerate(images.real):
            metadata.kinds.append("images")
            sections[_SPLIT_NAMES[index]] = vars(encoded)
            if finder.region_matcher:
                sections[f"{_SPLIT_NAMES[index]}_canvases"] = images.parts.canvases[index]._asdict()
        sections["examples"] = _reduce_examples(contents.real[0])
        sections["chance"] = vars(finder.chance_by_key[""]) | {"pool": None}
        sections["regions"] = finder.region_matcher.features if finder.region_matcher else {}
        sections["pool"]["region_chance_strengths"] = finder.region_chance_strengths
    else:
        for name, samples in zip(_SPLIT_NAMES, contents.real, strict=False):
            kind, values = _serialize_samples(samples)
            metadata.kinds.append(kind)
            metadata.delimiters.append(getattr(samples, "delimiter", ""))
            sections[name] = {"values": values, "grid_shape": getattr(samples, "grid_shape", None)}
    arrays = {
        f"{section}.{name}": value
        for section, values in sections.items()
        for name, value in values.items()
        if value is not None
    }
    arrays[_METADATA_NAME] = np.frombuffer(msgspec.json.encode(metadata), np.uint8)

    def write_archive(temporary_path: Path) -> None:
        with temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    write_atomically(path, write_archive)


def load_index(path: Path) -> IndexContents:
    try:
        with zipfile.ZipFile(path) as archive:
            encoded_metadata = np.asarray(read_npz_member(archive, f"{_METADATA_NAME}.npy")).tobytes()
            if msgspec.json.decode(encoded_metadata, type=_Version).format_version > FORMAT_VERSION:
                raise InputError(f"{path} was written by a later release of byrote. Upgrade to read it.")
            sections: dict[str, dict[str, Any]] = {}
            for member in archive.namelist():
                section, _, name = member.removesuffix(".npy").partition(".")
                sections.setdefault(section, {})[name] = read_npz_member(archive, member)
        return _restore_contents(msgspec.json.decode(encoded_metadata, type=_Metadata), sections)
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or another kind of file"
        raise InputError(
            f"{path} cannot be read as a byrote index ({cause}). Check the path, or save the index again."
        ) from error


def is_index_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{_METADATA_NAME}.npy" in archive.namelist()


def _restore_contents(metadata: _Metadata, sections: dict[str, dict[str, Any]]) -> IndexContents:
    pool_arrays, names = sections.get("pool", {}), _SPLIT_NAMES[: len(metadata.kinds)]
    finder, real, images = CopyFinder(pool_arrays.get("group_codes"), metadata.seed), list[Samples](), None
    if metadata.image_format:
        no_canvases = dict.fromkeys(Canvases._fields, np.empty(0))
        encoded = [
            (EncodedSamples(**sections[name]), Canvases(**sections.get(f"{name}_canvases", no_canvases)))
            for name in names
        ]
        images = restore_comparison(metadata.image_format, encoded, ignore_progress)
        real.append(_restore_examples(**sections["examples"]))
        pool = finder.build_pool(images)
        finder.chance_by_key[""] = ChanceScores(pool, **{name: value[()] for name, value in sections["chance"].items()})
        finder.are_regions_uninformative = "regions" not in sections
        if "regions" in sections:
            finder.region_matcher = RegionMatcher(pool, images.parts.canvases[:-1], NO_CONTEXT, sections["regions"])
            finder.region_chance_strengths = pool_arrays["region_chance_strengths"]
    else:
        for name, kind, delimiter in zip(names, metadata.kinds, metadata.delimiters, strict=True):
            real.append(_deserialize_samples(kind, f"the index's {name} set", delimiter, **sections[name]))
    return IndexContents(metadata.space, metadata.group_column, metadata.train_ids, finder, real, images)


def _reduce_examples(images: Samples) -> dict[str, np.ndarray]:
    assert isinstance(images, Images)
    rows = range(0, len(images), len(images) // _EXAMPLE_COUNT + 1)
    pixels = [
        composite_on_white(image).convert("L").resize((_EXAMPLE_SIZE, _EXAMPLE_SIZE))
        for image in map(images.open, rows)
    ]
    return {"pixels": np.stack(list(map(np.asarray, pixels))), "sizes": np.array(list(map(images.size, rows)))}


def _restore_examples(pixels: np.ndarray, sizes: np.ndarray) -> Images:
    def get_size(row: int) -> tuple[int, int]:
        return int(sizes[row, 0]), int(sizes[row, 1])

    def open_image(row: int) -> Image.Image:
        return Image.fromarray(pixels[row]).resize(get_size(row))

    return Images(source="the index", ids=range(len(pixels)), open=open_image, size=get_size)


def _serialize_samples(samples: Samples) -> tuple[Literal["matrix", "lines", "table"], np.ndarray]:
    if isinstance(samples, Matrix):
        return "matrix", samples.values
    if isinstance(samples, Lines):
        return "lines", np.frombuffer(json.dumps(samples.lines).encode(), np.uint8)
    assert isinstance(samples, Table)
    # Parquet has no column of mixed types. Cells are parsed from their text, so no comparison changes.
    frame = samples.frame.apply(lambda cells: cells.map(str, na_action="ignore") if cells.dtype == object else cells)
    return "table", np.frombuffer(frame.to_parquet(), np.uint8)


def _deserialize_samples(
    kind: str, source: str, delimiter: str, values: np.ndarray, grid_shape: np.ndarray | None = None
) -> Samples:
    if grid_shape is not None:
        return Volumes(source=source, ids=range(len(values)), values=values, grid_shape=tuple(grid_shape.tolist()))
    if kind == "matrix":
        return Matrix(source=source, ids=range(len(values)), values=values)
    if kind == "lines":
        lines = json.loads(values.tobytes())
        return Lines(source=source, ids=range(len(lines)), lines=lines)
    frame = pd.read_parquet(io.BytesIO(values.tobytes()))
    return Table(source=source, ids=range(len(frame)), frame=frame, delimiter=delimiter)
