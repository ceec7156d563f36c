"""Retrieval by whitened windows of a canvas. It needs no keypoints, so it works on small and on blurred images."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from byrote.copies.partial.alignment import sample_whitened
from byrote.features.canvases import reduce_image
from byrote.runtime.jit import jit_kernel

_CROP_SCALES = (0.85, 0.72, 0.6, 0.5)
_CROP_STRIDE = 1 / 7  # of a window's side
_MAX_WINDOW_COUNT = 1_500_000  # in the whole pool; a larger pool omits the smallest windows
_DISC_SCALE, _ANGLE_COUNT = 0.7, 24
_SOURCE_SIZE = 32
_MIN_ENERGY = 1e-6
_MIRROR = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
_WHOLE = np.eye(3)[None]


class WindowSearch(NamedTuple):
    """Every query window is compared with every item window. A window is a transform from the unit square."""

    name: str
    query_windows: np.ndarray
    item_windows: np.ndarray
    mask: np.ndarray  # (size, size): the cells of the descriptor
    is_exact: bool = False  # a pair of windows needs no refinement, which a different center could mislead


def list_window_searches(row_count: int) -> list[WindowSearch]:
    crops = [np.eye(3)]
    for scale in _CROP_SCALES:
        offsets = np.linspace(0, 1 - scale, round((1 - scale) / (scale * _CROP_STRIDE)) + 1)
        if (len(crops) + len(offsets) ** 2) * row_count <= _MAX_WINDOW_COUNT:
            crops += [np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]]) for y, x in product(offsets, repeat=2)]
    quarter_turns, discs = _make_rotations(4, 1), _make_rotations(_ANGLE_COUNT, _DISC_SCALE)
    frame = np.pad(np.zeros((12, 12), bool), 2, constant_values=True)
    return [
        WindowSearch("whole", _add_mirrors(quarter_turns), _WHOLE, np.ones((14, 14), bool)),
        WindowSearch("frame", _add_mirrors(_WHOLE), _WHOLE, frame, is_exact=True),
        WindowSearch("crop", _add_mirrors(_WHOLE), np.array(crops), np.ones((8, 8), bool)),
        WindowSearch("paste", _add_mirrors(np.array(crops)), _WHOLE, np.ones((8, 8), bool)),
        WindowSearch("rotation", discs, discs[:1], np.ones((10, 10), bool)),
    ]


def _add_mirrors(windows: np.ndarray) -> np.ndarray:
    return np.concatenate([windows, windows @ _MIRROR])


def _make_rotations(count: int, scale: float) -> np.ndarray:
    angles = 2 * np.pi * np.arange(count) / count
    cosines, sines = scale * np.cos(angles), scale * np.sin(angles)
    return np.array(
        [[[c, -s, (1 - c + s) / 2], [s, c, (1 - c - s) / 2], [0, 0, 1]] for c, s in zip(cosines, sines, strict=True)]
    )


def describe_windows(canvases: np.ndarray, searches: list[WindowSearch], are_queries: bool) -> Iterator[np.ndarray]:
    """Yield, for each search, byte descriptors (canvases, windows, cells) that all have the same norm."""
    factor = canvases.shape[1] // _SOURCE_SIZE
    small = canvases.reshape(len(canvases), _SOURCE_SIZE, factor, _SOURCE_SIZE, factor).mean((2, 4), np.float32)
    for search in searches:
        windows = search.query_windows if are_queries else search.item_windows
        yield _describe(small, windows, len(search.mask), np.flatnonzero(search.mask))


def find_best_window_pair(search: WindowSearch, query: np.ndarray, items: np.ndarray) -> tuple[int, np.ndarray]:
    """Return which of `items` (rows, windows, cells) is nearest to `query` (windows, cells), and the transform."""
    similarities = (items.astype(np.float32) - 128) @ (query.T.astype(np.float32) - 128)
    row, item_window, query_window = np.unravel_index(similarities.argmax(), similarities.shape)
    return int(row), search.item_windows[item_window] @ np.linalg.inv(search.query_windows[query_window])


@jit_kernel(fastmath=True)
def _describe(canvases: np.ndarray, windows: np.ndarray, size: int, cells: np.ndarray) -> np.ndarray:
    descriptors = np.empty((len(canvases), len(windows), len(cells)), np.uint8)
    for index in range(len(canvases)):
        canvas = reduce_image(canvases[index], windows[len(windows) - 1], size)  # the last window is the smallest
        for window in range(len(windows)):
            values, energy = sample_whitened(canvas, windows[window], size, 1.0).ravel(), 0.0
            for cell in cells:
                energy += values[cell] * values[cell] / len(cells)
            gain = 36 / np.sqrt(max(energy, _MIN_ENERGY))
            for column in range(len(cells)):
                # At the origin, a flat window would be nearer to every query than most unrelated windows are.
                value = gain * values[cells[column]] if energy > _MIN_ENERGY else 36.0
                descriptors[index, window, column] = min(max(128.5 + value, 0.0), 255.0)
    return descriptors
