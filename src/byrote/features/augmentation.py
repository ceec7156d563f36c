"""The flips, shifts and crops of training pipelines: inverted on queries, and applied to positive controls."""

import io
from itertools import product

import numpy as np
from PIL import Image, ImageOps

from byrote.data.images import composite_on_white
from byrote.runtime.jit import jit_kernel

MIN_SHIFTABLE_SIZE = 16  # in a smaller image, a shift of one pixel produces a different image
_CROP_SCALE = 0.9


class PixelAugmenter:
    """Views of a query: optionally mirrored, then shifted by up to two pixels or downscaled to invert a crop.

    The six other flips and quarter turns are views too, without a shift.
    """

    def __init__(self, image_size: int, channels: int) -> None:
        transforms = [(1.0, 0.0, 0.0)]
        if image_size >= MIN_SHIFTABLE_SIZE:
            transforms += [(1.0, down, right) for down, right in product(range(-2, 3), repeat=2) if down or right]
            margin = image_size * (1 - _CROP_SCALE) / 2
            transforms += [
                (_CROP_SCALE, down * margin, right * margin) for down, right in product((-1, 0, 1), repeat=2)
            ]
        center = (image_size - 1) / 2
        pixels = np.arange(image_size)
        # For each view and axis, each pixel's source coordinate in the query. Coordinates are clamped to its edges.
        coordinates = np.array(
            [[(pixels - center - shift) / scale + center for shift in shifts] for scale, *shifts in transforms]
        )
        mirrored = np.stack([coordinates[:, 0], image_size - 1 - coordinates[:, 1]], axis=1)
        rows, columns = np.concatenate([coordinates, mirrored]).clip(0, image_size - 1).transpose(1, 0, 2)
        self._shape = (image_size, image_size * channels)
        self._row_taps = _compute_taps(rows, 1, image_size)
        self._column_taps = _compute_taps(columns, channels, image_size)

    def __call__(self, queries: np.ndarray) -> np.ndarray:
        views = _resample_views(np.array(queries.reshape(-1, *self._shape)), *self._row_taps, *self._column_taps)
        images = queries.reshape(len(queries), self._shape[0], self._shape[0], -1)
        turned = [np.rot90(view, turns, (1, 2)) for view in (images, images[:, :, ::-1]) for turns in (1, 2, 3)]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in (views, np.stack(turned, axis=1))], axis=1)


def _compute_taps(coordinates: np.ndarray, channels: int, image_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute linear interpolation taps: the two source indices, and the second one's weight in units of 1/256."""
    floor_indices = coordinates.astype(np.int64)
    first_indices, second_indices = (
        (indices[..., None] * channels + np.arange(channels)).reshape(len(coordinates), -1).astype(np.uint32)
        for indices in (floor_indices, np.minimum(floor_indices + 1, image_size - 1))
    )
    return (
        first_indices,
        second_indices,
        np.rint(256 * (coordinates - floor_indices)).repeat(channels, axis=1).astype(np.int32),
    )


@jit_kernel()
def _resample_views(
    images: np.ndarray,
    top_indices: np.ndarray,
    bottom_indices: np.ndarray,
    bottom_weights: np.ndarray,
    left_indices: np.ndarray,
    right_indices: np.ndarray,
    right_weights: np.ndarray,
) -> np.ndarray:
    image_count, height, width = images.shape
    views = np.empty((image_count, len(top_indices), height, width), np.uint8)
    line = np.empty(width, np.int32)
    for view in range(len(top_indices)):
        is_integer_shift = not (bottom_weights[view].any() or right_weights[view].any())
        for image in range(image_count):
            for y in range(height):
                top, bottom, weight = top_indices[view, y], bottom_indices[view, y], bottom_weights[view, y]
                if is_integer_shift:
                    for x in range(width):
                        views[image, view, y, x] = images[image, top, left_indices[view, x]]
                    continue
                for x in range(width):
                    line[x] = (256 - weight) * images[image, top, x] + weight * images[image, bottom, x]
                for x in range(width):
                    right_weight = right_weights[view, x]
                    left, right = line[left_indices[view, x]], line[right_indices[view, x]]
                    blend = (256 - right_weight) * left + right_weight * right
                    views[image, view, y, x] = (blend + 0x8000) >> 16
    return views


def make_degraded_copies(image: Image.Image) -> list[Image.Image]:
    """Make two copies that any audit should detect: one re-encoded, and one also mirrored and slightly cropped."""
    image = composite_on_white(image)
    image = image.reduce(max(min(image.size) // 512, 1))
    width, height = image.size
    cropped = image
    if min(image.size) >= MIN_SHIFTABLE_SIZE:
        box = (0.04 * width, 0.04 * height, 0.96 * width, 0.96 * height)
        cropped = image.resize(image.size, Image.Resampling.BICUBIC, box)
    return [reencode_as_jpeg(image), reencode_as_jpeg(ImageOps.mirror(cropped))]


def reencode_as_jpeg(image: Image.Image, quality: int = 75) -> Image.Image:
    """Round-trip through JPEG. A small value range, such as 0 to 16, is amplified first to survive quantization."""
    gain = 255 // max(int(np.asarray(image).max()), 1)
    buffer = io.BytesIO()
    image.point(lambda value: value * gain).save(buffer, "JPEG", quality=quality)
    return Image.open(buffer).convert(image.mode).point(lambda value: value / gain)
