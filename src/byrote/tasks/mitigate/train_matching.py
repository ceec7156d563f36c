"""Matching of generated images against the user's training images."""

# The search takes a second to import.
__lazy_modules__ = ["byrote.copies.index", "byrote.copies.storage", "byrote.features.reference"]

import os
from pathlib import Path
from typing import Any

import numpy as np

from byrote.copies.index import CopyIndex
from byrote.copies.storage import is_index_file
from byrote.data.images import Images, convert_image_array
from byrote.errors import InputError
from byrote.features.reference import ReferenceSet
from byrote.runtime.progress import Progress

# Twice an audit's threshold: an autoencoder blurs a copy, and a false match only costs another generation.
_MATCH_THRESHOLD = 2 / 3


def index_training_images(train: Any, shape: tuple[int, int, int], seed: int, progress: Progress) -> "CopyIndex":
    """Index `train` for generated images of `shape`: (channels, height, width). It may be an index, or its file."""
    if isinstance(train, str | os.PathLike) and is_index_file(Path(train).expanduser()):
        train = CopyIndex.load(train)
    if isinstance(train, CopyIndex):
        if not train.train_hash:
            raise InputError("train: the index holds no images. Pass an index of the training images.")
        return train
    reference_set = ReferenceSet(train, space="pixels", seed=seed)
    if not isinstance(reference_set.train, Images):
        raise InputError(f"{reference_set.train.source}: it holds no images. Pass the training images.")
    example = np.random.default_rng(0).integers(256, size=(1, *shape[1:], shape[0]), dtype=np.uint8)
    return CopyIndex.from_reference_set(reference_set, _wrap_images(example), progress)


def find_training_matches(index: "CopyIndex", images: np.ndarray) -> dict[int, str]:
    """Map the index of each copy among `images`, which are bytes (count, height, width, channels), to its source.

    An image that is not square is also matched by three square crops, since a model extends what it memorized.
    """
    height, width = images.shape[1:3]
    side = min(height, width)
    corners = [((height - side) * step // 2, (width - side) * step // 2) for step in range(3 * (height != width))]
    sources: dict[int, str] = {}
    for view in (images, *(images[:, top : top + side, left : left + side] for top, left in corners)):
        matches = index.match(_wrap_images(view), _MATCH_THRESHOLD)
        copies = matches[matches.is_copy]
        for sample, item in zip(copies["sample"], copies.train_item, strict=True):
            # An image that looks like a contact sheet has a row for each tile.
            sources.setdefault(int(str(sample).partition("#")[0]), str(item))
    return dict(sorted(sources.items()))


def _wrap_images(images: np.ndarray) -> Images:
    return convert_image_array(images, "the samples", np.asarray)
