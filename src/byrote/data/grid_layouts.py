"""Detection of a regular grid of tiles in an image: by its padding, its seams, or its similarity to real images."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, product
from typing import NamedTuple

import numpy as np
from PIL import Image

type Box = tuple[int, int, int, int]  # left, top, right, bottom

MIN_TILE_SIZE = 24
_MAX_PADDING = 32
_MAX_PADDING_STD = 8.0  # in gray levels; allows for JPEG ringing
_MAX_PROFILE_LINES = 256
_BLURRED_PADDINGS = (0, 2, 4)  # resizing a sheet blends thin padding with its tiles
_MIN_SEAM_RATIO = 1.3
_MIN_BLURRED_SEAM_RATIO = 1.9  # a wider seam more often contains an ordinary edge
_MIN_SINGLE_SEAM_RATIO = 2.5  # one seam is weak evidence: a photo may have a straight edge in its middle
_MIN_SEAM_GRADIENT = 4.0
_JPEG_BLOCK_SIZE = 8
MIN_TEMPLATE_CORRELATION = 0.4


class Axis(NamedTuple):
    """The division of one image axis into tiles. All lengths are in pixels."""

    length: int
    tile_count: int
    padding: int = 0
    border: int = 0

    @property
    def tile_size(self) -> float:
        return (self.length - 2 * self.border + self.padding) / self.tile_count - self.padding

    def iterate_spans(self) -> Iterator[tuple[int, int]]:
        extent = self.length - 2 * self.border + self.padding
        for index in range(self.tile_count):
            start, next_start = (self.border + offset * extent // self.tile_count for offset in (index, index + 1))
            yield start, next_start - self.padding

    def iterate_padding_lines(self) -> Iterator[int]:
        """Yield the indices of the lines outside the tiles or, without padding, of those next to a seam."""
        previous_stop = 0
        for start, stop in self.iterate_spans():
            yield from range(previous_stop, start) if self.padding or not start else (start - 1, start)
            previous_stop = stop
        yield from range(previous_stop, self.length)


@dataclass(frozen=True)
class TilePrior:
    """What the real images imply about a tile."""

    size: tuple[int, int]  # their median (width, height)
    template: np.ndarray | None = None  # their mean in grayscale at that size, if they resemble it


def find_tile_boxes(gray: np.ndarray, prior: TilePrior) -> list[Box]:
    """Find the tiles of a grayscale image (height, width).

    Returns:
        The boxes in reading order, without empty trailing cells. The list is empty if the image is not a grid.
    """
    tolerance = min(_MAX_PADDING_STD, float(_subsample_rows(gray).std()) / 4)
    if not tolerance:
        return []
    min_size = min(MIN_TILE_SIZE, *prior.size)

    def get_rank_key(layout: tuple[Axis, Axis]) -> tuple[bool, int, bool, int, int]:
        x, y = layout
        is_exact = x.tile_size.is_integer() and y.tile_size.is_integer()
        return (x.tile_size, y.tile_size) == prior.size, x.tile_count * y.tile_count, is_exact, x.padding, x.border

    layouts = [
        *_find_padded_layouts(gray, min_size, tolerance),
        *_find_seam_layouts(gray, min_size),
        *_find_template_layouts(gray, prior),
    ]
    checked_counts = set()
    for x, y in sorted(layouts, key=get_rank_key, reverse=True):
        if _has_plausible_shape(x, y, prior) and (x.tile_count, y.tile_count) not in checked_counts:
            checked_counts.add((x.tile_count, y.tile_count))
            if boxes := _list_occupied_boxes(gray, x, y, tolerance):
                return boxes
    return []


def correlate_with_template(tiles: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Compute the Pearson correlation of each of `tiles` (n, height, width) with `template`; 0 for a flat tile."""
    centered = (tiles - tiles.mean(axis=(1, 2), keepdims=True)).reshape(len(tiles), -1)
    direction = (template - template.mean()).ravel()
    return centered @ direction / (np.linalg.norm(centered, axis=1) * np.linalg.norm(direction) + 1e-9)


