"""Reader for tar archives of images, such as WebDataset shards. Members are read on demand, without extraction."""

import io
import json
import posixpath
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byrote.data.directories import read_image_files
from byrote.data.files import get_data_suffix, is_gzipped, read_blocks, read_text, translate_read_errors
from byrote.data.image_files import MAX_FILE_BYTES
from byrote.data.images import Images
from byrote.data.samples import LazyField, normalize_column_name
from byrote.errors import InputError
from byrote.runtime.spool import Spool

_SIDECAR_FIELDS = {".txt": "text", ".cls": "label", ".json": None}  # suffix to field; JSON has its own keys


def is_tar(path: Path) -> bool:
    return get_data_suffix(path.name) in (".tar", ".tgz")


def read_tars(shards: dict[str, Path], source: str) -> Images:
    """Read the images in `shards`.

    An image's id is its member name, prefixed by its shard's name if there are several.
    """
    decompressed = _decompress_shards(shards, source)
    members: dict[str, tuple[Path | np.ndarray, int, int]] = {}
    for shard, path in shards.items():
        content = decompressed.get(shard, path)
        with translate_read_errors(location := f"{source}: {shard}" if len(shards) > 1 else source):
            for name, (offset, size) in _index_members(content, location).items():
                members[f"{shard}/{name}" if len(shards) > 1 else name] = content, offset, size

    def open_member(name: str) -> io.BytesIO:
        content, offset, size = members[name]
        if size > MAX_FILE_BYTES:
            raise InputError(f"{source}: {name} is larger than 1 GiB, the limit per file. Remove it.")
        with _open_stream(content) as stream:
            stream.seek(offset)
            return io.BytesIO(stream.read(size))

    sidecars = {name for name in members if name.endswith(tuple(_SIDECAR_FIELDS))}
    images = read_image_files([name for name in members if name not in sidecars], open_member, source)

    def read_sidecars(row: int) -> dict[str, Any]:
        """Read an item's sidecar files. In WebDataset, an item's files have the same name up to the first dot."""
        directory, name = posixpath.split(str(images.ids[row]))
        item_key = posixpath.join(directory, name.split(".")[0])
        item_fields: dict[str, Any] = {}
        for suffix, field in _SIDECAR_FIELDS.items():
            if (member_name := item_key + suffix) in members:
                with translate_read_errors(location := f"{source}: {member_name}"):
                    text = read_text(open_member(member_name), location).strip()
                    record = {field: text} if field else json.loads(text)
                item_fields = {
                    normalize_column_name(key): value
                    for key, value in (record if isinstance(record, dict) else {}).items()
                } | item_fields
        return item_fields

    field_names = dict.fromkeys(
        name for row in range(0, len(images), len(images) // 20 + 1) for name in read_sidecars(row)
    )
    fields = {
        name: LazyField(len(images), partial(lambda name, row: read_sidecars(row).get(name), name))
        for name in field_names
    }
    images.fields = fields | images.fields
    return images


def _decompress_shards(shards: dict[str, Path], source: str) -> dict[str, np.ndarray]:
    """Decompress the gzipped shards to a spool, because gzip does not support random access."""
    spool = Spool()
    spans = {}
    for shard in (shard for shard, path in shards.items() if is_gzipped(path)):
        start = spool.tell()
        spool.writelines(read_blocks(shards[shard], source))
        spans[shard] = slice(start, spool.tell())
    content = spool.map_bytes()
    return {shard: content[span] for shard, span in spans.items()}


def _open_stream(content: Path | np.ndarray) -> Any:
    return content.open("rb") if isinstance(content, Path) else pa.BufferReader(pa.py_buffer(content))


def _index_members(content: Path | np.ndarray, source: str) -> dict[str, tuple[int, int]]:
    """Map each file's name to the offset and size of its content."""
    spans: dict[str, tuple[int, int]] = {}
    with _open_stream(content) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name, target = (posixpath.normpath(path) for path in (member.name, member.linkname))
            if name in spans:
                raise InputError(f"{source}: the archive contains {name} twice. Use a unique name for each file.")
            if member.isfile() and not member.issparse():
                spans[name] = member.offset_data, member.size
            elif member.islnk() and target in spans:
                spans[name] = spans[target]
            elif not member.isdir():
                raise InputError(f"{source}: {name} is not a regular file. Dereference links, as tar -h does.")
        # tarfile treats a truncated or corrupt header as the end of the archive, and would silently omit the rest.
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise InputError(
                f"{source}: the archive is truncated or corrupt after {len(spans):,} files. Download it again."
            )
    return spans
