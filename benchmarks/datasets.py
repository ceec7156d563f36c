"""The real data that the benchmarks read. None of it is part of the project."""

import io
import os
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from byrote.lab.fashion_mnist import DEBIAN_DIRECTORY, fashion_pictures

FASHION_DIRECTORY = Path(os.environ.get("FASHION_MNIST", DEBIAN_DIRECTORY))
CIFAR10 = Path(os.environ.get("CIFAR10", Path(__file__).parents[2] / "shared/data/cifar10"))
DREAMBOOTH = Path(os.environ.get("DREAMBOOTH", Path(__file__).parents[2] / "shared/data/images/dreambooth"))
TABLES = Path(os.environ.get("ADULT_TABLES", Path(__file__).parents[2] / "shared/data/tables"))


def read_fashion():
    """Read all 70,000 images of Fashion-MNIST (Xiao et al., 2017), from Debian's dataset-fashion-mnist."""
    return fashion_pictures(FASHION_DIRECTORY)


def read_cifar10(split):
    """Read the images of `train` or `test` (Krizhevsky, 2009), from a tar of JPEG files, as (n, 32, 32, 3)."""
    return np.stack(list(read_named_cifar10(split).values()))


def read_named_cifar10(split):
    with tarfile.open(CIFAR10 / f"{split}.tar.xz") as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    return {
        name.removeprefix("./"): np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
        for name, content in contents.items()
    }


def read_dreambooth(half):
    """Read the photos of every second DreamBooth subject (Ruiz et al., 2023). Settings were tuned on half 0."""
    subjects = sorted(path for path in DREAMBOOTH.iterdir() if path.is_dir())[half::2]
    duplicate = DREAMBOOTH / "dog5/03.jpg"  # a mirror image of 02.jpg
    return [
        [Image.open(file).convert("RGB") for file in sorted(subject.glob("*.jpg")) if file != duplicate]
        for subject in subjects
    ]


def resize_images(images, size, resampling=Image.Resampling.BILINEAR):
    return np.stack([np.asarray(Image.fromarray(image).resize((size, size), resampling)) for image in images])


def read_photo_tiles(half):
    """Crop 384 x 256 tiles from half 0 or 1 of Debian's JPEG wallpapers. Settings were tuned on half 0.

    The packages are mate-backgrounds, lomiri-wallpapers-16.04 and -20.04, plasma-workspace-wallpapers and
    ukui-wallpapers.
    """
    files = sorted(
        file for directory in ("backgrounds", "wallpapers") for file in Path("/usr/share", directory).rglob("*.jpg")
    )
    originals = [
        file
        for file in files
        if not file.is_symlink() and not any(word in file.name for word in ("screenshot", "Elephants_"))
    ]
    tiles = []
    for file in originals[half::2]:
        with Image.open(file) as image:
            if image.width < 1536 or image.width < image.height:
                continue
            photo = ImageOps.fit(image.convert("RGB"), (1536, 1024))
        tiles += [photo.crop((x, y, x + 384, y + 256)) for x in range(0, 1536, 384) for y in range(0, 1024, 256)]
    return [tile for tile in tiles if np.asarray(tile.convert("L")).std() > 12]  # excludes uniform tiles, such as sky
