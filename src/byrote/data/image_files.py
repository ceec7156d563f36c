"""Lazy decoding of encoded images, from files or in-memory buffers."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from PIL import Image

from byrote.data.images import ANIMATED_KEY, Images, normalize_image
from byrote.errors import InputError

ImageFile = Path | io.BytesIO

MAX_FILE_BYTES = 2**30
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
DICOM_SUFFIXES = {".dcm", ".dicom"}
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".ppm"}
_SUFFIXES |= {".avif", *DICOM_SUFFIXES}
# Pillow reports a corrupt file with any of these.
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError)


def has_image_suffix(path: PurePath) -> bool:
    return path.suffix.lower() in _SUFFIXES


def is_image_file(get_file: Callable[[], ImageFile]) -> bool:
    try:
        with Image.open(get_file(), formats=_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except DECODING_ERRORS:
        return False


def open_image_files(get_file: Callable[[int], ImageFile], ids: Sequence[str] | Sequence[int], source: str) -> Images:
    def describe_row(row: int) -> str:
        return f"{source}: {ids[row] if isinstance(ids[row], str) else f'the image in row {ids[row]}'}"

    @contextmanager
    def open_file(row: int) -> Iterator[Image.Image]:
        try:
            with Image.open(get_file(row), formats=_FORMATS) as image:
                yield image
        except InputError:
            raise
        except (Image.DecompressionBombError, MemoryError) as error:
            raise InputError(f"{describe_row(row)} is too large to decode safely. Downscale it.") from error
        except DECODING_ERRORS as error:
            cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(f"{describe_row(row)} cannot be read ({cause}). Replace or remove it.") from error

    def open_image(row: int) -> Image.Image:
        with open_file(row) as image:
            # A phone's JPEG may contain a preview or a depth map as a second frame.
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
            first_frame = normalize_image(image, describe_row(row))
        first_frame.info[ANIMATED_KEY] = is_animated
        return first_frame

    def read_size(row: int) -> tuple[int, int]:
        with open_file(row) as image:
            return image.size

    return Images(source=source, ids=ids, open=open_image, size=read_size)
