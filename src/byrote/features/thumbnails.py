"""Square thumbnails of images, and of the crops that a model may have been trained on."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from byrote.data.images import (
    ANIMATED_KEY,
    Images,
    composite_on_white,
    fingerprint_image,
    fingerprint_pixels,
    is_grayscale,
)
from byrote.features.canvases import make_canvas, make_canvases
from byrote.runtime import process_group
from byrote.runtime.memory import reuse_freed_memory
from byrote.runtime.progress import Progress
from byrote.runtime.threads import map_in_threads

_MAX_CROP_COUNT = 9
_PIXELS_PER_TASK = 2**20
_MIN_BATCH_SIZE = 64
_EMPTY = np.empty(0, int)


class ThumbnailBatch(NamedTuple):
    """Thumbnails (b, image_size, image_size, 1 or 3) of consecutive images and their crops, or their features."""

    full_images: np.ndarray
    crops: np.ndarray  # also the uncropped variants without an alpha channel
    fingerprints: np.ndarray
    crop_source_rows: np.ndarray
    animated_rows: np.ndarray  # the rows of which only the first frame was read
    row_hashes: np.ndarray  # for features: hashes of the thumbnails that `full_images` were computed from
    canvas_pixels: np.ndarray
    canvas_boxes: np.ndarray
    canvas_sizes: np.ndarray


def find_median_size(images: Images) -> int:
    """Find the median length of the short side, from the headers of evenly spaced images."""
    rows = range(0, len(images), len(images) // 500 + 1)
    return int(np.median([min(images.size(row)) for row in rows]))


def generate_thumbnails(
    images: Images,
    image_size: int,
    canvas_size: int,
    crop_step: float | None,
    progress: Progress,
    stage: str,
    embed: Callable[[ThumbnailBatch], ThumbnailBatch] = lambda batch: batch,
) -> Iterator[ThumbnailBatch]:
    """Decode, downscale and release the images one at a time. With a `crop_step`, include their crops.

    Batches are distributed round-robin across ranks, and each rank applies `embed` to its own.
    """
    reuse_freed_memory()
    rows_per_task = max(min(_PIXELS_PER_TASK // math.prod(images.size(0)), 1024), 1)
    jobs = _split_range(range(len(images)), rows_per_task * math.ceil(_MIN_BATCH_SIZE / rows_per_task))

    def process_jobs(local_jobs: Sequence[range]) -> Iterator[ThumbnailBatch]:
        parts = map_in_threads(
            partial(_make_thumbnails, images, image_size, canvas_size, crop_step),
            (rows for job in local_jobs for rows in _split_range(job, rows_per_task)),
        )
        return (embed(_merge_batches(list(islice(parts, len(_split_range(job, rows_per_task)))))) for job in local_jobs)

    batches = process_group.map_across_ranks(jobs, process_jobs, f"to {images.ids[-1]!a}")
    for job, batch in zip(jobs, batches, strict=True):
        progress(stage, job.stop, len(images))
        yield ThumbnailBatch(*batch)


def _split_range(rows: range, step: int) -> list[range]:
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _merge_batches(parts: list[ThumbnailBatch]) -> ThumbnailBatch:
    channels = max(part.full_images.shape[3] for part in parts)
    converted = (
        [convert_channels(part.full_images, channels), convert_channels(part.crops, channels), *part[2:]]
        for part in parts
    )
    return ThumbnailBatch(*map(np.concatenate, zip(*converted, strict=True)))


def _make_thumbnails(
    images: Images, image_size: int, canvas_size: int, crop_step: float | None, rows: range
) -> ThumbnailBatch:
    block = images.read_block(slice(rows.start, rows.stop)) if images.read_block else None
    if block is not None and block.shape[1:] in ((image_size, image_size, 1), (image_size, image_size, 3)):
        return _wrap_thumbnail_block(block, canvas_size)
    full_images, fingerprints, crops, source_rows, animated_rows, canvases = [], [], [], [], [], []
    for row in rows:
        image = images.open(row)
        opaque = composite_on_white(image)
        fingerprints.append(fingerprint_image(opaque))
        full_images.append(resize_to_square(opaque, image_size))
        canvases.append(make_canvas(opaque, canvas_size))
        variants = _make_variants(image, opaque, image_size, crop_step) if crop_step else []
        crops += variants
        source_rows += [row] * len(variants)
        animated_rows += [row] * image.info.get(ANIMATED_KEY, False)
    thumbnails = stack_images(full_images + crops)
    hashes = np.array(fingerprints, np.uint64)
    return ThumbnailBatch(
        thumbnails[: len(rows)],
        thumbnails[len(rows) :],
        hashes,
        np.array(source_rows, int),
        np.array(animated_rows, int),
        _EMPTY,
        *map(np.concatenate, zip(*canvases, strict=True)),
    )


def _wrap_thumbnail_block(block: np.ndarray, canvas_size: int) -> ThumbnailBatch:
    is_gray = is_grayscale(block) if block.shape[3] == 3 else np.ones(len(block), bool)
    fingerprints = np.empty(len(block), np.uint64)
    fingerprints[is_gray] = fingerprint_pixels(block[is_gray, ..., 0])
    fingerprints[~is_gray] = fingerprint_pixels(block[~is_gray])
    block = block[..., :1] if is_gray.all() else block
    canvases = make_canvases(convert_channels(block, 1)[..., 0], canvas_size)
    return ThumbnailBatch(block, block[:0], fingerprints, _EMPTY, _EMPTY, _EMPTY, *canvases)


def resize_to_square(
    image: Image.Image, image_size: int, box: tuple[float, float, float, float] | None = None
) -> Image.Image:
    return image.resize((image_size, image_size), Image.Resampling.BICUBIC, box, reducing_gap=4)


def _make_variants(image: Image.Image, opaque: Image.Image, image_size: int, crop_step: float) -> list[Image.Image]:
    """Reproduce what training scripts do: remove the alpha channel, and crop a square along the long side."""
    sources = [opaque]
    if image.mode == "RGBA":
        sources.append(image.convert("RGB"))
        sources += [Image.alpha_composite(Image.new("RGBA", image.size, color), image) for color in ("black", "gray")]
    variants = [resize_to_square(source, image_size) for source in sources[1:]]
    short_side = min(image.size)
    excess = max(image.size) - short_side
    if excess > 0.04 * short_side:
        crop_count = min(2 * round(excess / short_side / crop_step / 2) + 1, _MAX_CROP_COUNT)
        for source in sources:
            source = source.reduce(max(short_side // (4 * image_size), 1))
            short_side = min(source.size)
            excess_x, excess_y = source.width - short_side, source.height - short_side
            for position in np.linspace(0, 1, crop_count) if crop_count > 1 else [0.5]:
                left, top = position * excess_x, position * excess_y
                variants.append(resize_to_square(source, image_size, (left, top, left + short_side, top + short_side)))
    return variants


def stack_images(images: list[Image.Image]) -> np.ndarray:
    """Stack images to (b, image_size, image_size, 3), or to one channel if all are grayscale."""
    if all(image.mode == "L" for image in images):
        return np.stack([np.asarray(image) for image in images])[..., None]
    return np.stack([np.asarray(image.convert("RGB")) for image in images])


def convert_channels(block: np.ndarray, channels: int) -> np.ndarray:
    if block.shape[3] == channels:
        return block
    if channels == 3:
        return block.repeat(3, axis=3)
    luma = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, to match its conversion to mode L
    return ((block @ luma + 0x8000) >> 16).astype(np.uint8)[..., None]
