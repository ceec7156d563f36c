"""Clusters of duplicates and near-duplicates within one set."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from byrote.copies.finder import CopyFinder
from byrote.copies.scores import COPY_THRESHOLD, divide_by_scales, score_neighbors, smooth_distances
from byrote.features.comparison import Comparison
from byrote.features.pool import Pool
from byrote.features.previews import CopyKind, Pair
from byrote.runtime.context import RunContext
from byrote.runtime.spool import concatenate_blocks, iterate_blocks

_MIN_DUPLICATE_STRENGTH, _MIN_CONFIRMING_STRENGTH = 2.6, 2.0  # agreements of 70% and 54%
_CLUSTER_SCORE = 0.15


class Duplicates(NamedTuple):
    labels: np.ndarray  # for each row, the row that is kept of its group
    pairs: list[Pair]  # each other row as `generated`, with that kept row as `train`


def label_duplicates(pool: Pool, context: RunContext) -> np.ndarray | None:
    """Label each row with its cluster of near-duplicates. Return None for discrete data that repeats naturally."""
    items, item_count = pool.item_of_row, len(pool.tags)
    if not pool.space.is_continuous:
        # Excluding a frequent row from train would change what the model learns.
        return items if item_count >= 0.9 * len(items) else None
    first_rows, second_rows, _ = _link_whole_items(pool, context)
    return _label_components(items[first_rows], items[second_rows], item_count)[items]


def _link_whole_items(pool: Pool, context: RunContext) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the pairs of rows that are near-duplicates, with their scores."""
    items = pool.item_of_row
    first_rows = np.unique(items, return_index=True)[1]
    queries = concatenate_blocks(iterate_blocks(pool.splits[0].rows, first_rows))
    found = score_neighbors(pool, queries, context, "Looking for duplicates", items[first_rows])
    # The first column is for the other rows of the same item, whose raw values may differ.
    distances = smooth_distances(np.pad(found.neighbors.distances, ((0, 0), (1, 0))), pool)
    scores = np.column_stack([divide_by_scales(column, found.scales) for column in distances.T])
    query_items, ranks = np.nonzero(scores[:, 1:] < COPY_THRESHOLD)
    rows = np.flatnonzero(scores[items, 0] < COPY_THRESHOLD)
    return (
        np.concatenate([rows, first_rows[query_items]]),
        np.concatenate([first_rows[items[rows]], first_rows[found.neighbors.ids[query_items, ranks]]]),
        np.concatenate([scores[items[rows], 0], scores[query_items, ranks + 1]]),
    )


def find_duplicates(comparison: Comparison, seed: int, context: RunContext) -> Duplicates:
    """Group the rows of the only real set of `comparison`, each with a row to keep that it duplicates directly.

    Similarity is not transitive, so a chain of small edits is not one group. The largest image of a group is kept.
    """
    finder = CopyFinder(None, seed)
    pool = finder.build_pool(comparison)
    _, first_rows, content_ids, _ = np.unique_all(pool.fingerprints)
    originals = first_rows[content_ids]
    # A secondary space of a table covers some columns only, so a match there is no duplicate row.
    pools = [pool, *([finder.build_pool(build())] if (build := comparison.secondary.get("text")) else [])]
    links = [
        Pair(first, second, 0.0, score, False, "near")
        for space_pool in pools
        for first, second, score in zip(
            *(column.tolist() for column in _link_whole_items(space_pool, context)), strict=True
        )
    ]
    links = _align_images(finder, comparison, first_rows, links, context)
    links_by_row = defaultdict(list)
    for link in links:
        first, second = int(originals[int(link.generated)]), int(originals[int(link.train)])
        links_by_row[second].append(replace(link, generated=first, train=second))
        links_by_row[first].append(replace(link, generated=second, train=first, overlap=None))
    areas = comparison.parts.canvases[0].sizes.prod(axis=1) if comparison.parts.canvases else np.zeros(len(originals))
    labels, pair_by_row = np.full(len(originals), -1), {}
    for row in sorted(links_by_row, key=lambda row: (-areas[row], row)):
        if labels[row] < 0:
            labels[row] = row
            for link in sorted(links_by_row[row], key=lambda link: (link.overlap is None, link.score)):
                if labels[member := int(link.generated)] < 0:
                    labels[member], pair_by_row[member] = row, link
    pairs = [
        replace(pair_by_row[original], generated=row)
        if original in pair_by_row
        else Pair(row, original, 0.0, 0.0, True, "verbatim")
        for row, original in enumerate(originals.tolist())
        if row != original or original in pair_by_row
    ]
    return Duplicates(np.where(labels[originals] < 0, originals, labels[originals]), pairs)


def _align_images(
    finder: CopyFinder, comparison: Comparison, rows: np.ndarray, links: list[Pair], context: RunContext
) -> list[Pair]:
    """Add links between images of which one contains the other, and drop the `links` that alignment refutes.

    Two poses on one backdrop have similar thumbnails, but neither may be removed.
    """
    if not comparison.parts.canvases:
        return links
    for matcher in finder.get_matchers(finder.get_chance_scores(comparison, 0, context), comparison.parts, context):
        candidates, contents = matcher.match_pool_rows(rows, context), comparison.real[0].fingerprints
        queries, ranks = np.nonzero(candidates.strengths >= _MIN_CONFIRMING_STRENGTH)
        confirmed = set(
            map(frozenset, zip(contents[rows[queries]], contents[candidates.rows[queries, ranks]], strict=True))
        )
        # A row has few candidates, so in a large cluster it is confirmed with other members only.
        confirmed_contents = set[np.uint64]().union(*confirmed)
        pairs = [frozenset(contents[[int(link.generated), int(link.train)]]) for link in links]
        links = [
            link
            for link, pair in zip(links, pairs, strict=True)
            if pair in confirmed or (link.score < _CLUSTER_SCORE and pair <= confirmed_contents)
        ]
        for query, rank in np.argwhere(candidates.strengths >= _MIN_DUPLICATE_STRENGTH).tolist():
            overlap, score = candidates.describe(query, rank), COPY_THRESHOLD / candidates.strengths[query, rank]
            kind: CopyKind = "near" if overlap.is_whole else "partial"
            links.append(
                Pair(int(rows[query]), int(candidates.rows[query, rank]), 0.0, float(score), False, kind, overlap)
            )
    return links


def merge_labels(labelings: list[np.ndarray]) -> np.ndarray:
    """Label the connected components of rows that share a label in any of `labelings`."""
    rows = np.arange(len(labelings[0]))
    representatives = [first_rows[inverse] for _, first_rows, inverse, _ in map(np.unique_all, labelings)]
    return _label_components(np.tile(rows, len(representatives)), np.concatenate(representatives), len(rows))


def _label_components(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    return connected_components(coo_array((np.ones(len(left)), (left, right)), (count, count)), directed=False)[1]
