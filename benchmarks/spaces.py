"""Retrieval of transformed copies of photos in each feature space. It is why `auto` compares images by pixels."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from benchmarks.datasets import read_photo_tiles
from benchmarks.scenarios import add_noise, prepare_audit
from byrote.copies.scores import score_neighbors
from byrote.features.augmentation import reencode_as_jpeg
from byrote.runtime.context import NO_CONTEXT

COPY_COUNT = 40
rng = np.random.default_rng(0)


def crop_randomly(image, fraction):
    left, top = rng.random(2) * (1 - fraction) * image.size
    return image.resize(
        image.size, Image.BICUBIC, (left, top, left + fraction * image.width, top + fraction * image.height)
    )


def crop_square(image):
    left = int(rng.integers(image.width - image.height + 1))
    return image.crop((left, 0, left + image.height, image.height))


TRANSFORMS = {
    "JPEG, quality 60": lambda image: reencode_as_jpeg(image, 60),
    "mirrored": ImageOps.mirror,
    "square crop": crop_square,
    "cropped to 90%": lambda image: crop_randomly(image, 0.9),
    "square, 93%, mirrored, JPEG": lambda image: reencode_as_jpeg(
        ImageOps.mirror(crop_randomly(crop_square(image), 0.93))
    ),
    "noise of 12 levels": lambda image: Image.fromarray(add_noise(np.asarray(image), rng, 12 / 255)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "brighter, less contrast": lambda image: image.point(lambda value: 0.8 * value + 40),
    "turned by 5 degrees": lambda image: crop_randomly(image.rotate(5, Image.BILINEAR), 0.9),
    "cropped to 70%": lambda image: crop_randomly(image, 0.7),
    "cropped to 50%": lambda image: crop_randomly(image, 0.5),
}


def evaluate_space(space, train, holdout, sample_sets):
    null_distribution, encoded = prepare_audit(train, holdout, sample_sets, 0, space)
    for samples in encoded:
        neighbor_scores = score_neighbors(
            null_distribution.pool, samples.rows, NO_CONTEXT, "", median_fifth_distance=null_distribution.fifth_distance
        )
        top1_rate = np.mean(neighbor_scores.neighbors.ids[:, 0] == null_distribution.pool.item_of_row[:COPY_COUNT])
        yield f"{top1_rate:.0%}, {np.median(neighbor_scores.scores):.2f}"


if __name__ == "__main__":
    tiles = read_photo_tiles(half=1)
    tiles = [tiles[index] for index in rng.permutation(len(tiles))]
    train, holdout = tiles[::2], tiles[1::2]
    sample_sets = [[transform(image) for image in train[:COPY_COUNT]] for transform in TRANSFORMS.values()]
    columns = [list(evaluate_space(space, train, holdout, sample_sets)) for space in ("pixels", "dinov2")]
    print(f"{COPY_COUNT} copies in a pool of {len(tiles)}: how often the source is nearest, and the median score.\n")
    print("| Change | pixels | dinov2 |\n|---|---|---|")
    for cells in zip(TRANSFORMS, *columns, strict=True):
        print(f"| {' | '.join(cells)} |")
