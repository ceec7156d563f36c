"""Generation of a prompt's images, to see what it repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from byrote.copies.repeats import CONFIRMATIONS, RepeatedImages
from byrote.diffusion import Condition, Denoiser, Serving
from byrote.diffusion.denoiser import get_batch_size
from byrote.diffusion.generation import convert_to_uint8, generate_samples
from byrote.runtime.cache import Arrays, ChunkCache
from byrote.runtime.progress import Progress

CONFIRMATION_SAMPLE_INDICES = range(8)
_UNCONDITIONAL_SAMPLE_INDICES = range(2**20, 2**20 + 16)


@dataclass(frozen=True)
class PromptSampler:
    denoiser: Denoiser
    serving: Serving
    seed: int

    def generate_images(self, condition: Condition, sample_indices: Sequence[int]) -> np.ndarray:
        """Generate bytes of shape (prompts, len(sample_indices), height, width, channels), with shared seeds."""
        rows = {name: value.repeat_interleave(len(sample_indices), 0) for name, value in condition.items()}
        items = [*sample_indices] * get_batch_size(condition)
        images = convert_to_uint8(generate_samples(self.denoiser, rows, items, self.seed, self.serving))
        return images.reshape(-1, len(sample_indices), *images.shape[1:])

    @cached_property
    def _unconditional_images(self) -> np.ndarray:
        unguided = PromptSampler(self.denoiser, self.serving.with_overrides(None, guidance=1), self.seed)
        return unguided.generate_images(self.denoiser.null_condition(1), _UNCONDITIONAL_SAMPLE_INDICES)[0]

    def find_repeats(self, images: np.ndarray) -> RepeatedImages:
        """Find what repeats among one prompt's `images`."""
        return RepeatedImages(images, self._unconditional_images)

    def confirm_prompts(self, prompts: Sequence[str], cache: ChunkCache, stage: str, progress: Progress) -> list[str]:
        """Return for each prompt "verbatim", "template" or "not confirmed"."""

        def confirm_batch(batch: list[str]) -> Arrays:
            images = self.generate_images(self.denoiser.encode_text(batch)[0], CONFIRMATION_SAMPLE_INDICES)
            return {
                "confirmation": np.array(
                    [CONFIRMATIONS.index(self.find_repeats(samples).confirmation) for samples in images]
                )
            }

        chunk_size = max(self.denoiser.batch_size // len(CONFIRMATION_SAMPLE_INDICES), 1)
        chunks = cache.map_texts(prompts, chunk_size, confirm_batch, stage, progress)
        return [CONFIRMATIONS[index] for chunk in chunks for index in chunk["confirmation"].tolist()]
