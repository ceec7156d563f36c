"""Non-memorizing generators and positive controls, built from real images so that the ground truth is known."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, shift

from byrote.copies.chance import estimate_chance_scores
from byrote.data.reading import read_samples
from byrote.features.augmentation import reencode_as_jpeg
from byrote.features.pool import Pool
from byrote.features.spaces import build_comparison
from byrote.runtime.progress import ignore_progress
from byrote.tasks.audit.null_distribution import build_null_distribution


def convert_to_uint8(images):
    return np.rint(images).clip(0, 255).astype(np.uint8)


def add_noise(images, rng, std):
    return convert_to_uint8(images + rng.normal(0, 255 * std, images.shape))


def shift_images(images, rng):
    """Shift each image by one or two pixels along each axis."""
    return np.stack([shift(image, rng.choice([-2, -1, 1, 2], 2), order=0) for image in images])


COPY_TRANSFORMS = {
    "exact": lambda images, rng: images,
    "noisy": lambda images, rng: add_noise(images, rng, 0.1),
    "very noisy": lambda images, rng: add_noise(images, rng, 0.2),
    "shifted": shift_images,
    "mirrored": lambda images, rng: images[:, :, ::-1],
}


def blur_images(images):
    return convert_to_uint8(gaussian_filter(images.astype(float), (0, 1, 1)))


def sample_underfit(images, rng):
    """Sample from a Gaussian with the mean and covariance of `images`, which are in neither split."""
    mean = images.mean(axis=0)
    weights = rng.standard_normal((len(images), len(images))) / np.sqrt(len(images))
    return convert_to_uint8(mean + np.tensordot(weights, images - mean, 1))


def sample_collapsed(images, rng):
    """Simulate mode collapse: repeat twenty images, each time with slight noise."""
    return add_noise(images[rng.integers(20, size=len(images))], rng, 0.05)


def quantize_to_symbols(images):
    """Quantize to sixteen symbols of three levels, so that most distances tie and many samples equal a real row."""
    return (images.reshape(-1, 4, 7, 4, 7).mean(axis=(2, 4)) * 3 / 256).astype(np.uint8).reshape(-1, 16)


def add_duplicates(images, rng):
    """Replace a tenth of the images with twenty frequent ones, which then occur in every split."""
    return np.where(rng.random((len(images), 1, 1)) < 0.1, images[rng.integers(20, size=len(images))], images)


def compress_images(images):
    return np.stack([np.asarray(reencode_as_jpeg(Image.fromarray(image))) for image in images])


def prepare_audit(train, holdout, sample_sets, seed, space="auto"):
    """Estimate the null distribution once, as `byrote.audit` does, and encode each of `sample_sets`."""
    comparison = build_comparison(
        [read_samples(images, "set") for images in (train, holdout, *sample_sets)], space, None, ignore_progress
    )
    pool = Pool(comparison.sets[:2], comparison.space, None, seed)
    return build_null_distribution(estimate_chance_scores(pool, len(sample_sets[0])), seed), comparison.sets[2:]
