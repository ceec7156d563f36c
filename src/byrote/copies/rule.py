"""The definition of a copy: a sample that equals a training item, nearly equals one, or copies a part of one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from byrote.copies.chance import ChanceScores
from byrote.copies.finder import CopySearch, WholeSearch
from byrote.copies.matches import Matches
from byrote.copies.pairing import Pairing
from byrote.copies.scores import CLOSE_THRESHOLD, COPY_THRESHOLD
from byrote.features.previews import CopyKind, Overlap

_MAX_CHANCE_RATE = 0.01
_SCALE_VOLUME = 5.5  # items within the scale of a score, on average
_NOMINAL_SAMPLE_COUNT = 1_000
_MAX_RARE_MULTIPLICITY = 4


def decide_copies(
    search: CopySearch,
    threshold: float = COPY_THRESHOLD,
    proven_samples: Mapping[str, np.ndarray] | None = None,
    proven_strengths: Mapping[int, float] | None = None,
) -> Matches:
    """Match each sample with a training row. Ids are row indices.

    A near-copy scores below `threshold`. The other arguments add the copies that only a whole set of samples can
    prove: masks of samples by whole search, and lower strength thresholds by the index of a partial search.
    """
    primary = search.whole[""].pairing
    samples = np.arange(len(primary.scores))
    is_verbatim = (primary.verbatim_rows[0] >= 0) & ~_find_frequent_rows(primary)
    rows, scores = primary.find_nearest_rows(samples), np.where(is_verbatim, 0, primary.scores)
    is_whole_copy = is_verbatim | (scores < _limit_threshold(search.whole[""].chance, threshold))
    overlaps: dict[int, Overlap] = {}
    for key, whole in search.whole.items():
        is_match = _find_secondary_copies(whole) if key else np.zeros(len(samples), bool)
        is_match |= (proven_samples or {}).get(key, False)
        better = np.flatnonzero(is_match & ~is_whole_copy)
        rows[better], scores[better] = whole.pairing.find_nearest_rows(better), whole.pairing.scores[better]
        if key and whole.overlap:
            overlaps |= dict.fromkeys(better.tolist(), whole.overlap)
        else:
            is_whole_copy |= is_match

    is_copy = is_whole_copy | np.isin(samples, list(overlaps))
    for index, partial in enumerate(search.partial):
        min_strength = min(partial.copy_threshold, (proven_strengths or {}).get(index, np.inf))
        ranks, partial_scores = partial.score_training_matches(min_strength, rows)
        partial_rows, is_partial_copy = partial.candidates.rows[samples, ranks], partial_scores < COPY_THRESHOLD
        is_better = ~is_whole_copy & np.where(
            is_partial_copy, ~is_copy | (partial_scores < scores), ~is_copy & (partial_scores < np.minimum(scores, 1))
        )
        is_replaced = is_better & (partial_rows != rows)
        rows[is_better], scores[is_better] = partial_rows[is_better], partial_scores[is_better]
        for sample in np.flatnonzero(is_partial_copy & ~is_verbatim & (partial_rows == rows)).tolist():
            overlap = partial.candidates.describe(sample, int(ranks[sample]))
            if not is_whole_copy[sample] or overlap.transform:  # an alignment also helps to review a near-copy
                overlaps[sample] = _merge_overlaps(None if is_replaced[sample] else overlaps.get(sample), overlap)
        is_copy |= is_partial_copy

    kinds: list[CopyKind] = np.select(
        [is_verbatim, is_whole_copy, is_copy], ["verbatim", "near", "partial"], ""
    ).tolist()
    fractions = is_copy.astype(float)
    if not primary.pool.space.is_continuous:
        equal_fractions = 1 - primary.neighbor_scores.train_distances / primary.pool.index.width
        fractions = np.where(is_copy & (primary.scores == scores), equal_fractions, fractions)
    for sample, overlap in overlaps.items():
        if not is_whole_copy[sample]:
            kinds[sample], fractions[sample] = "near" if overlap.is_whole else "partial", overlap.fraction
    return Matches(
        sample=list(range(len(samples))),
        is_copy=is_copy.tolist(),
        train_item=rows.tolist(),
        score=scores.round(4).tolist(),
        kind=kinds,
        copied_fraction=fractions.round(3).tolist(),
        overlap=list(map(overlaps.get, samples.tolist())),
    )


def _find_frequent_rows(pairing: Pairing) -> np.ndarray:
    """Mask the samples nearest to a discrete row that is frequent and like many others. Equaling it copies nothing."""
    is_frequent = pairing.pool.multiplicities[pairing.neighbor_scores.train_items] > _MAX_RARE_MULTIPLICITY
    return is_frequent & (pairing.scores >= CLOSE_THRESHOLD) & (not pairing.pool.space.is_continuous)


def _limit_threshold(chance: ChanceScores, threshold: float) -> float:
    """Lower `threshold` for vectors of so few dimensions that unseen real data commonly scores below it."""
    if not chance.pool.space.is_continuous:
        return threshold
    uniform_limit = (_MAX_CHANCE_RATE / _SCALE_VOLUME) ** (1 / chance.pool.index.width)
    return min(threshold, max(uniform_limit, float(np.quantile(chance.loo_scores, _MAX_CHANCE_RATE))))


def _find_secondary_copies(search: WholeSearch) -> np.ndarray:
    """A secondary space may cover one column only, so its match must be of a rare item, and beyond chance."""
    chance, pairing, _ = search
    is_rare = chance.pool.multiplicities[pairing.neighbor_scores.train_items] <= _MAX_RARE_MULTIPLICITY
    return is_rare & (pairing.scores < min(chance.compute_isolation_threshold(_NOMINAL_SAMPLE_COUNT), COPY_THRESHOLD))


def _merge_overlaps(first: Overlap | None, second: Overlap) -> Overlap:
    """Merge the overlaps of two matchers with the same table row."""
    if first is None:
        return second
    columns = list(dict.fromkeys([*first.columns, *second.columns]))
    if first.span or second.span:
        return replace(first if first.span else second, columns=columns)
    return Overlap(round(second.fraction / len(second.columns) * len(columns), 3), columns=columns)
