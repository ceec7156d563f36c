"""The search for copies in every space of a comparison, with the real data indexed once."""

# Only images need OpenCV.
__lazy_modules__ = ["byrote.copies.partial.regions"]

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from byrote.copies.chance import ChanceScores, estimate_chance_scores
from byrote.copies.pairing import Pairing
from byrote.copies.partial.cells import build_cell_matchers
from byrote.copies.partial.contract import PartMatcher
from byrote.copies.partial.regions import RegionMatcher
from byrote.copies.partial.search import PartialSearch
from byrote.copies.partial.spans import SpanMatcher
from byrote.copies.scores import COPY_THRESHOLD, score_neighbors
from byrote.data.samples import EncodedSamples
from byrote.features.canvases import Canvases, are_silhouettes
from byrote.features.comparison import Comparison
from byrote.features.parts import Parts
from byrote.features.pool import Pool
from byrote.features.previews import Overlap
from byrote.runtime.context import NO_CONTEXT, RunContext

_MAX_PILOT_CANVAS_SIZE, _PILOT_ROW_COUNT, _PILOT_QUERY_COUNT, _PILOT_RATE = 32, 128, 48, 0.1


class WholeSearch(NamedTuple):
    """The nearest neighbors of the samples in one space."""

    chance: ChanceScores
    pairing: Pairing
    overlap: Overlap | None = None  # that of the comparison


class CopySearch(NamedTuple):
    whole: dict[str, WholeSearch]  # by the key of the secondary comparison; the primary one is ""
    partial: Sequence[PartialSearch] = ()


def search_whole_items(
    chance: ChanceScores, generated: EncodedSamples, context: RunContext = NO_CONTEXT
) -> WholeSearch:
    stage, fifth_distance = "Comparing the samples", chance.fifth_distance
    scores = score_neighbors(chance.pool, generated.rows, context, stage, median_fifth_distance=fifth_distance)
    return WholeSearch(chance, Pairing(chance.pool, generated, scores))


def list_comparisons(primary: Comparison) -> dict[str, Comparison]:
    return {"": primary} | {key: build() for key, build in primary.secondary.items()}


class CopyFinder:
    """Searches any number of sample sets against the same real data."""

    def __init__(self, group_codes: np.ndarray | None, seed: int) -> None:
        self.group_codes, self.seed = group_codes, seed
        self.chance_by_key: dict[str, ChanceScores] = {}
        self.are_regions_uninformative: bool | None = None
        self.region_matcher: RegionMatcher | None = None
        self.region_chance_strengths: np.ndarray | None = None

    def build_pool(self, comparison: Comparison) -> Pool:
        return Pool(comparison.real, comparison.space, self.group_codes, self.seed)

    def get_chance_scores(
        self, comparison: Comparison, sample_count: int, context: RunContext, key: str = ""
    ) -> ChanceScores:
        """Get the chance scores of `comparison`'s real data. The first call's `sample_count` sets their number."""
        cached = self.chance_by_key.get(key)
        # Tables and tokens are encoded jointly with the samples, whose new values can change the codes.
        is_current = cached and cached.pool.space.name == comparison.space.name
        if not (cached and is_current and all(map(_is_same_encoding, cached.pool.splits, comparison.real))):
            cached = self.chance_by_key[key] = estimate_chance_scores(
                self.build_pool(comparison), sample_count, context
            )
        return cached

    def search(self, comparisons: dict[str, Comparison], context: RunContext) -> CopySearch:
        """Search the samples of `comparisons`, which come from `list_comparisons`."""
        whole = {}
        for key, comparison in comparisons.items():
            chance = self.get_chance_scores(comparison, len(comparison.generated.rows), context, key)
            whole[key] = search_whole_items(chance, comparison.generated, context)._replace(overlap=comparison.overlap)
        all_parts = (comparison.parts for comparison in comparisons.values())
        parts, chance = next(filter(None, all_parts), Parts()), whole[""].chance
        searches = [
            PartialSearch(
                chance.pool,
                matcher,
                matcher.match_samples(parts, context),
                partial(self.get_chance_strengths, matcher, chance, context),
            )
            for matcher in self.get_matchers(chance, parts, context)
        ]
        return CopySearch(whole, searches)

    def get_matchers(self, chance: ChanceScores, parts: Parts, context: RunContext) -> list[PartMatcher]:
        pool = chance.pool
        if parts.canvases:
            if self.are_regions_uninformative is None:
                self.are_regions_uninformative = _are_regions_uninformative(chance, parts.canvases[:-1])
            if self.are_regions_uninformative:
                return []
            self.region_matcher = self.region_matcher or RegionMatcher(pool, parts.canvases[:-1], context)
            return [self.region_matcher]
        spans = [SpanMatcher(pool, sets[:-1], name, len(parts.sequences)) for name, sets in parts.sequences.items()]
        return [*spans, *build_cell_matchers(pool, parts.columns)]

    def get_chance_strengths(self, matcher: PartMatcher, chance: ChanceScores, context: RunContext) -> np.ndarray:
        """Get the strengths of leave-one-out queries, or 0 for a near-duplicate, which the copy score accounts for."""
        if matcher is self.region_matcher and self.region_chance_strengths is not None:
            return self.region_chance_strengths
        strengths = matcher.match_pool_rows(chance.pool.order[: matcher.query_count], context).strengths[:, 0]
        strengths[np.flatnonzero(chance.loo_scores[: len(strengths)] < COPY_THRESHOLD)] = 0
        if matcher is self.region_matcher:
            self.region_chance_strengths = strengths
        return strengths


def _are_regions_uninformative(chance: ChanceScores, canvases: Sequence[Canvases]) -> bool:
    """Test on a subsample whether the images are so small and alike, as digits are, that many align by chance."""
    if canvases[0].pixels.shape[1] > _MAX_PILOT_CANVAS_SIZE:
        return False
    if len(chance.pool.tags) < _PILOT_QUERY_COUNT:
        return are_silhouettes(canvases)  # too few to measure
    matcher = RegionMatcher(chance.pool, canvases, NO_CONTEXT, max_row_count=_PILOT_ROW_COUNT)
    strengths = matcher.match_pool_rows(chance.pool.order[:_PILOT_QUERY_COUNT], NO_CONTEXT).strengths[:, 0]
    return bool(np.mean((strengths >= 1) & (chance.loo_scores[:_PILOT_QUERY_COUNT] >= COPY_THRESHOLD)) > _PILOT_RATE)


def _is_same_encoding(first: EncodedSamples, second: EncodedSamples) -> bool:
    return first is second or (
        np.array_equal(first.fingerprints, second.fingerprints) and np.array_equal(first.rows, second.rows)
    )
