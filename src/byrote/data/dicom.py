"""Reader for DICOM images. Only attributes that describe the pixels are used, so no patient data leaves this module."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from byrote.data.extras import import_medical_library
from byrote.data.image_files import DECODING_ERRORS, DICOM_SUFFIXES, ImageFile, has_image_suffix
from byrote.data.images import normalize_image
from byrote.data.intensities import reduce_bit_depth
from byrote.errors import InputError

_PREAMBLE_BYTES = 128
_MAX_FRAME_COUNT = 2**20


class DicomHeader(NamedTuple):
    frame_count: int  # 0 for a file that is not an image, such as a DICOMDIR or a report
    size: tuple[int, int]  # (width, height)


def is_dicom_file(path: PurePath, get_file: Callable[[], ImageFile]) -> bool:
    """Detect DICOM by the suffix or, since scanners write none, by the magic number."""
    if has_image_suffix(path):
        return path.suffix.lower() in DICOM_SUFFIXES
    try:
        with file if isinstance(file := get_file(), io.BytesIO) else file.open("rb") as stream:
            return stream.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"
    except DECODING_ERRORS:
        return False


def read_dicom_header(get_file: Callable[[], ImageFile], source: str) -> DicomHeader:
    pydicom = import_medical_library("pydicom", source)
    with _translate_dicom_errors(source):
        dataset = pydicom.dcmread(get_file(), stop_before_pixels=True, force=True)
        if "Rows" not in dataset:
            storage_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
            if not len(dataset) or "Image" in storage_class.name:
                raise EOFError
            return DicomHeader(0, (0, 0))
        header = DicomHeader(int(dataset.get("NumberOfFrames") or 1), (int(dataset.Columns), int(dataset.Rows)))
        if not 0 < header.frame_count <= _MAX_FRAME_COUNT or not min(header.size):
            raise ValueError
        if header.size[0] * header.size[1] > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise MemoryError
        return header


def open_dicom_frame(get_file: Callable[[], ImageFile], frame_index: int, source: str) -> Image.Image:
    """Decode one frame to 8 bits, with higher values brighter. The display window in the file is not applied."""
    pydicom = import_medical_library("pydicom", source)
    with _translate_dicom_errors(source):
        dataset = pydicom.dcmread(get_file(), stop_before_pixels=True, force=True)
        pixels = _decode_frame(pydicom, get_file, dataset, frame_index, source)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            pixels = pydicom.pixels.apply_color_lut(pixels, dataset)
        elif pixels.ndim == 2:
            pixels = pydicom.pixels.apply_modality_lut(pixels, dataset)
    if not np.isfinite(pixels).all():
        raise InputError(f"{source} contains NaN or infinite values. Remove or regenerate it.")
    pixels = reduce_bit_depth(pixels)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    return normalize_image(Image.fromarray(255 - pixels if is_inverted else pixels), source)


def _decode_frame(
    pydicom: Any, get_file: Callable[[], ImageFile], header: Any, frame_index: int, source: str
) -> np.ndarray:
    syntax = header.file_meta.get("TransferSyntaxUID")
    if syntax is None or syntax.is_deflated:  # pydicom cannot seek to a frame in these
        dataset = pydicom.dcmread(get_file(), force=True)
        dataset.file_meta.TransferSyntaxUID = syntax or pydicom.uid.ImplicitVRLittleEndian
        if syntax is None and not dataset.original_encoding[1]:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRBigEndian
        return pydicom.pixels.pixel_array(dataset, index=frame_index)
    try:
        return pydicom.pixels.pixel_array(get_file(), index=frame_index)
    except RuntimeError as error:  # no installed plugin supports this compression, or all of them failed
        raise InputError(
            f"{source} cannot be decoded from {syntax.name}. Run: pip install python-gdcm 'pylibjpeg[all]', "
            "or export it uncompressed."
        ) from error


@contextmanager
def _translate_dicom_errors(source: str) -> Iterator[None]:
    """Replace pydicom's errors, which have many types and may quote patient data."""
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{source} is too large to decode safely. Downscale it.") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or "truncated or invalid DICOM"
        raise InputError(f"{source} cannot be read ({cause}). Replace or remove it.") from None
