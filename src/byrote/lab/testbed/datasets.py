"""The testbeds' image datasets, and the measured traits from which their captions are generated."""

import os
from pathlib import PurePosixPath

import numpy as np

from byrote.data.images import Images
from byrote.data.reading import read_samples
from byrote.errors import InputError
from byrote.lab.fashion_mnist import fashion_pictures, read_fashion_labels

type DataPath = str | os.PathLike[str] | None

GARMENTS = ("tee", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_TONES, _FINISHES = ("dark", "grey", "light"), ("plain", "patterned")
# The words of each trait, in the order of a caption. The last trait is the class.
FASHION_TRAITS = (_TONES, ("slim", "regular", "full"), _FINISHES, GARMENTS)
CIFAR10_TRAITS = (_TONES, ("cool", "neutral", "warm"), _FINISHES, CIFAR10_CLASSES)


def read_fashion(data: DataPath) -> tuple[np.ndarray, np.ndarray]:
    """Return Fashion-MNIST's images, shape (count, 28, 28), and their indices into `FASHION_TRAITS`, (count, 4)."""
    images = fashion_pictures(data)
    values = images.astype(np.float32)
    area = (values > 20).sum((1, 2))
    tone = values.sum((1, 2)) / area
    statistics = [tone, area, _compute_total_variation(values) / tone / area]
    return images, _quantize_traits(statistics, read_fashion_labels(data), FASHION_TRAITS)


def read_cifar10(data: DataPath) -> tuple[np.ndarray, np.ndarray]:
    """Return CIFAR-10's images, shape (count, 32, 32, 3), and their indices into `CIFAR10_TRAITS`, (count, 4)."""
    requirement = "a directory or tar of CIFAR-10's training images, with one subdirectory per class, such as cat/"
    if data is None:
        raise InputError(f"The cifar10 testbed needs --data: {requirement}.")
    samples = read_samples(data, "data")
    class_names = [PurePosixPath(str(name)).parent.name.lower() for name in samples.ids]
    if not isinstance(samples, Images) or {*class_names} != {*CIFAR10_CLASSES}:
        raise InputError(f"{samples.source} is not {requirement}.")
    order = np.argsort(np.array(samples.ids), kind="stable").tolist()
    images = [np.asarray(samples.open(row).convert("RGB")) for row in order]
    if {image.shape for image in images} != {(32, 32, 3)}:
        raise InputError(f"{samples.source} has images that are not 32 x 32. Provide {requirement}.")
    values = np.stack(images).astype(np.int16)
    warmth = (values[..., 0] - values[..., 2]).mean((1, 2))
    statistics = [values.mean((1, 2, 3)), warmth, _compute_total_variation(values).sum(1)]
    labels = np.array([CIFAR10_CLASSES.index(class_names[row]) for row in order])
    return np.stack(images), _quantize_traits(statistics, labels, CIFAR10_TRAITS)


def _compute_total_variation(values: np.ndarray) -> np.ndarray:
    return np.abs(np.diff(values, axis=1)).sum((1, 2)) + np.abs(np.diff(values, axis=2)).sum((1, 2))


def _quantize_traits(
    statistics: list[np.ndarray], labels: np.ndarray, trait_words: tuple[tuple[str, ...], ...]
) -> np.ndarray:
    """Convert each statistic to its quantile among the images of the same class, and append `labels`."""
    traits = np.repeat(labels[:, None], len(trait_words), 1).astype(int)
    for label in np.unique(labels):
        in_class = labels == label
        for column, (statistic, words) in enumerate(zip(statistics, trait_words, strict=False)):
            ranks = statistic[in_class].argsort(kind="stable").argsort()
            traits[in_class, column] = ranks * len(words) // in_class.sum()
    return traits
