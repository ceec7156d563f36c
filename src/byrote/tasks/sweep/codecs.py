"""Conversion of real items to model inputs, and of model samples to audit inputs."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from byrote.data.arrays import convert_array
from byrote.data.images import Images, convert_image_array
from byrote.data.samples import Matrix, Samples
from byrote.data.sequences import is_integer_valued
from byrote.diffusion import Denoiser
from byrote.diffusion.generation import convert_to_uint8
from byrote.errors import InputError
from byrote.models.symbols import one_hot
from byrote.tasks.sweep.candidates import require_finite

_MAX_IMAGE_SIZE = 256  # larger than any feature space compares or any report displays


class Codec(ABC):
    @abstractmethod
    def encode(self, samples: Samples, rows: np.ndarray) -> Tensor:
        """Encode `rows` of `samples` as clean model inputs, shape (len(rows), *shape)."""

    @abstractmethod
    def decode(self, x: Tensor) -> np.ndarray:
        """Convert the output of `generate_samples` to the values that are cached."""

    @abstractmethod
    def build_samples(self, values: np.ndarray, source: str) -> Samples: ...

    @abstractmethod
    def make_example(self) -> np.ndarray:
        """Make values in the format of `decode`, from which the feature space is chosen before any sampling."""


class _ImageCodec(Codec):
    """Preprocesses images as diffusers' training scripts do: short side resized, center cropped, scaled to [-1, 1]."""

    def __init__(self, denoiser: Denoiser, shape: tuple[int, ...]) -> None:
        self.denoiser, (self.channels, self.height, self.width) = denoiser, shape

    def encode(self, samples: Samples, rows: np.ndarray) -> Tensor:
        assert isinstance(samples, Images)
        mode, size = "L" if self.channels == 1 else "RGB", (self.width, self.height)
        cropped_images = [
            ImageOps.fit(samples.open(row).convert(mode), size, Image.Resampling.BILINEAR) for row in rows.tolist()
        ]
        pixels = torch.from_numpy(np.array(cropped_images)).reshape(len(rows), self.height, self.width, -1)
        images = pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        return self.denoiser.encode(images) if self.denoiser.picture_shape else images.reshape(-1, *self.denoiser.shape)

    def decode(self, x: Tensor) -> np.ndarray:
        images = x.reshape(len(x), self.channels, self.height, self.width)
        if (scale_factor := _MAX_IMAGE_SIZE / min(self.height, self.width)) < 1:
            images = torch.nn.functional.interpolate(images, scale_factor=scale_factor, mode="bilinear", antialias=True)
        return convert_to_uint8(require_finite(images))

    def build_samples(self, values: np.ndarray, source: str) -> Samples:
        return convert_image_array(values, source, np.asarray)

    def make_example(self) -> np.ndarray:
        return np.random.default_rng(0).integers(256, size=(1, self.height, self.width, self.channels), dtype=np.uint8)


class _FloatArrayCodec(Codec):
    """For an array that the model was trained on without preprocessing."""

    def __init__(self, denoiser: Denoiser, train: Matrix | Images, space: str) -> None:
        self.shape, self.train, self.space = denoiser.shape, train, space

    def encode(self, samples: Samples, rows: np.ndarray) -> Tensor:
        return torch.tensor(_get_values(samples)[rows], dtype=torch.float32).reshape(-1, *self.shape)

    def decode(self, x: Tensor) -> np.ndarray:
        return require_finite(x).reshape(-1, *_get_values(self.train).shape[1:]).numpy()

    def build_samples(self, values: np.ndarray, source: str) -> Samples:
        """Build the samples. Images use the training set's value range, since a poor model's range is unreliable."""
        if isinstance(self.train, Images):
            return convert_image_array(values, source, self.train.to_bytes)
        return convert_array(values, source, self.space)

    def make_example(self) -> np.ndarray:
        return _get_values(self.train)[:1].astype(np.float32) + 1e-3


class _SymbolCodec(Codec):
    def __init__(self, denoiser: Denoiser) -> None:
        self.length, self.n_symbols = denoiser.shape

    def encode(self, samples: Samples, rows: np.ndarray) -> Tensor:
        return one_hot(_get_values(samples)[rows], self.n_symbols)

    def decode(self, x: Tensor) -> np.ndarray:
        return require_finite(x).argmax(-1).numpy().astype(np.min_scalar_type(self.n_symbols - 1))

    def build_samples(self, values: np.ndarray, source: str) -> Samples:
        return convert_array(values, source, "symbols")

    def make_example(self) -> np.ndarray:
        return self.decode(torch.zeros(1, self.length, self.n_symbols))


def _get_values(samples: Samples) -> np.ndarray:
    values = getattr(samples, "values", None)
    return np.empty((0, 0)) if values is None else values


def choose_codec(denoiser: Denoiser, splits: list[Samples], space: str) -> Codec:
    train, shape, arrays = splits[0], denoiser.shape, [_get_values(split) for split in splits]
    if denoiser.objective == "logits" and len(shape) == 2:
        if all(
            array.shape[1:] == shape[:1] and is_integer_valued(array) and 0 <= array.min() <= array.max() < shape[1]
            for array in arrays
        ):
            return _SymbolCodec(denoiser)
        raise InputError(
            f"{train.source}: the model requires rows of {shape[0]} symbols from 0 to {shape[1] - 1}. "
            "Pass data in that format."
        )
    # Integers were scaled for training, and only images have a conventional scaling.
    is_model_input = not denoiser.picture_shape and all(
        array.dtype.kind == "f" and _is_shape_compatible(array.shape[1:], shape) for array in arrays
    )
    if is_model_input and isinstance(train, Matrix | Images):
        return _FloatArrayCodec(denoiser, train, space)
    image_shape = denoiser.picture_shape or (1, *shape)[-3:]
    if all(isinstance(split, Images) for split in splits) and len(image_shape) == 3 and image_shape[0] in (1, 3):
        return _ImageCodec(denoiser, image_shape)
    raise InputError(
        f"{train.source} contains {train.kind}, which are incompatible with a model of shape {shape}. Pass its "
        "training data as images or an array of floats, or sweep a directory of its samples."
    )


def _is_shape_compatible(item_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Test whether the shapes are equal up to flattening and axes of size 1."""
    first, second = ([size for size in dimensions if size > 1] for dimensions in (item_shape, shape))
    return first == second or (math.prod(item_shape) == math.prod(shape) and 1 in (len(first), len(second)))
