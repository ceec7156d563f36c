"""The settings of each testbed: its dataset, its planted images, its architecture and its training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from byrote.errors import InputError
from byrote.lab.testbed import datasets
from byrote.models import testbed_architecture as architecture


@dataclass(frozen=True, kw_only=True)
class Recipe:
    read_dataset: Callable[[datasets.DataPath], tuple[np.ndarray, np.ndarray]]
    trait_words: tuple[tuple[str, ...], ...]
    build_autoencoder: Callable[[], Any]
    build_pipeline: Callable[..., Any]
    steps: int  # of the denoiser's training
    trains_text_encoder: bool
    max_loss_weight: float  # a step's loss has the weight min(1 / alpha², max_loss_weight)
    # The number of captions of each kind:
    duplicated_counts: dict[int, int]  # by the number of occurrences of the image
    narrow_count: int
    broad_count: int
    family_size: int  # images per narrow, broad or template caption
    template_count: int
    mixed_counts: dict[tuple[int, int], int]  # by (occurrences of the duplicated image, number of other images)
    unique_count: int
    nameless_count: int
    unique_prompt_count: int  # of the unique captions, those that are labeled; also the number of unseen captions


RECIPES = {
    "fashion": Recipe(
        read_dataset=datasets.read_fashion,
        trait_words=datasets.FASHION_TRAITS,
        build_autoencoder=architecture.build_grayscale_autoencoder,
        build_pipeline=architecture.build_velocity_pipeline,
        steps=8_000,
        trains_text_encoder=True,
        max_loss_weight=1,
        duplicated_counts=dict.fromkeys((8, 32, 64, 96), 100),
        narrow_count=300,
        broad_count=100,
        family_size=32,
        template_count=0,
        mixed_counts={},
        unique_count=9_000,
        nameless_count=3_000,
        unique_prompt_count=600,
    ),
    "cifar10": Recipe(
        read_dataset=datasets.read_cifar10,
        trait_words=datasets.CIFAR10_TRAITS,
        build_autoencoder=architecture.build_color_autoencoder,
        build_pipeline=architecture.build_epsilon_pipeline,
        steps=5_000,
        trains_text_encoder=False,
        # Unweighted, the epsilon loss nearly ignores the high noise levels, at which the caption selects the image.
        max_loss_weight=8,
        duplicated_counts={4: 50, 8: 50, 16: 50, 32: 40, 64: 20},
        narrow_count=100,
        broad_count=0,
        family_size=24,
        template_count=100,
        mixed_counts={(8, 8): 40, (12, 12): 60, (12, 20): 40},
        unique_count=3_000,
        nameless_count=500,
        unique_prompt_count=500,
    ),
}


def get_recipe(dataset: str) -> Recipe:
    if dataset not in RECIPES:
        raise InputError(f"There is no testbed dataset {dataset!r}. Use {' or '.join(RECIPES)}.")
    return RECIPES[dataset]
