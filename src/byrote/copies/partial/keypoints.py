"""Retrieval by RootSIFT keypoints (Arandjelović and Zisserman, 2012) in an inverted file, and RANSAC alignment."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from byrote.runtime.jit import jit_kernel, make_read_only
from byrote.runtime.spool import concatenate_blocks, iterate_blocks
from byrote.runtime.threads import map_in_threads

_MAX_KEYPOINT_COUNT = 200
_LIST_LENGTH, _MAX_LIST_COUNT, _PROBE_COUNT = 200, 2**15, 3
_NEIGHBOR_COUNT = 4
_NORM = 512
_MAX_DISTANCE = 0.6 * _NORM  # of a neighbor that votes
_MAX_DISTANCE_RATIO = 0.85  # of the nearest to the second nearest descriptor
_MIN_INLIER_COUNT = 4
# Mirroring a patch reverses the rows of its 4 x 4 grid and the direction of its 8 orientation bins.
_MIRRORED_ORDER = np.arange(128).reshape(4, 4, 8)[::-1][:, :, -np.arange(8)].ravel()


class Keypoints(NamedTuple):
    positions: np.ndarray  # (k, 2) in the canvas
    descriptors: np.ndarray  # (k, 128) uint8


class InvertedFile(NamedTuple):
    """The keypoints of a pool. Descriptors are stored by their nearest codeword, and positions by row."""

    cells: np.ndarray  # the coarse level of the codebook
    cell_offsets: np.ndarray
    codewords: np.ndarray  # sorted by their nearest cell
    list_offsets: np.ndarray
    descriptors: np.ndarray
    descriptor_rows: np.ndarray
    row_offsets: np.ndarray
    positions: np.ndarray
    descriptor_indices: np.ndarray  # of each position

    def get_keypoints(self, row: int) -> Keypoints:
        rows = slice(self.row_offsets[row], self.row_offsets[row + 1])
        return Keypoints(self.positions[rows], self.descriptors[self.descriptor_indices[rows]])


def _restore_aspect(canvas_size: int, content_size: np.ndarray) -> np.ndarray:
    stretch = np.sqrt(np.clip(content_size[0] / content_size[1], 0.5, 2))
    return np.round(canvas_size * np.array([stretch, 1 / stretch]))


def detect_keypoints(canvas: np.ndarray, content_size: np.ndarray) -> Keypoints:
    size = _restore_aspect(len(canvas), content_size)
    image = cv2.resize(canvas, size.astype(int).tolist(), interpolation=cv2.INTER_CUBIC)
    points, descriptors = cv2.SIFT.create(_MAX_KEYPOINT_COUNT, contrastThreshold=0.01).detectAndCompute(image, None)
    if not points:
        return Keypoints(np.empty((0, 2), np.float32), np.empty((0, 128), np.uint8))
    roots = _NORM * np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1))
    positions = (np.array([point.pt for point in points]) + 0.25) / size
    return Keypoints(positions.astype(np.float32), roots.clip(0, 255).astype(np.uint8))


def build_inverted_file(keypoints: Keypoints, counts: np.ndarray) -> InvertedFile:
    """Index the concatenated `keypoints` of rows that have `counts` each."""
    row_offsets = np.cumulative_sum(counts, include_initial=True)
    list_count = int(np.clip(row_offsets[-1] // _LIST_LENGTH, 1, _MAX_LIST_COUNT))
    codewords = np.zeros((1, 128), np.uint8)
    if list_count > 1:
        codewords = keypoints.descriptors[np.random.default_rng(0).choice(row_offsets[-1], list_count, replace=False)]
    cells = np.unique(codewords[: math.isqrt(list_count)], axis=0)
    cell_ids = _compute_squared_distances(codewords, cells).argmin(axis=1)
    codebook = cells, _compute_offsets(cell_ids, len(cells)), codewords[np.argsort(cell_ids, kind="stable")]
    blocks = map_in_threads(lambda block: _find_lists(block, *codebook, 1), iterate_blocks(keypoints.descriptors))
    lists = np.concatenate(list(blocks))[:, 0]
    order = np.argsort(lists, kind="stable")
    return InvertedFile(
        *codebook,
        _compute_offsets(lists, list_count),
        concatenate_blocks(iterate_blocks(keypoints.descriptors, order)),
        np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order],
        row_offsets,
        keypoints.positions,
        np.argsort(order).astype(np.int32),
    )


def _compute_offsets(ids: np.ndarray, count: int) -> np.ndarray:
    return np.cumulative_sum(np.bincount(ids, minlength=count), include_initial=True)


def _find_lists(
    descriptors: np.ndarray, cells: np.ndarray, cell_offsets: np.ndarray, codewords: np.ndarray, count: int
) -> np.ndarray:
    """Find, for each descriptor, the nearest codeword in each of its `count` nearest cells."""
    lists = np.empty((len(descriptors), min(count, len(cells))), np.int64)
    _fill_lists(*map(make_read_only, (descriptors, cells, cell_offsets, codewords)), lists)
    return lists


def vote_for_rows(
    pool: InvertedFile, query: Keypoints, item_of_row: np.ndarray, excluded_item: int
) -> list[tuple[float, int, bool]]:
    """List (votes, row, whether the query is mirrored) for each row near to one of the query's descriptors."""
    votes, entries = [], tuple(map(make_read_only, (pool.list_offsets, pool.descriptors, pool.descriptor_rows)))
    for is_mirrored in (False, True):
        descriptors = np.ascontiguousarray(query.descriptors[:, _MIRRORED_ORDER] if is_mirrored else query.descriptors)
        lists = _find_lists(descriptors, pool.cells, pool.cell_offsets, pool.codewords, _PROBE_COUNT)
        rows = np.full((len(descriptors), _NEIGHBOR_COUNT), -1)
        distances = np.full(rows.shape, _MAX_DISTANCE**2)
        _scan_lists(make_read_only(descriptors), lists, entries, item_of_row, excluded_item, rows, distances)
        voted_rows, indices = np.unique(rows[rows >= 0], return_inverse=True)
        totals = np.bincount(indices, (1 - np.sqrt(distances[rows >= 0]) / _MAX_DISTANCE) ** 2)
        votes += [(total, row, is_mirrored) for total, row in zip(totals.tolist(), voted_rows.tolist(), strict=True)]
    return votes


