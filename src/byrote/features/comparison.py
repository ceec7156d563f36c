"""The training set, the holdout and the generated samples, encoded in one feature space."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from byrote.data.images import Images
from byrote.data.samples import EncodedSamples, Note
from byrote.features.parts import Parts
from byrote.features.previews import Overlap, Pair, PairPreview
from byrote.search import Augmenter


@dataclass(frozen=True)
class FeatureSpace:
    name: str
    description: str
    # True: Euclidean distance, under which a non-memorized sample never equals an item. False: Hamming distance.
    is_continuous: bool
    augmenter: Augmenter | None = None
    # Images only: maps training row indices to degraded copies (rows, variants, d), encoded like samples.
    make_positive_controls: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class ImageFormat:
    """What encoding further images in the same space requires."""

    space_name: str
    image_size: int
    channels: int
    canvas_size: int


@dataclass(frozen=True)
class Comparison:
    """Encoded sets and their space. Lists are ordered: training set, holdout (if any), generated samples."""

    space: FeatureSpace
    sets: list[EncodedSamples]
    hashes: list[str]  # of each set's content
    make_preview: Callable[[Pair], PairPreview] = PairPreview  # builds the preview of a pair of row indices
    notes: list[Note] = field(default_factory=list)
    # Images only: encodes other generated samples, and reuses the encoded real sets.
    replace_generated: "Callable[[Images], Comparison] | None" = None
    # Lazily built comparisons in other spaces, for copies that this space cannot detect.
    # The keys do not depend on the samples.
    secondary: "dict[str, Callable[[], Comparison]]" = field(default_factory=dict)
    overlap: Overlap | None = None  # what a match has copied, if the space covers only a part of each item
    parts: Parts = field(default_factory=Parts)
    image_format: ImageFormat | None = None

    @property
    def real(self) -> list[EncodedSamples]:
        return self.sets[:-1]

    @property
    def generated(self) -> EncodedSamples:
        return self.sets[-1]
