"""Edits that turn a photo into a partial copy. Each takes the photo, unrelated photos and a random generator."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from byrote.features.augmentation import reencode_as_jpeg


def crop_image(image, others, rng, scale=0.5):
    left, top = rng.uniform(0, 1 - scale, 2)
    box = np.array([left, top, left + scale, top + scale]) * (2 * image.size)
    return image.resize(image.size, box=tuple(box))


def rotate_image(image, others, rng):
    return image.rotate(rng.choice([-30, 30]), Image.Resampling.BICUBIC)


def add_letterbox(image, others, rng):
    return ImageOps.expand(image, (0, round(0.39 * image.height))).resize(image.size)


def add_caption(image, others, rng):
    height = image.height // 4
    captioned = ImageOps.expand(image, (0, 0, 0, height), "white")
    ImageDraw.Draw(captioned).text((8, image.height), f"Photo {rng.integers(10**5)}", "black", font_size=0.6 * height)
    return captioned.resize(image.size)


def paste_into_other(image, others, rng):
    background = others[rng.integers(len(others))].resize(image.size)
    background.paste(image.reduce(2), tuple(rng.integers(np.array(image.size) // 2).tolist()))
    return background


def fill_template(image, others, rng):
    """Replace the central 60% of each side."""
    left, top = image.width // 5, image.height // 5
    filled = image.copy()
    filled.paste(others[rng.integers(len(others))].resize((3 * left, 3 * top)), (left, top))
    return filled


def shift_colors(image, others, rng):
    hsv = np.array(image.convert("HSV"))
    hsv[..., 0] += np.uint8(rng.integers(32, 96))
    return reencode_as_jpeg(Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB"), quality=20)


EDITS = {
    "50% crop": crop_image,
    "30° rotation": rotate_image,
    "Letterbox": add_letterbox,
    "Caption bar": add_caption,
    "Quarter-size paste": paste_into_other,
    "Template": fill_template,
    "JPEG and color shift": shift_colors,
}