def fit_transform(
    query: Keypoints, item: Keypoints, content_sizes: tuple[np.ndarray, np.ndarray], is_mirrored: bool
) -> np.ndarray | None:
    """Fit a similarity between the two images, as a transform between their canvases."""
    if min(len(query.positions), len(item.positions)) < _MIN_INLIER_COUNT:
        return None
    query_scale, item_scale = (_restore_aspect(128, size) for size in content_sizes)
    query_scale[0] *= -1 if is_mirrored else 1
    descriptors = query.descriptors[:, _MIRRORED_ORDER] if is_mirrored else query.descriptors
    distances = _compute_squared_distances(descriptors, item.descriptors)
    nearest, second = np.partition(distances, 1, axis=1)[:, :2].T
    is_distinct = nearest < _MAX_DISTANCE_RATIO**2 * second
    matches = distances.argmin(axis=1)[is_distinct]
    if len(matches) < _MIN_INLIER_COUNT:
        return None
    similarity, is_inlier = cv2.estimateAffinePartial2D(
        query.positions[is_distinct] * query_scale, item.positions[matches] * item_scale, None, cv2.RANSAC, 4, 500
    )
    if similarity is None or len(set(matches[is_inlier[:, 0] > 0].tolist())) < _MIN_INLIER_COUNT:
        return None
    return np.vstack([similarity * [*query_scale, 1] / item_scale[:, None], [0, 0, 1]])


def _compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The integer terms are below 2^24, so float32 is exact on every machine."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    return np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1) - 2 * first @ second.T


@jit_kernel(inline="always")
def _compute_squared_distance(first: np.ndarray, second: np.ndarray) -> np.int32:
    total = np.int32(0)
    for axis in range(len(first)):
        difference = np.int16(np.int16(first[axis]) - np.int16(second[axis]))
        total = np.int32(total + np.int32(np.int32(difference) * np.int32(difference)))
    return total


@jit_kernel()
def _fill_lists(
    descriptors: np.ndarray, cells: np.ndarray, cell_offsets: np.ndarray, codewords: np.ndarray, lists: np.ndarray
) -> None:
    distances = np.empty(len(cells))
    for index in range(len(descriptors)):
        descriptor = descriptors[index]
        for cell in range(len(cells)):
            distances[cell] = _compute_squared_distance(descriptor, cells[cell])
        for probe in range(lists.shape[1]):
            nearest_cell, nearest_distance = 0, np.inf
            for cell in range(len(cells)):
                nearest_cell = cell if distances[cell] < distances[nearest_cell] else nearest_cell
            distances[nearest_cell] = np.inf
            for codeword in range(cell_offsets[nearest_cell], cell_offsets[nearest_cell + 1]):
                distance = float(_compute_squared_distance(descriptor, codewords[codeword]))
                if distance < nearest_distance:
                    lists[index, probe], nearest_distance = codeword, distance


@jit_kernel()
def _scan_lists(
    queries: np.ndarray,
    lists: np.ndarray,
    entries: tuple,
    item_of_row: np.ndarray,
    excluded_item: int,
    rows: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Fill `rows` with each query's nearest distinct rows in its `lists`, and `distances` with the squared ones."""
    list_offsets, descriptors, descriptor_rows = entries
    for query in range(len(queries)):
        descriptor, farthest = queries[query], 0
        for codeword in lists[query]:
            for entry in range(list_offsets[codeword], list_offsets[codeword + 1]):
                total, row = _compute_squared_distance(descriptor, descriptors[entry]), descriptor_rows[entry]
                if total >= distances[query, farthest] or item_of_row[row] == excluded_item:
                    continue
                slot = farthest
                for index in range(_NEIGHBOR_COUNT):
                    slot = index if rows[query, index] == row else slot
                rows[query, slot], distances[query, slot] = row, min(total, distances[query, slot])
                for index in range(_NEIGHBOR_COUNT):
                    farthest = index if distances[query, index] > distances[query, farthest] else farthest
