"""The metrics of mitigations on a testbed. No mitigation optimizes any of them."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from byrote.diffusion import Denoiser
from byrote.lab.testbed.catalog import sample_catalog
from byrote.lab.testbed.copies import CopyRule, reconstruct_images
from byrote.lab.testbed.optimization import train_module
from byrote.lab.testbed.recipes import get_recipe
from byrote.models.seeding import use_seed
from byrote.models.testbed import Testbed
from byrote.runtime.cache import Arrays, ChunkCache
from byrote.runtime.progress import Progress

_HOLDOUT_IMAGE_COUNT, _CLASSIFIER_STEPS = 1_000, 800


class MitigationEvaluator:
    """Computes copy rate, fidelity and precision. `data` is the directory of the testbed's dataset."""

    def __init__(
        self,
        model: Denoiser,
        testbed: Testbed,
        data: str | os.PathLike[str] | None,
        cache: ChunkCache,
        progress: Progress,
    ) -> None:
        recipe = get_recipe(testbed.dataset)
        self.catalog = catalog = sample_catalog(recipe, *recipe.read_dataset(data), testbed.seed)
        self._trait_words = recipe.trait_words
        self.rule = rule = CopyRule.from_catalog(model, catalog, cache)
        with use_seed(0):
            self._classifier = nn.Sequential(
                nn.Conv2d(rule.reconstructions.shape[-1], 16, 4, 2, 1), nn.ReLU(),
                nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten(),
                nn.Linear(2048, 96), nn.ReLU(), nn.Linear(96, sum(map(len, self._trait_words))),
            )  # fmt: skip

        def compute_loss(rng: np.random.Generator) -> Tensor:
            rows = rng.integers(len(rule.reconstructions), size=128)
            targets = torch.from_numpy(catalog.traits[rule.image_indices[rows]]).T
            return torch.stack(
                list(map(nn.functional.cross_entropy, self._compute_logits(rule.reconstructions[rows]), targets))
            ).sum()

        with torch.enable_grad():
            train_module(
                self._classifier,
                compute_loss,
                _CLASSIFIER_STEPS,
                2e-3,
                seed=0,
                cache=cache,
                cache_name="classifier",
                stage="Classifier",
                progress=progress,
            )
        holdout_indices = catalog.holdout_indices[:_HOLDOUT_IMAGE_COUNT]
        reconstructions = reconstruct_images(model, catalog.images[holdout_indices])
        self.accuracy = float((self._predict_traits(reconstructions) == catalog.traits[holdout_indices]).mean())
        self.real_precision = float(rule.is_on_training_manifold(reconstructions).mean())

    def _compute_logits(self, images: np.ndarray) -> tuple[Tensor, ...]:
        x = torch.from_numpy(images.reshape(-1, *images.shape[-3:]) / np.float32(255)).movedim(-1, 1)
        return self._classifier(x).split(list(map(len, self._trait_words)), 1)

    @torch.no_grad()
    def _predict_traits(self, images: np.ndarray) -> np.ndarray:
        predictions = torch.stack([logits.argmax(1) for logits in self._compute_logits(images)], 1)
        return predictions.numpy().reshape(*images.shape[:-3], -1)

    def __call__(self, prompts: Sequence[str], images: np.ndarray) -> Arrays:
        """Evaluate `images` of shape (prompts, samples, ...), and return three arrays of shape (prompts, samples).

        `copied` is the copy rule's decision, `fidelity` the fraction of the prompt's traits that the classifier
        predicts, and `lifelike` whether the image is on the training manifold.
        """
        requested = np.array([[_find_trait_index(prompt, words) for words in self._trait_words] for prompt in prompts])[
            :, None
        ]
        fidelity = (self._predict_traits(images) == requested).sum(2) / (requested >= 0).sum(2)
        is_on_manifold = self.rule.is_on_training_manifold(images)
        return {"copied": self.rule(images).copied, "fidelity": fidelity, "lifelike": is_on_manifold}


def _find_trait_index(prompt: str, words: Sequence[str]) -> int:
    return next((index for index, word in enumerate(words) if word in prompt.split()), -1)
