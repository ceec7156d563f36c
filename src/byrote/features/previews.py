"""A sample paired with its nearest training item, and the pair's preview in a report."""

from dataclasses import dataclass, field
from typing import Literal

from byrote.runtime.results import KeyAccess

Id = int | str  # a relative path, or a 0-based row
CopyKind = Literal["verbatim", "near", "partial", ""]  # empty if the sample is not a copy


@dataclass(frozen=True)
class Overlap(KeyAccess):
    """What a sample shares with a training item. Image positions are fractions of the width and height."""

    fraction: float  # of the sample's area, tokens or columns
    region: tuple[float, float, float, float] | None = None  # left, top, right, bottom in the sample
    outlines: list[list[float]] = field(default_factory=list)  # polygons in the sample, each as x, y, x, y, ...
    transform: list[float] | None = None  # a, b, c, d, e, f: (x, y) is at (ax + by + c, dx + ey + f) in the item
    span: tuple[int, int] | None = None  # start and end in the sample's tokens
    train_span: tuple[int, int] | None = None
    columns: list[str] = field(default_factory=list)
    is_whole: bool = False  # the two items are the same but for small edits


@dataclass(frozen=True)
class Pair(KeyAccess):
    generated: Id
    train: Id
    distance: float
    score: float  # `distance` divided by the distance to the next neighbors: 0 for a copy, near 1 for a non-copy
    verbatim: bool
    kind: CopyKind = ""
    overlap: Overlap | None = None


@dataclass(frozen=True)
class PairPreview(KeyAccess):
    """The displayed content of a pair. `pictures`, `captions` and `cells` have the sample, then the training item."""

    pair: Pair
    pictures: list[str] = field(default_factory=list)  # data URIs
    captions: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)
    matching: list[Literal["same", "close", "different"]] = field(default_factory=list)
