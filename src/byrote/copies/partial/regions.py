"""Copied regions of images: retrieve candidates by windows and keypoints, then verify each by alignment."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from byrote.copies.partial import keypoints
from byrote.copies.partial.alignment import (
    CanvasPair,
    align_coarsely,
    align_finely,
    compute_area_ratio,
    is_plausible,
    map_agreement,
)
from byrote.copies.partial.contract import CANDIDATE_COUNT, Candidates
from byrote.copies.partial.windows import describe_windows, find_best_window_pair, list_window_searches
from byrote.features.canvases import Canvases, make_box_transform
from byrote.features.parts import Parts
from byrote.features.pool import Pool
from byrote.features.previews import Overlap
from byrote.runtime import process_group
from byrote.runtime.context import RunContext
from byrote.runtime.spool import RowBuffer, concatenate_blocks
from byrote.runtime.threads import get_thread_count, map_in_threads
from byrote.search import VectorIndex
from byrote.search.index import limit_blas_threads

MATCH_AGREEMENT = 0.27  # has strength 1; chosen on the tuning subjects of the partial-copy benchmark
_MIN_COARSE_AGREEMENT = 0.02  # a lower hypothesis is not refined further
_MIN_KEYPOINT_CANVAS_SIZE = 64
_RETRIEVED_COUNT = 3  # per search
_BATCH_SIZE = 256
_WHOLE_AREA, _WHOLE_AGREEMENT = 0.75, 0.8


class _Hypothesis(NamedTuple):
    row: int
    transform: np.ndarray  # from the query's canvas to the row's
    is_exact: bool = False


class RegionMatcher:
    """Indexes the canvases of a pool. `features` are those of an earlier matcher of the same pool."""

    subject, column_names = "a region", tuple[str, ...]()
    query_count, min_copy_strength, test_count, prior_query_count = 400, 1.0, 1, 1_000

    def __init__(
        self,
        pool: Pool,
        canvases: Sequence[Canvases],
        context: RunContext,
        features: dict[str, np.ndarray] | None = None,
        max_row_count: int | None = None,
    ) -> None:
        self._pool, self._canvases = pool, canvases
        self._has_keypoints = canvases[0].pixels.shape[1] >= _MIN_KEYPOINT_CANVAS_SIZE
        # One row of each set of duplicates, in the pool's random order.
        self._rows = pool.order[np.sort(np.unique(pool.fingerprints[pool.order], return_index=True)[1])][:max_row_count]
        self._items = pool.item_of_row[self._rows]
        self._by_item = np.argsort(self._items, kind="stable")
        self._item_offsets = np.searchsorted(self._items[self._by_item], np.arange(len(pool.tags) + 1))
        self._searches = list_window_searches(len(self._rows))
        self.features = self._extract_features(context) if features is None else features
        self._indexes = [
            VectorIndex([windows.reshape(-1, windows.shape[2])], self._items.repeat(windows.shape[1]))
            for windows in (self.features[search.name] for search in self._searches)
        ]
        if self._has_keypoints:
            self._keypoints = keypoints.InvertedFile(*map(self.features.__getitem__, keypoints.InvertedFile._fields))

    def _get_canvases(self, rows: Sequence[int] | np.ndarray) -> Canvases:
        train_count = self._pool.train_row_count
        locations = [(self._canvases[row >= train_count], row - train_count * (row >= train_count)) for row in rows]
        return Canvases(*(np.stack([split[field][row] for split, row in locations]) for field in range(3)))

    def _extract_features(self, context: RunContext) -> dict[str, np.ndarray]:
        def extract_batch(batch: range) -> list[np.ndarray]:
            canvases = self._get_canvases(self._rows[batch].tolist())
            arrays = list(describe_windows(canvases.pixels, self._searches, are_queries=False))
            if self._has_keypoints:
                detected = list(map(keypoints.detect_keypoints, canvases.pixels, canvases.sizes))
                arrays += map(np.concatenate, zip(*detected, strict=True))
                arrays.append(np.array([len(image.positions) for image in detected]))
            return arrays

        buffers = [RowBuffer() for _ in range(len(self._searches) + 3 * self._has_keypoints)]
        for batch, arrays in _map_batches(extract_batch, len(self._rows)):
            for buffer, array in zip(buffers, arrays, strict=True):
                buffer.extend(array)
            context.progress("Indexing image regions", batch.stop, len(self._rows))
        arrays = [buffer.to_array() for buffer in buffers]
        features = {search.name: windows for search, windows in zip(self._searches, arrays, strict=False)}
        if self._has_keypoints:
            features |= keypoints.build_inverted_file(keypoints.Keypoints(*arrays[-3:-1]), arrays[-1])._asdict()
        return features

    def match_samples(self, parts: Parts, context: RunContext) -> Candidates:
        samples = parts.canvases[-1]

        def get_canvases(indices: np.ndarray) -> Canvases:
            return Canvases(*(field[indices] for field in samples))

        return self._match(get_canvases, np.full(len(samples.pixels), -1), context, "Aligning the samples")

    def match_pool_rows(self, rows: np.ndarray, context: RunContext) -> Candidates:
        def get_canvases(indices: np.ndarray) -> Canvases:
            return self._get_canvases(rows[indices].tolist())

        return self._match(get_canvases, self._pool.item_of_row[rows], context, "Aligning the real images")

    def _match(
        self, get_canvases: Callable[[np.ndarray], Canvases], excluded: np.ndarray, context: RunContext, stage: str
    ) -> Candidates:
        batches: list[list[np.ndarray]] = []
        for start in range(0, len(excluded), _BATCH_SIZE):
            indices = np.arange(start, min(start + _BATCH_SIZE, len(excluded)))
            batches += self._match_batch(get_canvases(indices), excluded[indices])
            context.progress(stage, int(indices[-1]) + 1, len(excluded))
        rows, agreements, transforms = map(concatenate_blocks, zip(*batches, strict=True))

        def describe(query: int, rank: int) -> Overlap:
            sample, item = get_canvases(np.array([query])), self._get_canvases([int(rows[query, rank])])
            return _describe_overlap(sample, item, np.array(transforms[query, rank]))

        return Candidates(rows, agreements.clip(0) / MATCH_AGREEMENT, describe)

    def _match_batch(self, queries: Canvases, excluded: np.ndarray) -> Iterator[list[np.ndarray]]:
        def describe_batch(batch: range) -> list[np.ndarray]:
            return list(describe_windows(queries.pixels[batch], self._searches, are_queries=True))

        described = (arrays for _, arrays in _map_batches(describe_batch, len(excluded)))
        descriptors = list(map(np.concatenate, zip(*described, strict=True)))
        retrieved = list(map(partial(_retrieve_items, excluded=excluded), self._indexes, descriptors))

        def verify_query(query: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            canvas = Canvases(*(field[query : query + 1] for field in queries))
            hypotheses = self._propose_by_keypoints(canvas, int(excluded[query]))
            for search, windows, items in zip(self._searches, descriptors, retrieved, strict=True):
                for item in items[query]:
                    members = self._by_item[self._item_offsets[item] : self._item_offsets[item + 1]]
                    best, transform = find_best_window_pair(search, windows[query], self.features[search.name][members])
                    hypotheses.append(_Hypothesis(int(self._rows[members[best]]), transform, search.is_exact))
            return self._verify(canvas, hypotheses)

        def verify_batch(batch: range) -> list[np.ndarray]:
            return list(map(np.stack, zip(*map(verify_query, batch), strict=True)))

        with limit_blas_threads():
            yield from (arrays for _, arrays in _map_batches(verify_batch, len(excluded)))

    def _propose_by_keypoints(self, query: Canvases, excluded_item: int) -> list[_Hypothesis]:
        if not self._has_keypoints:
            return []
        detected, hypotheses = keypoints.detect_keypoints(query.pixels[0], query.sizes[0]), []
        votes = keypoints.vote_for_rows(self._keypoints, detected, self._items, excluded_item)
        for _, index, is_mirrored in sorted(votes, reverse=True)[: 2 * _RETRIEVED_COUNT]:
            row = int(self._rows[index])
            sizes = query.sizes[0], self._get_canvases([row]).sizes[0]
            transform = keypoints.fit_transform(detected, self._keypoints.get_keypoints(index), sizes, is_mirrored)
            hypotheses += [] if transform is None or not is_plausible(transform) else [_Hypothesis(row, transform)]
        return hypotheses

    def _verify(self, query: Canvases, hypotheses: list[_Hypothesis]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the best distinct rows, their agreements and their transforms."""
        items = {hypothesis.row: self._get_canvases([hypothesis.row]) for hypothesis in hypotheses}
        pairs = {row: _pair_canvases(query, item) for row, item in items.items()}
        # A template can be trimmed differently from its source, so also try where the untrimmed images coincide.
        hypotheses += [
            _Hypothesis(
                row, np.linalg.inv(make_box_transform(items[row].boxes[0])) @ make_box_transform(query.boxes[0]), True
            )
            for row, transform, _ in hypotheses
            if np.abs(transform - np.eye(3)).max() < 0.2
        ]
        distinct = {
            (row, is_exact, (transform.round(3) + 0).tobytes()): (row, transform, is_exact)
            for row, transform, is_exact in hypotheses
        }
        coarse = [
            (*align_coarsely(pairs[row], transform, is_exact), row) for row, transform, is_exact in distinct.values()
        ]
        best_by_row: dict[int, np.ndarray] = {}
        for agreement, transform, row in sorted(coarse, key=lambda result: -result[0]):
            if agreement > _MIN_COARSE_AGREEMENT and len(best_by_row) < CANDIDATE_COUNT:
                best_by_row.setdefault(row, transform)
        results = [(*align_finely(pairs[row], transform), row) for row, transform in best_by_row.items()]
        results.sort(key=lambda result: -result[0])
        results += [(0.0, np.eye(3), -1)] * (CANDIDATE_COUNT - len(results))
        agreements, transforms, rows = map(np.array, zip(*results, strict=True))
        return rows, agreements, transforms


