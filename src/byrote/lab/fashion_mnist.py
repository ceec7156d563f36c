"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT license), and the paper's discrete version of it."""

import hashlib
import http.client
import io
import math
import os
import urllib.request
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from byrote.data.files import read_blocks
from byrote.errors import InputError
from byrote.runtime.atomic import write_atomically
from byrote.runtime.cache import get_cache_directory

BASE_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
# Checksums of the decompressed files, because mirrors compress them differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
}
_LABELS_SHA256 = {
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_IMAGE_SIZE, _MAX_DOWNLOAD_BYTES = 28, 2**26


def fashion_pictures(folder: str | os.PathLike[str] | None = None) -> np.ndarray:
    """Read all images of Fashion-MNIST, the training set first, and verify their SHA-256.

    Args:
        folder: The directory of the idx files, gzipped or not, or torchvision's root directory. If None, they come
            from Debian's `dataset-fashion-mnist` or, without it, are downloaded once into byrote's cache.

    Returns:
        Grayscale images as uint8, shape (70_000, 28, 28).

    Raises:
        InputError: If a file is missing or unreadable, has a wrong checksum or cannot be downloaded.

    Example:
        >>> from byrote.lab import fashion_pictures
        >>> fashion_pictures().shape
        (70000, 28, 28)
    """
    return _read_idx_files(folder, list(SHA256), header_bytes=16).reshape(-1, _IMAGE_SIZE, _IMAGE_SIZE)


def read_fashion_labels(directory: str | os.PathLike[str] | None = None) -> np.ndarray:
    """Read each image's class, from 0 to 9, shape (70_000,)."""
    return _read_idx_files(directory, list(_LABELS_SHA256), header_bytes=8)


def _read_idx_files(directory: str | os.PathLike[str] | None, names: list[str], header_bytes: int) -> np.ndarray:
    if directory is None and not DEBIAN_DIRECTORY.is_dir():
        contents = [_download_file(name) for name in names]
    else:
        contents = [_read_local_file(Path(directory or DEBIAN_DIRECTORY), name) for name in names]
    return np.concatenate([np.frombuffer(content, np.uint8, offset=header_bytes) for content in contents])


def as_sequences(pictures: np.ndarray, side: int = 20, levels: int = 6, patch: int = 1) -> np.ndarray:
    """Convert grayscale images to symbol sequences: resize bilinearly, quantize uniformly and flatten by patch.

    Args:
        pictures: Grayscale images as uint8, shape (count, height, width).
        side: The side length after resizing, in pixels.
        levels: The number of gray levels, from 2 to 256.
        patch: The side length of the square patches, whose pixels are consecutive in the sequence.

    Returns:
        Symbols as uint8 from 0 to `levels` - 1, shape (count, side**2).

    Raises:
        InputError: If `levels` is out of range or `patch` does not divide `side`.

    Example:
        >>> import numpy as np
        >>> from byrote.lab import as_sequences
        >>> as_sequences(np.full((1, 28, 28), 255, np.uint8), side=2).tolist()
        [[5, 5, 5, 5]]
    """
    if side % patch or not 2 <= levels <= 256:
        raise InputError(
            f"levels must be from 2 to 256 and patch must divide side, got levels={levels}, patch={patch} and "
            f"side={side}."
        )
    resized = np.array([Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR) for image in pictures])
    symbols = (np.arange(256) * levels // 256).astype(np.uint8)[resized]
    return symbols.reshape(-1, side // patch, patch, side // patch, patch).swapaxes(2, 3).reshape(len(resized), -1)


def convert_to_images(sequences: np.ndarray, levels: int = 6, patch: int = 1) -> np.ndarray:
    """Convert sequences of `as_sequences` to uint8 images, shape (count, side, side), with levels from 0 to 255."""
    side = math.isqrt(sequences.shape[1])
    symbols = sequences.reshape(-1, side // patch, side // patch, patch, patch).swapaxes(2, 3).reshape(-1, side, side)
    return np.linspace(0, 255, levels).astype(np.uint8)[symbols]


def _read_local_file(directory: Path, name: str) -> bytes:
    """Read the idx file `name` from `directory` or from torchvision's subdirectories of it."""
    subdirectories = ("", "raw", "FashionMNIST/raw")
    for file in (
        directory / subdirectory / f"{name}{suffix}" for subdirectory in subdirectories for suffix in ("", ".gz")
    ):
        if file.is_file():
            return _read_verified(file, name, str(file))
    raise InputError(f"{directory} has no {name}.gz. Pass the directory that contains Fashion-MNIST's idx files.")


def _download_file(name: str) -> bytes:
    file, url = get_cache_directory("fashion-mnist") / f"{name}.gz", f"{BASE_URL}/{name}.gz"
    if file.exists():
        return _read_verified(file, name, str(file))
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            compressed = response.read(_MAX_DOWNLOAD_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"{url} cannot be downloaded ({error}). Check the network connection, or pass the directory of the "
            "idx files as --data."
        ) from error
    content = _read_verified(io.BytesIO(compressed), name, url)
    write_atomically(file, compressed)
    return content


def _read_verified(file: Path | io.BytesIO, name: str, source: str) -> bytes:
    try:
        content = b"".join(read_blocks(file, source))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source} cannot be read ({error}). Download it again.") from error
    if hashlib.sha256(content).hexdigest() != (SHA256 | _LABELS_SHA256)[name]:
        raise InputError(
            f"{source} does not match Fashion-MNIST's SHA-256 checksum: it is corrupt, or is MNIST's file of the same "
            "name. Download it again."
        )
    return content
