"""The grouping, geometry and highlighting of the pairs that a report displays."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby, zip_longest

import numpy as np
from PIL import Image

from byrote.copies.matches import Matches
from byrote.features.previews import CopyKind, Id, Overlap, Pair, PairPreview
from byrote.tasks.audit.results import AuditResult

_MIN_SHARED_WORDS = 3


@dataclass(frozen=True)
class PairCard:
    preview: PairPreview
    kind: CopyKind
    fraction: float | None  # of the sample that is copied; None for a non-copy, or if it was not recorded
    input_index: int


@dataclass(frozen=True)
class PairGroup:
    train: Id
    copy_count: int  # includes the copies that have no card
    cards: list[PairCard]


def group_pairs(previews: Sequence[PairPreview], matches: Matches | None = None) -> list[PairGroup]:
    """Group `previews` by training item, in descending order of copy count and then ascending order of score.

    Without `matches`, only the copies in `previews` are counted, and the input order is that of the samples' ids.
    """
    matches = matches or Matches()
    sample_ids = matches.sample or sorted((p.pair.generated for p in previews), key=lambda id_: (str(type(id_)), id_))
    input_indices = {sample_id: index for index, sample_id in enumerate(sample_ids)}
    fractions = dict(zip(matches.sample, matches.copied_fraction, strict=False))
    copy_counts = Counter(item for item, is_copy in zip(matches.train_item, matches.is_copy, strict=False) if is_copy)
    cards_by_item: dict[Id, list[PairCard]] = {}
    for preview in sorted(previews, key=lambda preview: preview.pair.score):
        pair = preview.pair
        kind: CopyKind = "verbatim" if pair.verbatim else pair.kind  # earlier releases stored no kind
        fraction = fractions.get(pair.generated, pair.overlap.fraction if pair.overlap else float(pair.verbatim))
        card = PairCard(_align_tokens(preview), kind, (kind and fraction) or None, input_indices.get(pair.generated, 0))
        cards_by_item.setdefault(pair.train, []).append(card)
    groups = [
        PairGroup(item, copy_counts[item] or sum(bool(card.kind) for card in cards), cards)
        for item, cards in cards_by_item.items()
    ]
    return sorted(groups, key=lambda group: -group.copy_count)


def _align_tokens(preview: PairPreview) -> PairPreview:
    """Insert gaps into a near-copy of a sequence, if an insertion or a deletion has shifted its tokens."""
    if preview.pair.kind != "near" or preview.columns or not preview.cells:
        return preview
    sample, train = preview.cells
    columns = [
        tokens
        for _, start, end, train_start, train_end in SequenceMatcher(None, sample, train, False).get_opcodes()
        for tokens in zip_longest(sample[start:end], train[train_start:train_end], fillvalue="")
    ]
    if sum(first == second for first, second in columns) <= preview.matching.count("same"):
        return preview
    return replace(
        preview,
        cells=[list(row) for row in zip(*columns, strict=True)],
        matching=["same" if first == second else "different" for first, second in columns],
    )


def list_closest_pairs(result: AuditResult, count: int) -> list[Pair]:
    """List `count` pairs of a result without previews: copies first, since a partial copy may not be close."""
    matches = result.samples
    copies = [
        Pair(sample, item, float("nan"), score, kind == "verbatim", kind)
        for sample, item, score, kind in zip(
            matches.sample, matches.train_item, matches.score, matches.kind, strict=False
        )
        if kind
    ]
    copied_samples = {pair.generated for pair in copies}
    others = [pair for pair in result.closest if pair.generated not in copied_samples]
    return sorted(copies + others, key=lambda pair: (not pair.kind, pair.score))[:count]


def read_aspect_ratio(data_uri: str) -> float:
    """Read the width divided by the height of a base64-encoded image."""
    with Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2]))) as image:
        return round(image.width / image.height, 4)


def format_outline(overlap: Overlap | None, in_train: bool) -> str:
    """Format the copied region as SVG path data, in fractions of the sample's size or of the training image's."""
    if not overlap or (in_train and not overlap.transform):
        return ""
    matrix = np.reshape(overlap.transform or [], (2, 3)) if in_train else np.eye(2, 3)
    polygons = (np.reshape(outline, (-1, 2)) @ matrix[:, :2].T + matrix[:, 2] for outline in overlap.outlines)
    return "".join(f"M{' '.join(f'{x:.3f},{y:.3f}' for x, y in polygon)}Z" for polygon in polygons)


def format_alignment(overlap: Overlap | None) -> str:
    """Format the SVG transform that warps the training image onto the sample, or return "" if there is none."""
    if not overlap or not overlap.transform:
        return ""
    inverse = np.linalg.pinv(np.reshape([*overlap.transform, 0, 0, 1], (3, 3)))
    return f"matrix({' '.join(f'{value:.4f}' for value in inverse[:2].T.ravel())})"


def find_copied_cells(preview: PairPreview) -> Sequence[int]:
    """Find the indices of the cells that a partial copy consists of: a table's columns, or a sequence's span."""
    if not (overlap := preview.pair.overlap):
        return []
    if preview.columns:
        return [index for index, name in enumerate(preview.columns) if name in overlap.columns]
    # The cells are a window around the span, whose offset the preview does not record.
    runs = groupby(range(len(preview.matching)), preview.matching.__getitem__)
    return max((list(indices) for match, indices in runs if match == "same"), key=len, default=[])


def split_at_shared_words(sample: str, train: str) -> list[tuple[str, str, str]]:
    """Split both texts into the words before, in and after their longest common run, which may be empty."""
    texts = sample.split(), train.split()
    *starts, length = SequenceMatcher(None, *texts, autojunk=False).find_longest_match()
    length *= length >= _MIN_SHARED_WORDS
    return [
        (" ".join(words[:start]), " ".join(words[start : start + length]), " ".join(words[start + length :]))
        for words, start in zip(texts, starts, strict=True)
    ]