def _map_batches(compute: Callable[[range], list[np.ndarray]], count: int) -> Iterator[tuple[range, list[np.ndarray]]]:
    """Distribute the indices below `count` over ranks and threads."""
    size = int(np.clip(count // (4 * get_thread_count()), 1, 256)) if process_group.get_size() == 1 else 16
    batches = [range(start, min(start + size, count)) for start in range(0, count, size)]
    results = process_group.map_across_ranks(batches, partial(map_in_threads, compute), "of canvases")
    return zip(batches, results, strict=True)


def _retrieve_items(index: VectorIndex, windows: np.ndarray, excluded: np.ndarray) -> list[list[int]]:
    """List the items nearest to any of each query's `windows` (queries, windows, cells)."""
    query_count, window_count, width = windows.shape
    k = _RETRIEVED_COUNT if window_count <= 8 else 1
    neighbors = index.search(windows.reshape(-1, width), k=k, exclude=excluded.repeat(window_count))
    ranks = neighbors.distances.reshape(query_count, -1).argsort(axis=1, kind="stable")
    ranked = np.take_along_axis(neighbors.ids.reshape(query_count, -1), ranks, axis=1)
    return [[item for item in dict.fromkeys(items) if item >= 0][:_RETRIEVED_COUNT] for items in ranked.tolist()]


def _pair_canvases(query: Canvases, item: Canvases) -> CanvasPair:
    resolutions = tuple(min(float(canvas.sizes.prod()) ** 0.5, canvas.pixels.shape[1]) for canvas in (query, item))
    return CanvasPair(query.pixels[0].astype(np.float32), item.pixels[0].astype(np.float32), resolutions)


def _describe_overlap(sample: Canvases, item: Canvases, transform: np.ndarray) -> Overlap:
    fraction, agreement, to_canvas = map_agreement(_pair_canvases(sample, item), transform)
    sample_box, item_box = (make_box_transform(canvas.boxes[0]) for canvas in (sample, item))
    to_sample, to_item = sample_box @ to_canvas, item_box @ transform @ np.linalg.inv(sample_box)
    mask = (cv2.blur(agreement, (5, 5)) >= min(0.4, agreement.mean())).astype(np.uint8)
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    polygons = [
        (
            cv2.approxPolyDP(contour, len(mask) / 40, True)[:, 0] / (len(mask) - 1) @ to_sample[:2, :2].T
            + to_sample[:2, 2]
        )
        for contour in sorted(contours, key=cv2.contourArea, reverse=True)
        if cv2.contourArea(contour) >= min(0.03 * mask.size, max(map(cv2.contourArea, contours)))
    ]
    corners = np.concatenate(polygons).clip(0, 1).round(3)
    (left, top), (right, bottom) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
    area_ratio = compute_area_ratio(to_item)
    return Overlap(
        fraction=round(min(fraction * compute_area_ratio(to_sample), 1.0), 3),
        region=(left, top, right, bottom),
        outlines=[polygon.clip(0, 1).round(3).ravel().tolist() for polygon in polygons],
        transform=to_item[:2].round(4).ravel().tolist(),
        is_whole=fraction >= _WHOLE_AGREEMENT and _WHOLE_AREA <= area_ratio <= 1 / _WHOLE_AREA,
    )
