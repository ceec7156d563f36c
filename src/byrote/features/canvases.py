"""Canvases: images without their flat borders, as grayscale squares of one size, on which images are aligned.

A position in an image or a canvas is a pair of fractions (x, y) of its width and height. A transform is a 3 x 3 affine
matrix on such positions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from byrote.runtime.jit import jit_kernel

MIN_IMAGE_SIZE = 16  # smaller images have too few pixels to verify an alignment
_MAX_STEP = 1.6  # in pixels, between the samples of a warp
_FLAT_RANGE = 0.04  # a line of pixels belongs to a border if its range is below this fraction of the largest range
_MIN_CONTENT_FRACTION = 0.25  # of a side; smaller content keeps its border


class Canvases(NamedTuple):
    pixels: np.ndarray  # (n, size, size) uint8
    boxes: np.ndarray  # (n, 4): left, top, right and bottom of the content in its image
    sizes: np.ndarray  # (n, 2): width and height of the content, in the image's pixels


def choose_canvas_size(image_size: int) -> int:
    """Choose the canvas size for real images whose short side is `image_size`, or 0 if they are too small."""
    return 0 if image_size < MIN_IMAGE_SIZE else int(2 ** np.clip(np.round(np.log2(image_size)), 5, 7))


def make_canvases(gray: np.ndarray, canvas_size: int, image_size: tuple[int, int] | None = None) -> Canvases:
    """Make canvases of grayscale images (n, height, width), which may be reduced from `image_size`."""
    pixels, boxes = np.empty((len(gray), canvas_size, canvas_size), np.uint8), np.zeros((len(gray), 4), np.float32)
    if canvas_size:
        (boxes[:, 0], boxes[:, 2]), (boxes[:, 1], boxes[:, 3]) = (_find_content(np.ptp(gray, axis)) for axis in (1, 2))
        for index, image in enumerate(gray):
            pixels[index] = (
                warp_image(image.astype(np.float32, "C"), make_box_transform(boxes[index]), canvas_size) + 0.5
            )
    return Canvases(
        pixels, boxes, (boxes[:, 2:] - boxes[:, :2]) * np.array(image_size or gray.shape[:0:-1], np.float32)
    )


def make_canvas(image: Image.Image, canvas_size: int) -> Canvases:
    gray = image.reduce(max(min(image.size) // (2 * canvas_size or 1), 1)).convert("L")
    return make_canvases(np.asarray(gray)[None], canvas_size, image.size)


def are_silhouettes(splits: Sequence[Canvases]) -> bool:
    """Test whether most images are objects on a flat background. If they are small, their outlines align by chance."""
    return bool(np.mean((np.concatenate([split.boxes for split in splits]) != (0, 0, 1, 1)).any(axis=1)) >= 0.5)


def make_box_transform(box: np.ndarray) -> np.ndarray:
    """Make the transform from the unit square to `box`."""
    left, top, right, bottom = box.tolist()
    return np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])


# The kernels here and in `copies.partial` use loops: each array expression or slice assignment adds to the time that
# the first audit spends compiling.
@jit_kernel(fastmath=True)
def _halve_image(image: np.ndarray) -> np.ndarray:
    half = np.empty((image.shape[0] // 2, image.shape[1] // 2), np.float32)
    for y in range(half.shape[0]):
        upper, lower, line = image[2 * y], image[2 * y + 1], half[y]
        for x in range(half.shape[1]):
            line[x] = np.float32(0.25) * (upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1])
    return half


@jit_kernel()
def _compute_steps(image: np.ndarray, transform: np.ndarray, size: int) -> tuple[float, float]:
    """Compute the distances in pixels between adjacent grid cells, along a row and along a column."""
    height, width = image.shape
    return (
        math.hypot(transform[0, 0] * width, transform[1, 0] * height) / size,
        math.hypot(transform[0, 1] * width, transform[1, 1] * height) / size,
    )


@jit_kernel()
def reduce_image(image: np.ndarray, transform: np.ndarray, size: int) -> np.ndarray:
    """Halve a float32 image while that loses nothing of what `warp_image` would sample, which is then faster."""
    while min(_compute_steps(image, transform, size)) >= _MAX_STEP and not (image.shape[0] | image.shape[1]) & 1:
        image = _halve_image(image)
    return image


@jit_kernel(fastmath=True, error_model="numpy")
def warp_image(image: np.ndarray, transform: np.ndarray, size: int) -> np.ndarray:
    """Sample a float32 image on a grid (size, size) that `transform` maps into it, averaging over each cell."""
    image = reduce_image(image, transform, size)
    height, width = image.shape
    x_step, y_step = _compute_steps(image, transform, size)
    x_taps, y_taps = max(int(x_step + 2 - _MAX_STEP), 1), max(int(y_step + 2 - _MAX_STEP), 1)
    xx, yx = np.float32(transform[0, 0] * width / size), np.float32(transform[1, 0] * height / size)
    xy, yy = transform[0, 1] * width / size, transform[1, 1] * height / size
    zero, max_x, max_y = np.float32(0), np.float32(width - 1), np.float32(height - 1)
    warped, weight = np.zeros((size, size), np.float32), np.float32(1 / (x_taps * y_taps))
    for y in range(size * y_taps):
        row, line = (y + 0.5) / y_taps, warped[y // y_taps]
        for tap in range(x_taps):
            x_origin = np.float32(xy * row + xx * (tap + 0.5) / x_taps + transform[0, 2] * width - 0.5)
            y_origin = np.float32(yy * row + yx * (tap + 0.5) / x_taps + transform[1, 2] * height - 0.5)
            for x in range(size):
                source_x = min(max(x_origin + xx * np.float32(x), zero), max_x)
                source_y = min(max(y_origin + yx * np.float32(x), zero), max_y)
                left, top = np.uint32(source_x), np.uint32(source_y)
                right, bottom = np.uint32(min(left + 1, width - 1)), np.uint32(min(top + 1, height - 1))
                x_weight, y_weight = source_x - np.float32(left), source_y - np.float32(top)
                upper = image[top, left] + x_weight * (image[top, right] - image[top, left])
                lower = image[bottom, left] + x_weight * (image[bottom, right] - image[bottom, left])
                line[x] += weight * (upper + y_weight * (lower - upper))
    return warped


def _find_content(ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each image's start and end of the lines that are not flat, as fractions, from the lines' `ranges`."""
    is_varying, line_count = ranges > _FLAT_RANGE * ranges.max(axis=1, keepdims=True), ranges.shape[1]
    starts, ends = is_varying.argmax(axis=1) / line_count, 1 - is_varying[:, ::-1].argmax(axis=1) / line_count
    is_trimmed = ends - starts > _MIN_CONTENT_FRACTION
    return np.where(is_trimmed, starts, 0), np.where(is_trimmed, ends, 1)
