"""The check of a pipeline's output against the training images, which does not depend on any detector."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from byrote.errors import MitigationError
from byrote.tasks.mitigate.train_matching import find_training_matches

if TYPE_CHECKING:
    from byrote.copies.index import CopyIndex

MAX_ATTEMPT_COUNT = 4


class OutputCheck:
    """Serves one request. Without an `index`, nothing is checked.

    Attributes:
        generation_count: Number of generations so far.
        matched_items: For each discarded image, the training image that it matched.
    """

    def __init__(self, index: "CopyIndex | None") -> None:
        self._index = index
        self.generation_count = 0
        self.matched_items: list[str] = []

    def generate_without_copies(self, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call `generate(**arguments)`, and replace each image that matches the index by one from new noise."""
        output = generate(**arguments)
        self.generation_count = 1
        if self._index is None:
            return output
        pending = self._find_copies(self._index, output[0], list(range(len(output[0]))))
        # Fixed latents would give the same images again. A generator has advanced.
        arguments = {name: value for name, value in arguments.items() if name != "latents"}
        while pending and self.generation_count < MAX_ATTEMPT_COUNT:
            retry = generate(**arguments)
            self.generation_count += 1
            for image_index in pending:
                # The other outputs, such as the safety checker's flags, also have one entry for each image.
                for values, new_values in zip(output[:], retry[:], strict=True):
                    if values is not None:
                        values[image_index] = new_values[image_index]
            pending = self._find_copies(self._index, retry[0], pending)
        if pending:
            raise MitigationError(
                f"{len(pending)} of {len(output[0])} images matched a training image in each of {MAX_ATTEMPT_COUNT} "
                "attempts, so none is returned. Reword the prompt."
            )
        return output

    def _find_copies(self, index: "CopyIndex", images: Any, image_indices: list[int]) -> list[int]:
        frames = _convert_to_bytes(images)[image_indices]
        frame_matches = find_training_matches(index, frames.reshape(-1, *frames.shape[2:]))
        matches = {row // frames.shape[1]: item for row, item in frame_matches.items()}
        self.matched_items += matches.values()
        return [image_indices[row] for row in matches]


def _convert_to_bytes(images: Any) -> np.ndarray:
    """Convert images or videos, as PIL images, an array or a tensor, to (count, frames, height, width, channels)."""
    if isinstance(images, torch.Tensor):
        images = images.detach().movedim(-3, -1).float().cpu().numpy()
    if isinstance(images, np.ndarray):
        return np.rint(255 * images.clip(0, 1)).astype(np.uint8).reshape(len(images), -1, *images.shape[-3:])
    return np.array([[*map(np.atleast_3d, item if isinstance(item, list) else [item])] for item in images])
