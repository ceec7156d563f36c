"""Normalization of thumbnails against changes that a copy may have: noise, exposure and contrast."""

import numpy as np

from byrote.features.augmentation import MIN_SHIFTABLE_SIZE
from byrote.runtime.jit import jit_kernel

_TARGET_STD = 32.0  # leaves four standard deviations on either side of mid-gray
_NOISE_STD = 8.0  # a smaller standard deviation is mostly noise, and is not amplified
_BRIGHTNESS_WEIGHT = 0.25  # enough to distinguish uniform images


def normalize_contrast(thumbnails: np.ndarray) -> np.ndarray:
    """Normalize thumbnails (b, image_size, image_size, channels), and flatten each to a uint8 row."""
    image_count, image_size, _, channels = thumbnails.shape
    images = np.array(thumbnails.reshape(image_count, image_size, image_size * channels), order="C")
    blur_weight = 0.25 if image_size >= MIN_SHIFTABLE_SIZE else 0.0
    return _blur_and_standardize(images, channels, blur_weight).reshape(image_count, image_size * image_size * channels)


@jit_kernel()
def _blur_and_standardize(images: np.ndarray, channels: int, weight: float) -> np.ndarray:
    """Blur with the kernel (weight, 1 - 2 weight, weight) along each axis, then standardize the mean and variance."""
    image_count, height, width = images.shape
    normalized = np.empty((image_count, height, width), np.uint8)
    line = np.empty(width + 2 * channels)
    blurred = np.empty((height, width))
    for image in range(image_count):
        total = square_sum = 0.0
        for y in range(height):
            above = images[image, max(y - 1, 0)]
            current = images[image, y]
            below = images[image, min(y + 1, height - 1)]
            for x in range(width):
                line[channels + x] = weight * above[x] + (1 - 2 * weight) * current[x] + weight * below[x]
            for channel in range(channels):
                line[channel], line[channels + width + channel] = line[channels + channel], line[width + channel]
            for x in range(width):
                value = weight * line[x] + (1 - 2 * weight) * line[channels + x] + weight * line[2 * channels + x]
                blurred[y, x] = value
                total += value
                square_sum += value * value
        mean = total / blurred.size
        gain = _TARGET_STD / np.sqrt(square_sum / blurred.size - mean**2 + _NOISE_STD**2)
        target_mean = 128.5 + _BRIGHTNESS_WEIGHT * (mean - 128)
        for y in range(height):
            for x in range(width):
                normalized[image, y, x] = min(max(target_mean + gain * (blurred[y, x] - mean), 0.0), 255.0)
    return normalized
