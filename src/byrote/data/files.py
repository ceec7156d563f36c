"""Reading of bytes and text from plain or gzipped files, with size limits."""

import csv
import glob
import gzip
import io
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

import charset_normalizer

from byrote.errors import InputError

MAX_TEXT_BYTES = 4 * 2**30
MAX_LINE_BYTES = 2**24
MAX_JSON_BYTES = 2**29  # JSON is often a single line, so MAX_LINE_BYTES does not apply
_UNCHECKED_ARCHIVE_BYTES = 2**28  # below this decompressed size, any compression ratio is accepted
_MAX_COMPRESSION_RATIO = 200
_BLOCK_BYTES = 2**20
_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def get_data_suffix(name: str) -> str:
    """Return the lowercase suffix, ignoring `.gz`: `.csv` for `Data.CSV.gz`."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


@contextmanager
def translate_read_errors(source: str) -> Iterator[None]:
    """Convert I/O, parsing and memory errors to a short `InputError` that names `source`."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{source}: the data does not fit in memory. Pass a smaller file or a .npy file.") from error
    except (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
        raise InputError(f"{source}: it cannot be read ({cause}). Check the file, or save it again.") from error


def expand_path_pattern(pattern: str | os.PathLike[str], source: str) -> list[Path]:
    """Return the existing path, or all matches of a pattern such as `train-*.parquet` or `{000..099}.tar`."""
    if (path := Path(pattern).expanduser()).exists():
        return [path]
    if match := _NUMBER_RANGE.search(name := str(path)):
        numbers = (str(number).zfill(len(match[1])) for number in range(int(match[1]), int(match[2]) + 1))
        names = (name[: match.start()] + number + name[match.end() :] for number in numbers)
        paths = [
            expanded_path
            for expanded_name in names
            for expanded_path in expand_path_pattern(expanded_name, f"{source}: {Path(expanded_name).name}")
        ]
    else:
        paths = sorted(map(Path, glob.glob(name)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if not paths:
        raise InputError(f"{source}: there is no such file or directory. Check the path.")
    return paths


def check_decompressed_size(decompressed_size: int, compressed_size: int, source: str) -> None:
    if decompressed_size > max(_UNCHECKED_ARCHIVE_BYTES, _MAX_COMPRESSION_RATIO * compressed_size):
        raise InputError(
            f"{source}: the file decompresses to over {_MAX_COMPRESSION_RATIO} times its size. "
            "If that is expected, save it uncompressed."
        )


def is_gzipped(file: Path | io.BytesIO) -> bool:
    with _open_stream(file) as stream:
        return stream.read(2) == b"\x1f\x8b"


def read_blocks(file: Path | io.BytesIO, source: str) -> Iterator[bytes]:
    """Yield the file's content in blocks, decompressed if it is gzipped."""
    with _open_stream(file) as raw:
        stream = gzip.open(raw) if is_gzipped(file) else raw  # noqa: SIM115 (`raw` is its only resource)
        total_bytes = 0
        while block := stream.read(_BLOCK_BYTES):
            check_decompressed_size(total_bytes := total_bytes + len(block), raw.tell(), source)
            yield block


def _open_stream(file: Path | io.BytesIO) -> io.BufferedReader | io.BytesIO:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file.getvalue())


def read_text(file: Path | io.BytesIO, source: str, is_json: bool = False) -> str:
    max_bytes = MAX_JSON_BYTES if is_json else MAX_TEXT_BYTES
    buffer = io.BytesIO()
    line_length = 0
    file_size = file.stat().st_size if isinstance(file, Path) else 0
    for block in read_blocks(file, source):
        newline_index = max(block.rfind(b"\n"), block.rfind(b"\r"))
        line_length = len(block) - 1 - newline_index if newline_index >= 0 else line_length + len(block)
        if line_length > MAX_LINE_BYTES and not is_json:
            raise InputError(
                f"{source}: the file has a line of over {MAX_LINE_BYTES >> 20} MiB. Put each item on its own line."
            )
        if max(file_size, buffer.tell()) > max_bytes:
            raise InputError(
                f"{source}: the file contains over {max_bytes >> 20:,} MiB of text. Save it as Parquet or .npy."
            )
        buffer.write(block)
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_bytes(buffer.getvalue(), threshold=10, cp_isolation=encodings).best()
    if text is None:
        raise InputError(f"{source}: the file is not text. Save it as UTF-8.")
    return str(text)
