"""Splitting of contact sheets, which are grids of samples saved as one image, into their tiles."""

from functools import lru_cache

import numpy as np
from PIL import Image

from byrote.data.grid_layouts import (
    MIN_TEMPLATE_CORRELATION,
    MIN_TILE_SIZE,
    Box,
    TilePrior,
    correlate_with_template,
    find_tile_boxes,
)
from byrote.data.images import Images, composite_on_white, normalize_image
from byrote.data.samples import LazyField, Note
from byrote.runtime.threads import get_thread_count, map_in_threads

_INSPECTED_REAL_COUNT = 32
_MAX_REAL_GRID_FRACTION = 0.1
_MAX_CHANCE_TILE_COUNT, _MAX_CHANCE_FRACTION = 4, 0.02  # an ordinary image rarely resembles a grid of so few tiles
_MIN_RESIZED_SHEET_SIZE = 128  # a smaller sheet must be larger than a real image
_MAX_TEMPLATE_SIZE = 128


def split_contact_sheets(samples: Images, real: Images) -> Images:
    """Replace each contact sheet by its tiles, in reading order.

    Args:
        samples: The generated images.
        real: The training images. If they are grids themselves, nothing is split.

    Returns:
        `samples` itself if it has no sheet. Otherwise, lazily decoded images in which tile 5 (zero-based) of
        "0003.png" has the id "0003.png#5" and that image's fields. Other images keep their ids, as strings.

    Raises:
        InputError: An image cannot be decoded.

    Example:
        `split_contact_sheets(read_samples("grids", "generated"), read_samples("photos", "train"))`
    """
    real_rows = range(0, len(real), len(real) // _INSPECTED_REAL_COUNT + 1)
    width, height = np.median([real.size(row) for row in real_rows], axis=0).astype(int).tolist()
    min_long_side = max(2 * MIN_TILE_SIZE, min(max(width, height) + 1, _MIN_RESIZED_SHEET_SIZE))
    candidate_rows = [row for row in range(len(samples)) if max(samples.size(row)) >= min_long_side]
    if not candidate_rows:
        return samples
    prior = _estimate_tile_prior(real, real_rows, (width, height))
    boxes_by_row = _find_sheets(samples, candidate_rows, prior)
    if not boxes_by_row or len(_find_sheets(real, list(real_rows), prior)) > _MAX_REAL_GRID_FRACTION * len(real_rows):
        return samples
    return _expand_sheets(samples, boxes_by_row)


def _open_grayscale(images: Images, row: int) -> Image.Image:
    return composite_on_white(images.open(row)).convert("L")


def _estimate_tile_prior(real: Images, rows: range, size: tuple[int, int]) -> TilePrior:
    # The mean of a few images resembles each of them, whatever they show.
    if max(size) > _MAX_TEMPLATE_SIZE or len(rows) < _INSPECTED_REAL_COUNT // 2:
        return TilePrior(size)
    pixels = np.stack([np.asarray(_open_grayscale(real, row).resize(size)) for row in rows])
    template = pixels.mean(axis=0)
    is_typical = np.median(correlate_with_template(pixels, template)) > 1.25 * MIN_TEMPLATE_CORRELATION
    return TilePrior(size, template if is_typical else None)


def _find_sheets(images: Images, rows: list[int], prior: TilePrior) -> dict[int, list[Box]]:
    results = map_in_threads(lambda row: find_tile_boxes(np.asarray(_open_grayscale(images, row)), prior), rows)
    boxes_by_row = {row: boxes for row, boxes in zip(rows, results, strict=True) if boxes}
    large_grids = {row: boxes for row, boxes in boxes_by_row.items() if len(boxes) > _MAX_CHANCE_TILE_COUNT}
    return large_grids if len(boxes_by_row) - len(large_grids) < _MAX_CHANCE_FRACTION * len(rows) else boxes_by_row


def _expand_sheets(samples: Images, boxes_by_row: dict[int, list[Box]]) -> Images:
    items: list[tuple[int, Box | None]] = []
    ids = []
    for row, item_id in enumerate(samples.ids):
        boxes = boxes_by_row.get(row)
        items += [(row, box) for box in boxes] if boxes else [(row, None)]
        ids += [f"{item_id}#{index}" for index in range(len(boxes))] if boxes else [str(item_id)]
    open_sheet = lru_cache(get_thread_count() + 1)(samples.open)

    def open_item(index: int) -> Image.Image:
        row, box = items[index]
        return normalize_image(open_sheet(row).crop(box), samples.source) if box else samples.open(row)

    def get_size(index: int) -> tuple[int, int]:
        row, box = items[index]
        return (box[2] - box[0], box[3] - box[1]) if box else samples.size(row)

    def repeat_field(name: str) -> LazyField:
        return LazyField(len(items), lambda index: samples.fields[name][items[index][0]])

    note = Note(
        f"Contact sheets were split into tiles (sheets: {len(boxes_by_row):,}, "
        f"tiles: {sum(map(len, boxes_by_row.values())):,})",
        tuple(str(samples.ids[row]) for row in boxes_by_row),
    )
    return Images(
        source=samples.source,
        ids=ids,
        fields={name: repeat_field(name) for name in samples.fields},
        notes=[*samples.notes, note],
        open=open_item,
        size=get_size,
    )
