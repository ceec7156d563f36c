"""Feature spaces for images: contrast-normalized thumbnails, or DINOv2 features."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from byrote.data.images import Images, encode_data_uri
from byrote.data.samples import CAPTION_FIELDS, EncodedSamples, Note, fingerprint_rows
from byrote.features import dinov2
from byrote.features.augmentation import MIN_SHIFTABLE_SIZE, PixelAugmenter, make_degraded_copies
from byrote.features.canvases import Canvases, choose_canvas_size
from byrote.features.comparison import Comparison, FeatureSpace, ImageFormat
from byrote.features.contrast import normalize_contrast
from byrote.features.parts import Parts
from byrote.features.previews import Pair, PairPreview
from byrote.features.thumbnails import (
    ThumbnailBatch,
    convert_channels,
    find_median_size,
    generate_thumbnails,
    resize_to_square,
    stack_images,
)
from byrote.runtime import process_group
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.progress import Progress
from byrote.runtime.spool import RowBuffer
from byrote.runtime.threads import map_in_threads

_MAX_THUMBNAIL_SIZE = 32
_PIXEL_CROP_STEP, _DINOV2_CROP_STEP = 0.125, 0.25  # stride of square crops, relative to the short side
type EncodedImages = tuple[EncodedSamples, Canvases]


@dataclass(frozen=True)
class _Embedding:
    space: FeatureSpace
    format: ImageFormat
    encode: Callable[[np.ndarray], np.ndarray]  # thumbnails (b, image_size, image_size, channels) to rows
    # Hashes the thumbnails, for an `encode` whose rounding errors are not reproducible.
    hash_thumbnails: Callable[[np.ndarray], np.ndarray] | None = None

    def __call__(self, batch: ThumbnailBatch) -> ThumbnailBatch:
        rows = self.encode(np.concatenate([batch.full_images, batch.crops]))
        full_images, crops = np.split(rows, [len(batch.full_images)])
        row_hashes = self.hash_thumbnails(batch.full_images) if self.hash_thumbnails else batch.row_hashes
        return batch._replace(full_images=full_images, crops=crops, row_hashes=row_hashes)

    def encode_images(self, images: Images, crop_step: float | None, progress: Progress) -> EncodedImages:
        return _concatenate_batches(images, _read_thumbnails(images, self.format, crop_step, progress, self))


def compare_images(sets: Sequence[Images], use_dinov2: bool, progress: Progress) -> Comparison:
    sizes = list(map(find_median_size, sets))
    canvas_size = choose_canvas_size(min(sizes[:-1]))
    crop_steps = [*[_DINOV2_CROP_STEP if use_dinov2 else _PIXEL_CROP_STEP] * len(sets[:-1]), None]
    if use_dinov2:
        embedding = _build_embedding(ImageFormat("dinov2", dinov2.IMAGE_SIZE, 3, canvas_size))
        encoded = list(map(partial(embedding.encode_images, progress=progress), sets, crop_steps))
    else:
        # Compare at a resolution and a channel count that both the real and the generated images have.
        image_format = ImageFormat("pixels", min(_MAX_THUMBNAIL_SIZE, *sizes), 3, canvas_size)
        readers = (
            _read_thumbnails(images, image_format, step, progress)
            for images, step in zip(sets, crop_steps, strict=True)
        )
        has_color, batches = zip(*map(_detect_color, readers), strict=True)
        embedding = _build_embedding(replace(image_format, channels=3 if has_color[-1] and any(has_color[:-1]) else 1))
        encoded = [
            _concatenate_batches(images, map(embedding, reader)) for images, reader in zip(sets, batches, strict=True)
        ]
    return _assemble_comparison(embedding, encoded, sets[0], sets[-1], progress)


def restore_comparison(image_format: ImageFormat, real: Sequence[EncodedImages], progress: Progress) -> Comparison:
    """Restore a comparison from encoded real images. It has no previews or positive controls, and no samples yet."""
    return _assemble_comparison(_build_embedding(image_format), [*real, real[0]], None, None, progress)


def _assemble_comparison(
    embedding: _Embedding,
    encoded: Sequence[EncodedImages],
    train: Images | None,
    generated: Images | None,
    progress: Progress,
) -> Comparison:
    def replace_generated(samples: Images) -> Comparison:
        sets = [*encoded[:-1], embedding.encode_images(samples, None, progress)]
        return _assemble_comparison(embedding, sets, train, samples, progress)

    comparison = Comparison(
        embedding.space,
        [samples for samples, _ in encoded],
        [hash_bytes(samples.fingerprints.tobytes()) for samples, _ in encoded],
        replace_generated=replace_generated,
        parts=Parts(canvases=[canvases for _, canvases in encoded if embedding.format.canvas_size]),
        image_format=embedding.format,
    )
    if train is None or generated is None:
        return comparison
    space = replace(
        embedding.space,
        make_positive_controls=lambda rows: process_group.run_on_rank_zero(
            lambda: _make_positive_controls(embedding, train, rows)
        ),
    )
    return replace(comparison, space=space, make_preview=partial(_make_preview, generated, train))


def _make_positive_controls(embedding: _Embedding, train: Images, rows: np.ndarray) -> np.ndarray:
    copies = chain.from_iterable(map_in_threads(lambda row: make_degraded_copies(train.open(row)), rows.tolist()))
    thumbnails = [resize_to_square(image, embedding.format.image_size) for image in copies]
    return embedding.encode(stack_images(thumbnails)).reshape(len(rows), len(thumbnails) // len(rows), -1)


def _build_embedding(image_format: ImageFormat) -> _Embedding:
    if image_format.space_name == "dinov2":
        return _build_dinov2_embedding(image_format)
    image_size, channels = image_format.image_size, image_format.channels
    augmentations = "flipped, turned, shifted and cropped" if image_size >= MIN_SHIFTABLE_SIZE else "flipped and turned"
    mode = "color" if channels == 3 else "grayscale"
    description = f"{image_size} x {image_size} contrast-normalized {mode} thumbnails, also {augmentations}"
    space = FeatureSpace("pixels", description, True, PixelAugmenter(image_size, channels))
    return _Embedding(space, image_format, lambda block: normalize_contrast(convert_channels(block, channels)))


def _detect_color(batches: Iterator[ThumbnailBatch]) -> tuple[bool, Iterator[ThumbnailBatch]]:
    """Return whether any batch has color, and an iterator over all batches. Reads only up to the first color batch."""
    buffered: deque[ThumbnailBatch] = deque()
    for batch in batches:
        buffered.append(batch)
        if batch.full_images.shape[3] == 3:
            break
    return buffered[-1].full_images.shape[3] == 3, chain((buffered.popleft() for _ in range(len(buffered))), batches)


def _build_dinov2_embedding(image_format: ImageFormat) -> _Embedding:
    encoder = dinov2.Dinov2()

    def encode(block: np.ndarray) -> np.ndarray:
        features = encoder(np.concatenate([block, block[:, :, ::-1]]))
        return (features[: len(block)] + features[len(block) :]) / 2

    def hash_thumbnails(block: np.ndarray) -> np.ndarray:
        return np.minimum(*(fingerprint_rows(convert_channels(view, 3)) for view in (block, block[:, :, ::-1])))

    space = FeatureSpace("dinov2", f"{dinov2.MODEL} features, averaged over an image and its horizontal flip", True)
    return _Embedding(space, image_format, encode, hash_thumbnails)


def _read_thumbnails(
    images: Images, image_format: ImageFormat, crop_step: float | None, progress: Progress, *embed: _Embedding
) -> Iterator[ThumbnailBatch]:
    sizes = image_format.image_size, image_format.canvas_size
    return generate_thumbnails(images, *sizes, crop_step, progress, f"Reading {images.source}", *embed)


def _concatenate_batches(images: Images, batches: Iterator[ThumbnailBatch]) -> EncodedImages:
    buffers = [RowBuffer() for _ in ThumbnailBatch._fields]
    for batch in batches:
        for buffer, block in zip(buffers, batch, strict=True):
            buffer.extend(block)
    combined = ThumbnailBatch(*(buffer.to_array() for buffer in buffers))
    if animated_names := tuple(str(images.ids[row]) for row in combined.animated_rows.tolist()):
        images.notes.append(Note("Only the first frame was compared", animated_names))
    row_hashes = combined.row_hashes if len(combined.row_hashes) else None
    encoded = EncodedSamples(
        combined.full_images, combined.fingerprints, combined.crops, combined.crop_source_rows, row_hashes=row_hashes
    )
    return encoded, Canvases(combined.canvas_pixels, combined.canvas_boxes, combined.canvas_sizes)


def _make_preview(generated: Images, train: Images, pair: Pair) -> PairPreview:
    items = (generated, int(pair.generated)), (train, int(pair.train))
    uris = [encode_data_uri(samples.open(row)) for samples, row in items]
    return PairPreview(pair, pictures=uris, captions=[_get_caption(samples, row) for samples, row in items])


def _get_caption(images: Images, row: int) -> str:
    captions = (images.fields[name][row] for name in CAPTION_FIELDS if name in images.fields)
    return next((caption.strip()[:300] for caption in captions if isinstance(caption, str)), "")
