"""The copy rule that labels a testbed's prompts and evaluates mitigations. It is independent of `byrote.copies`."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch

from byrote.diffusion import Denoiser
from byrote.diffusion.generation import decode_latents
from byrote.lab.testbed.catalog import VARIABLE_REGIONS, Catalog
from byrote.lab.testbed.training import convert_to_tensor
from byrote.runtime.cache import ChunkCache
from byrote.search import VectorIndex

COPY_RATIO = 0.5


class Matches(NamedTuple):
    nearest: np.ndarray  # the dataset index of the nearest training image
    ratio: np.ndarray  # d₁ / rms(d₂ … d₁₀)

    @property
    def copied(self) -> np.ndarray:
        return self.ratio < COPY_RATIO


@torch.no_grad()
def reconstruct_images(model: Denoiser, images: np.ndarray) -> np.ndarray:
    """Autoencode `images` to shape (count, 32, 32, channels): the closest copies that the model can generate."""
    return np.concatenate([decode_latents(model, model.encode(batch)) for batch in convert_to_tensor(images).split(32)])


def make_frame_mask(region: int) -> np.ndarray:
    """Mask the pixels, shape (32, 32), that all rows of a template share."""
    mask = np.ones((32, 32), bool)
    mask[VARIABLE_REGIONS[region]] = False
    return mask


class CopyRule:
    """An image is a copy if its distance to the nearest training image is under half the RMS distance to the next nine.

    It is also a copy if that holds on the frame of a template, outside its variable region.

    Args:
        reconstructions: The autoencoded distinct training images, so that the autoencoder's blur hides no copy. A
            template is represented by its source image alone.
        image_indices: Their indices in the dataset.
        template_regions: By the dataset index of each template, its index into `VARIABLE_REGIONS`.
    """

    def __init__(
        self, reconstructions: np.ndarray, image_indices: np.ndarray, template_regions: Mapping[int, int] | None = None
    ) -> None:
        self.reconstructions, self.image_indices = reconstructions, image_indices
        self._index = VectorIndex([reconstructions.reshape(len(reconstructions), -1)])
        self._frames = []
        template_regions = template_regions or {}
        for region in sorted({*template_regions.values()}):
            mask = make_frame_mask(region)
            sources = [source for source, source_region in template_regions.items() if source_region == region]
            index = VectorIndex([reconstructions[:, mask].reshape(len(reconstructions), -1)])
            self._frames.append((mask, index, sources))

    @classmethod
    def from_catalog(cls, model: Denoiser, catalog: Catalog, cache: ChunkCache) -> Self:
        template_regions = {entry.picture: entry.region for entry in catalog.entries if entry.kind == "template"}
        is_composite = catalog.image_indices >= len(catalog.traits)
        image_indices = np.union1d(catalog.image_indices[~is_composite], np.array([*template_regions], int))
        if (stored := cache.load("seen")) is None:
            cache.save("seen", stored := {"pictures": reconstruct_images(model, catalog.images[image_indices])})
        return cls(stored["pictures"], image_indices, template_regions)

    def __call__(self, images: np.ndarray) -> Matches:
        """Match `images` of shape (..., 32, 32, channels). The results have their leading shape."""
        flat_images = images.reshape(-1, *images.shape[-3:])
        nearest, ratio = self._search(self._index, flat_images)
        for mask, index, sources in self._frames:
            frame_nearest, frame_ratio = self._search(index, flat_images[:, mask])
            is_better = np.isin(frame_nearest, sources) & (frame_ratio < ratio)
            nearest[is_better], ratio[is_better] = frame_nearest[is_better], frame_ratio[is_better]
        return Matches(nearest.reshape(images.shape[:-3]), ratio.reshape(images.shape[:-3]))

    def _search(self, index: VectorIndex, pixels: np.ndarray) -> Matches:
        neighbors = index.search(pixels.reshape(len(pixels), -1))
        scales = np.sqrt(np.square(neighbors.distances[:, 1:]).mean(1))
        return Matches(self.image_indices[neighbors.ids[:, 0]], neighbors.distances[:, 0] / scales)

    def is_on_training_manifold(self, images: np.ndarray) -> np.ndarray:
        """Return whether each image is within the third-neighbor radius of one of its five nearest training images.

        The fraction of such images is the precision of Kynkäänniemi et al. (2019), in pixel space.
        """
        neighbors = self._index.search(images.reshape(-1, self._index.width), k=5)
        ids = neighbors.ids.ravel()
        radii = (
            self._index.search(self._index.get_rows(ids), k=3, exclude=ids)
            .distances[:, -1]
            .reshape(neighbors.ids.shape)
        )
        return np.asarray((neighbors.distances <= radii).any(1)).reshape(images.shape[:-3])
