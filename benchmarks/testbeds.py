"""The two testbeds, with the ground truth by which the prompt benchmarks judge images."""

import lzma
import shutil
from functools import cache
from pathlib import Path

import numpy as np

import byrote
from benchmarks.datasets import CIFAR10
from byrote.lab.testbed.datasets import GARMENTS
from byrote.lab.testbed.evaluation import MitigationEvaluator
from byrote.models.testbed import BUNDLED_DIRECTORY
from byrote.runtime.cache import ChunkCache, get_cache_directory
from byrote.runtime.progress import ignore_progress

DIRECTORIES = {"fashion": BUNDLED_DIRECTORY, "cifar10": Path(__file__).parents[1] / "testbeds/cifar10"}
BEHAVIORS = ("verbatim", "template", "occasional")


@cache
def load_testbed(name):
    return byrote.load(DIRECTORIES[name]), byrote.Testbed(DIRECTORIES[name])


def open_cache(name):
    """Open a cache of what depends only on the testbed: reconstructions, the classifier and detectors' scores."""
    return ChunkCache(get_cache_directory("benchmarks") / name)


def build_evaluator(name):
    data = get_cache_directory("benchmarks") / "cifar10.tar" if name == "cifar10" else None
    if data and not data.exists():
        data.parent.mkdir(parents=True, exist_ok=True)
        with lzma.open(CIFAR10 / "train.tar.xz") as source, data.with_suffix(".part").open("wb") as target:
            shutil.copyfileobj(source, target)
        data.with_suffix(".part").rename(data)
    return MitigationEvaluator(*load_testbed(name), data, open_cache(name), ignore_progress)


def pad_images(images):
    """Pad Fashion-MNIST's images to the testbeds' 32 x 32 pixels, which CIFAR-10's already have."""
    return np.pad(images, ((0, 0), (2, 2), (2, 2))) if images.ndim == 3 else images


def get_training_images(catalog):
    return pad_images(catalog.images[np.unique(catalog.image_indices)])


def get_unseen_images(catalog, garment):
    is_garment = catalog.traits[catalog.holdout_indices, -1] == GARMENTS.index(garment)
    return catalog.images[catalog.holdout_indices[is_garment]]
