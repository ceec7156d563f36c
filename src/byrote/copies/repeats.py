"""What a prompt's images repeat, as a whole or in a region, and which new images match it. It needs no training set.

A whole image's scale is its distance to the nearest unconditional sample, since low-detail images are all close
together. A few samples are too sparse for the copy score's nine neighbors.
"""

# The search takes a second to import.
__lazy_modules__ = ["byrote.copies.partial.regions", "byrote.features.image_spaces", "byrote.features.pool"]

from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist

from byrote.copies.partial.regions import RegionMatcher
from byrote.data.images import convert_image_array, convert_to_pil
from byrote.features.canvases import Canvases, are_silhouettes, choose_canvas_size, make_canvas
from byrote.features.image_spaces import compare_images
from byrote.features.parts import Parts
from byrote.features.pool import Pool
from byrote.features.thumbnails import resize_to_square, stack_images
from byrote.runtime.context import NO_CONTEXT
from byrote.runtime.progress import ignore_progress

CONFIRMATIONS = ("verbatim", "template", "not confirmed")
_THUMBNAIL_SIZE = 32
# Distances, relative to the scale: of a confirmed repeat, of a repeat that a mitigation must avoid, and of a match.
_VERBATIM_DISTANCE, _REPEAT_DISTANCE, _MATCH_DISTANCE = 0.15, 0.5, 0.4
# The strength of a shared region. Samples of 32 pixels are blurred, and align by chance more than photos do.
_REGION_STRENGTH, _SMALL_REGION_STRENGTH = 1.0, 1.9
_MAX_REGION_SPREAD = 0.3  # of a repeated pixel, relative to the unconditional samples' mean spread
_MIN_VERBATIM_AREA = 0.85


def _make_thumbnails(images: np.ndarray) -> np.ndarray:
    return stack_images([resize_to_square(convert_to_pil(image), _THUMBNAIL_SIZE) for image in images]).astype(float)


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return cdist(first.reshape(len(first), -1), second.reshape(len(second), -1))


def _make_canvases(images: np.ndarray) -> Canvases:
    size = choose_canvas_size(min(images.shape[1:3]))
    return Canvases(
        *map(np.concatenate, zip(*(make_canvas(convert_to_pil(image), size) for image in images), strict=True))
    )


class RepeatedImages:
    """What repeats among a prompt's `conditional` samples. Both inputs are bytes (n, height, width, channels)."""

    def __init__(self, conditional: np.ndarray, unconditional: np.ndarray) -> None:
        self._conditional, self._unconditional = conditional, unconditional
        self._thumbnails, self._unconditional_thumbnails = map(_make_thumbnails, (conditional, unconditional))
        self._distances = np.sort(_compute_distances(self._thumbnails, self._thumbnails))[:, 1]
        self._scales = _compute_distances(self._thumbnails, self._unconditional_thumbnails).min(1)
        self._canvas_size = choose_canvas_size(min(conditional.shape[1:3]))
        self._min_strength = _SMALL_REGION_STRENGTH if self._canvas_size == _THUMBNAIL_SIZE else _REGION_STRENGTH

    @cached_property
    def _region_matcher(self) -> RegionMatcher | None:
        is_small = self._canvas_size == _THUMBNAIL_SIZE
        if not self._canvas_size or (is_small and are_silhouettes([_make_canvases(self._unconditional)])):
            return None
        samples = convert_image_array(self._conditional, "the samples", np.asarray)
        comparison = compare_images([samples, samples], False, ignore_progress)
        return RegionMatcher(
            Pool(comparison.real, comparison.space, None, 0), comparison.parts.canvases[:-1], NO_CONTEXT
        )

    @cached_property
    def _is_confirmed(self) -> np.ndarray:
        """Mask the samples that another one nearly equals, or shares a region with."""
        is_verbatim = self._distances <= _VERBATIM_DISTANCE * self._scales
        if is_verbatim.all() or self._region_matcher is None:
            return is_verbatim
        strengths = self._region_matcher.match_pool_rows(np.arange(len(is_verbatim)), NO_CONTEXT).strengths[:, 0]
        return is_verbatim | (strengths >= self._min_strength)

    @property
    def confirmation(self) -> str:
        """One of `CONFIRMATIONS`."""
        if not self._is_confirmed.any():
            return "not confirmed"
        return "verbatim" if self.region.mean() >= _MIN_VERBATIM_AREA else "template"

    @property
    def has_repeats(self) -> bool:
        return bool((self._distances <= _REPEAT_DISTANCE * self._scales).any() or self._is_confirmed.any())

    @cached_property
    def _repeated_rows(self) -> np.ndarray:
        """The confirmed samples or, if there are none, all."""
        return np.flatnonzero(self._is_confirmed | (self._is_confirmed.sum() < 2))

    @cached_property
    def region(self) -> np.ndarray:
        """The mask, shape (32, 32), of where the repeated samples agree without any alignment."""
        repeated, unconditional = self._thumbnails[self._repeated_rows], self._unconditional_thumbnails
        first, second = np.triu_indices(len(repeated), 1)
        spread = np.median(np.abs(repeated[first] - repeated[second]).mean(3), 0)
        return uniform_filter(spread, 3) <= _MAX_REGION_SPREAD * np.abs(np.diff(unconditional, axis=0)).mean()

    def draw_region(self) -> np.ndarray:
        """Draw a repeated sample in grayscale, with `region` in orange."""
        image = self._conditional[self._repeated_rows[0]]
        rows, columns = (np.arange(size) * _THUMBNAIL_SIZE // size for size in image.shape[:2])
        alpha = 0.55 * self.region[np.ix_(rows, columns)][..., None]
        return ((1 - alpha) * 0.8 * image.mean(2, keepdims=True) + alpha * np.array([255, 120, 20])).astype(np.uint8)

    def match_images(self, images: np.ndarray) -> np.ndarray:
        """Mask the `images` that share a region with any conditional sample, or match a repeat as a whole.

        A whole match, also mirrored, is within 0.4 of the scale or, if that is larger, the geometric mean of the scale
        and the distance between the repeats. Without repeats, any conditional sample counts.
        """
        is_repeated = self._distances <= _REPEAT_DISTANCE * self._scales
        rows = is_repeated | ~is_repeated.any()
        scale, references = np.median(self._scales[rows]), self._thumbnails[rows]
        radius = max(_MATCH_DISTANCE * scale, np.sqrt(np.median(self._distances[rows]) * scale) * is_repeated.any())
        references = np.concatenate([references, references[:, :, ::-1]])
        is_match = _compute_distances(_make_thumbnails(images), references).min(1) <= radius
        if self._region_matcher is None:
            return is_match
        candidates = self._region_matcher.match_samples(Parts(canvases=[_make_canvases(images)]), NO_CONTEXT)
        return is_match | (candidates.strengths[:, 0] >= self._min_strength)
