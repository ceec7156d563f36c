"""Images in a normal form: upright, 8 bits per channel, and decoded lazily."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageOps

from byrote.data.intensities import reduce_bit_depth
from byrote.data.samples import Samples, fingerprint_rows
from byrote.errors import InputError

ANIMATED_KEY = "byrote: animated"  # key in `Image.info`, true if the image is the first of several frames
_RANGE_SAMPLE_SIZE = 2**22
_MIN_PHYSICAL_MAGNITUDE = 32  # larger floats are physical units, such as Hounsfield units, not standardized values
_STRIP_PIXELS = 2**18
_PREVIEW_SIZE = 256


@dataclass(kw_only=True)
class Images(Samples):
    kind = "images"
    open: Callable[[int], Image.Image]  # mode L, RGB or RGBA, as returned by `normalize_image`
    size: Callable[[int], tuple[int, int]]  # (width, height), read without decoding
    # Only if the images are a single array: returns a slice of it as uint8, (b, height, width, channels).
    read_block: Callable[[slice], np.ndarray] | None = None
    values: np.ndarray | None = None  # that array, unconverted
    to_bytes: Callable[[np.ndarray], np.ndarray] | None = None
    read_trainer_caption: Callable[[int], str | None] | None = None  # from a sidecar file or a directory name


def normalize_image(image: Image.Image, source: str) -> Image.Image:
    """Apply the EXIF orientation and convert to the simplest lossless mode among L, RGB and RGBA.

    Equal images then have equal bytes. `image` may be modified in place, because copying a photo takes half as long
    as decoding it.
    """
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)[None]
        return Image.fromarray(infer_byte_scale(values, source)(values)[0])
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            return image
    if image.mode in ("1", "L"):
        return image.convert("L")
    image = image if image.mode == "RGB" else image.convert("RGB")
    # One pixel is enough to rule out grayscale for nearly every color photo.
    center_pixel: Any = image.getpixel((image.width // 2, image.height // 2))
    is_gray = len(set(center_pixel)) == 1 and is_grayscale(np.asarray(image)[None])[0]
    return image.getchannel(0) if is_gray else image


def is_grayscale(block: np.ndarray) -> np.ndarray:
    """Return, for each image of a block (b, height, width, 3), whether its three channels are equal."""
    return ((block[..., 0] == block[..., 1]) & (block[..., 0] == block[..., 2])).all(axis=(1, 2))


def composite_on_white(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return normalize_image(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image), "")


def fingerprint_pixels(block: np.ndarray) -> np.ndarray:
    """Hash each image of a block (b, height, width[, channels]). The hash also depends on the shape."""
    return fingerprint_rows(block, seed=block.shape[1])


def fingerprint_image(image: Image.Image) -> int:
    """Compute the hash of `fingerprint_pixels` for a PIL image.

    Pillow exports a photo's bytes four times as fast in strips that fit in the CPU cache.
    """
    digest = xxhash.xxh3_64(seed=image.height)
    strip_height = _STRIP_PIXELS // image.width + 1
    for top in range(0, image.height, strip_height):
        box = (0, top, image.width, min(top + strip_height, image.height))
        strip = image.crop(box) if strip_height < image.height else image
        digest.update(strip.tobytes())
    return digest.intdigest()


def infer_byte_scale(values: np.ndarray, source: str) -> Callable[[np.ndarray], np.ndarray]:
    """Infer the function that converts these images to 0..255, from the value range of the entire set.

    High-bit-depth images are each mapped by their own histogram, so equal images stay equal in any set.
    """
    if values.dtype == np.uint8 and (values[:16].max() > 1 or values.max() > 1):
        return np.asarray
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        invalid_row = next(row for row in range(len(values)) if not np.isfinite(values[row]).all())
        raise InputError(f"{source}: image {invalid_row} contains NaN or infinite values. Remove or regenerate it.")
    has_one_channel = values.ndim == 3 or values.shape[3] == 1
    if values.dtype.kind in "iub":
        if low >= 0 and high <= 255:
            return _make_linear_scale(0, 1 if high <= 1 else 255)
        if has_one_channel or (low >= 0 and high < 2**16):
            return _reduce_block_bit_depth
    else:
        # A sampler's unclamped output overshoots its range, so quantiles determine the scale, not the extremes.
        bulk_low, bulk_high = np.quantile(values[:: values.size // _RANGE_SAMPLE_SIZE + 1], [0.02, 0.98])
        if bulk_low >= -0.25 and bulk_high <= 1.5 and high < 4:
            is_bright_but_signed = -1 <= low < -0.5 and high <= 1
            return _make_linear_scale(-1 if is_bright_but_signed else 0, 1)
        if bulk_low >= -1.5 and bulk_high <= 1.5 and high < 4:
            return _make_linear_scale(-1, 1)
        if 8 <= high < 1024 and bulk_low >= -0.25 * high and bulk_high <= 320:
            return _make_linear_scale(0, 255)
        if has_one_channel and max(-bulk_low, bulk_high) >= _MIN_PHYSICAL_MAGNITUDE:
            return _reduce_block_bit_depth
    raise InputError(
        f"{source}: values from {low:.3g} to {high:.3g} are not pixel values in 0..255, [0, 1] or [-1, 1]. "
        "Undo the normalization, or pass --space vectors to compare the raw values."
    )


def _reduce_block_bit_depth(block: np.ndarray) -> np.ndarray:
    return np.array([reduce_bit_depth(pixels) for pixels in block], np.uint8).reshape(block.shape)


def _make_linear_scale(black: float, white: float) -> Callable[[np.ndarray], np.ndarray]:
    def to_bytes(block: np.ndarray) -> np.ndarray:
        return np.rint((block.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)

    return to_bytes


def convert_image_array(
    array: np.ndarray, source: str, to_bytes: Callable[[np.ndarray], np.ndarray] | None = None
) -> Images:
    """Wrap an array (n, height, width), or one with four axes and 1 to 4 channels first or last.

    `to_bytes` converts values to 0..255. By default it is inferred from the value range.
    """
    values = array[..., None] if array.ndim == 3 else array
    if values.ndim == 4 and values.shape[1] <= 4 < values.shape[3]:
        values = values.transpose(0, 2, 3, 1)
    if values.ndim != 4 or values.shape[3] > 4 or min(values.shape[1:3]) <= 4:
        raise InputError(
            f"{source}: an array of shape {array.shape} is not a set of images or volumes. Expected "
            "(n, height, width) with up to 4 channels first or last, or (n, depth, height, width), with sizes above 4. "
            "Pass --space vectors to compare the raw values."
        )
    scale = to_bytes or infer_byte_scale(values, source)

    def read_block(rows: slice) -> np.ndarray:
        return scale(values[rows])

    def open_image(row: int) -> Image.Image:
        pixels = read_block(slice(row, row + 1))[0]
        return normalize_image(convert_to_pil(pixels), source)

    size = (values.shape[2], values.shape[1])
    return Images(
        source=source,
        ids=range(len(values)),
        open=open_image,
        size=lambda _: size,
        read_block=read_block,
        values=array,
        to_bytes=scale,
    )


def wrap_pil_images(images: list[Image.Image], source: str) -> Images:
    def open_image(row: int) -> Image.Image:
        try:
            return normalize_image(ImageOps.exif_transpose(images[row]), source)
        except OSError as error:
            raise InputError(f"{source}: image {row} cannot be decoded ({error}). Replace it.") from error

    return Images(source=source, ids=range(len(images)), open=open_image, size=lambda row: images[row].size)


def encode_data_uri(image: Image.Image) -> str:
    """Encode a downscaled copy of `image` as a data URI, for a report."""
    image = composite_on_white(image)
    image = image.reduce(max(max(image.size) // (2 * _PREVIEW_SIZE), 1))
    image.thumbnail((_PREVIEW_SIZE, _PREVIEW_SIZE))
    image.info = {}  # keep the photo's comments and color profile out of the report
    image_format = "png" if max(image.size) <= 64 else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def convert_to_pil(pixels: np.ndarray) -> Image.Image:
    """Convert a uint8 array (height, width, 1 or 3) to a PIL image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def encode_array_uri(pixels: np.ndarray) -> str:
    return encode_data_uri(convert_to_pil(pixels))