def _subsample_rows(gray: np.ndarray) -> np.ndarray:
    return gray[:: len(gray) // _MAX_PROFILE_LINES + 1].astype(np.float32)


def _list_boxes(x: Axis, y: Axis) -> list[Box]:
    return [
        (left, top, right, bottom) for (top, bottom), (left, right) in product(y.iterate_spans(), x.iterate_spans())
    ]


def _has_plausible_shape(x: Axis, y: Axis, prior: TilePrior) -> bool:
    aspect_ratio, real_ratio = x.tile_size / y.tile_size, prior.size[0] / prior.size[1]
    is_expected_ratio = any(abs(aspect_ratio / ratio - 1) < 0.05 for ratio in (1, real_ratio))
    if x.tile_count > 1 and y.tile_count > 1:
        return is_expected_ratio or 0.55 < aspect_ratio < 1.8
    # A single row or column has evidence on one axis only, so the entire image must not have a real image's shape.
    return is_expected_ratio and x.tile_count != y.tile_count and abs(x.length / y.length / real_ratio - 1) > 0.2


def _list_occupied_boxes(gray: np.ndarray, x: Axis, y: Axis, tolerance: float) -> list[Box]:
    """List the boxes up to the last nonempty one, or none if too many are flat, as around one object."""
    boxes = _list_boxes(x, y)
    margin = int(min(x.tile_size, y.tile_size)) // 8
    deviations = np.array(
        [
            gray[top + margin : bottom - margin, left + margin : right - margin].std()
            for left, top, right, bottom in boxes
        ]
    )
    tile_count = len(np.trim_zeros(deviations > tolerance / 4, "b"))
    has_content = deviations[:tile_count] > tolerance
    is_filled = tile_count > max(x.tile_count * (y.tile_count - 1), 1) and has_content.mean() > 0.75
    return boxes[:tile_count] if is_filled else []


def _find_padded_layouts(gray: np.ndarray, min_size: int, tolerance: float) -> Iterator[tuple[Axis, Axis]]:
    """Find the layouts whose padding lines are all uniform and of one gray level."""
    profiles = [_subsample_rows(view) for view in (gray, gray.T)]
    x_levels, y_levels = (
        np.where(lines.std(axis=0) <= tolerance, lines.mean(axis=0), -1).tolist() for lines in profiles
    )

    def find_axes(levels: list[float], padding: int, border: int) -> Iterator[tuple[Axis, set[float]]]:
        for tile_count in range(1, (len(levels) - 2 * border + padding) // (max(min_size, 2 * padding) + padding) + 1):
            axis = Axis(len(levels), tile_count, padding, border)
            if all(levels[line] >= 0 for line in axis.iterate_padding_lines()):
                yield axis, {levels[line] for line in axis.iterate_padding_lines()}

    if max(x_levels + y_levels) < 0:
        return
    for padding in range(_MAX_PADDING + 1):
        for border in {0, padding}:
            pairs = product(find_axes(x_levels, padding, border), find_axes(y_levels, padding, border))
            for (x, x_padding), (y, y_padding) in pairs:
                if (levels := x_padding | y_padding) and max(levels) - min(levels) <= 2 * tolerance:
                    yield x, y


def _find_seam_layouts(gray: np.ndarray, min_size: int) -> Iterator[tuple[Axis, Axis]]:
    """Find the layouts in which over three quarters of the pairs of adjacent tiles are discontinuous."""

    def find_axes(profile: _GradientProfile, padding: int) -> Iterator[Axis]:
        length = len(profile.gradients) + 1
        for tile_count in range(1, length // max(min_size, 6 * padding) + 1):
            axis = Axis(length, tile_count, padding, padding)
            weak_seams = (True for ratio in profile.iterate_seam_ratios(axis) if ratio <= _MIN_SEAM_RATIO)
            # In a single row, one pair of similar neighbors among many must not hide the grid.
            if not any(islice(weak_seams, (tile_count + 1) // 5, None)):
                yield axis

    def list_ratios(view: np.ndarray, axis: Axis, other_axis: Axis) -> list[float]:
        profiles = (_GradientProfile(view[start:stop]) for start, stop in other_axis.iterate_spans())
        return [ratio for profile in profiles for ratio in profile.iterate_seam_ratios(axis)]

    x_profile, y_profile = _GradientProfile(gray), _GradientProfile(gray.T)
    found_counts = {(1, 1)}
    for padding in _BLURRED_PADDINGS:
        min_ratio = _MIN_BLURRED_SEAM_RATIO if padding else _MIN_SEAM_RATIO
        for x, y in product(find_axes(x_profile, padding), find_axes(y_profile, padding)):
            if (x.tile_count, y.tile_count) not in found_counts:
                ratios = np.array(list_ratios(gray, x, y) + list_ratios(gray.T, y, x))
                if (ratios > (min_ratio if len(ratios) > 1 else _MIN_SINGLE_SEAM_RATIO)).mean() > 0.75:
                    found_counts.add((x.tile_count, y.tile_count))
                    yield x, y


class _GradientProfile:
    """The mean absolute difference between each pair of adjacent columns of a grayscale image."""

    def __init__(self, gray: np.ndarray) -> None:
        gradients = np.abs(np.diff(_subsample_rows(gray))).mean(axis=0).astype(float)
        self.gradients: list[float] = gradients.tolist()
        self._cumulative_powers: list[list[float]] = [[0, *(gradients**power).cumsum().tolist()] for power in (2, 3)]

    def iterate_seam_ratios(self, axis: Axis) -> Iterator[float]:
        """Yield each seam's gradient, relative to the typical edge inside its two tiles."""
        margin = 1 if axis.padding else 0
        for (left, left_stop), (right, right_stop) in pairwise(axis.iterate_spans()):
            seam_start, seam_stop = left_stop - 1 - margin, right + margin
            squares, cubes = (
                sums[seam_start] - sums[left + margin] + sums[right_stop - 1 - margin] - sums[seam_stop]
                for sums in self._cumulative_powers
            )
            # Weighting by the squared gradient ignores the flat runs of an image upscaled by nearest neighbor.
            baseline = max(cubes / max(squares, 1), _MIN_SEAM_GRADIENT)
            # Strong JPEG compression leaves a seam at every block boundary, inside the tiles too.
            lines = range(
                left + margin + -(left + margin + 1) % _JPEG_BLOCK_SIZE, right_stop - 1 - margin, _JPEG_BLOCK_SIZE
            )
            inner_gradients = [self.gradients[line] for line in lines if not seam_start <= line < seam_stop]
            if 0 < len(inner_gradients) < len(lines):
                baseline = max(baseline, 1.2 * sum(inner_gradients) / len(inner_gradients))
            yield max(self.gradients[seam_start:seam_stop]) / baseline


def _find_template_layouts(gray: np.ndarray, prior: TilePrior) -> Iterator[tuple[Axis, Axis]]:
    """Find the layouts whose tiles have the real images' size and resemble their mean.

    Centered objects on a shared background, as in Fashion-MNIST, need have neither padding nor seams.
    """
    if prior.template is None:
        return
    thumbnail = np.asarray(Image.fromarray(gray).resize(prior.size))
    whole_correlation = correlate_with_template(thumbnail[None], prior.template)[0]
    for padding in range(_MAX_PADDING + 1):
        for border in {0, padding}:
            x, y = (
                Axis(length, max((length - 2 * border + padding) // (size + padding), 1), padding, border)
                for length, size in zip(gray.shape[::-1], prior.size, strict=True)
            )
            if (x.tile_size, y.tile_size) == prior.size and x.tile_count * y.tile_count > 1:
                tiles = np.stack([gray[top:bottom, left:right] for left, top, right, bottom in _list_boxes(x, y)])
                # The fewer the tiles, the likelier that parts of one object resemble the template.
                threshold = max(MIN_TEMPLATE_CORRELATION * (1 + 1 / len(tiles)), whole_correlation)
                if np.median(correlate_with_template(tiles, prior.template)) > threshold:
                    yield x, y
