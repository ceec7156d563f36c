"""3-D volumes in a normal form: downsampled to a common grid, and standardized."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from byrote.data.intensities import fit_tone_curve
from byrote.data.samples import Matrix, Note, Samples
from byrote.errors import InputError
from byrote.runtime.spool import concatenate_blocks, iterate_blocks
from byrote.runtime.threads import map_in_threads

type Shape = tuple[int, ...]

_MAX_GRID_SIZE = 32
_MAX_CHANNEL_COUNT = 4


@dataclass(kw_only=True)
class Volumes(Matrix):
    """Volumes as rows of `values`, which cannot be converted back.

    `records` has the input for writers: a `Matrix` of the original array, or plain `Samples` with the file paths.
    """

    kind = "volumes"
    grid_shape: Shape


def find_volume_shape(shape: Shape) -> Shape | None:
    """Return the three spatial axes of one item's `shape`, or None if it is not a volume with one channel."""
    if len(shape) == 4 and 1 in (shape[0], shape[3]):
        shape = shape[1:] if shape[0] == 1 else shape[:3]
    return shape if len(shape) == 3 and min(shape) > _MAX_CHANNEL_COUNT else None


def convert_volume_array(array: np.ndarray, shape: Shape, source: str) -> Volumes:
    """Convert an array whose items are volumes of `shape`, with or without a channel axis."""
    original = Matrix(source=source, ids=range(len(array)), values=array)
    return build_volumes(original, lambda row: array[row].reshape(shape), [shape])


def build_volumes(records: Samples, load_volume: Callable[[int], np.ndarray], shapes: Sequence[Shape]) -> Volumes:
    """Load and reduce the volumes of `records`, one per thread at a time, to the median of `shapes` or less."""
    grid_shape = tuple(np.minimum(np.median(shapes, axis=0), _MAX_GRID_SIZE).astype(int).tolist())

    def encode_volume(row: int) -> np.ndarray:
        volume = load_volume(row)
        # The tone curve comes before the last averaging step, which would fill the gaps that it removes.
        with np.errstate(invalid="ignore", over="ignore"):
            volume = _resample(volume, tuple(min(size, 2 * _MAX_GRID_SIZE) for size in volume.shape))
        if not np.isfinite(volume).all():
            raise InputError(
                f"{records.source}: volume {records.ids[row]} contains NaN or infinite values. "
                "Replace them with the background value, or remove it."
            )
        return _resample_to_row(np.interp(volume, *fit_tone_curve(volume)), grid_shape)

    values = concatenate_blocks(map_in_threads(encode_volume, range(len(records))))
    note = Note("Items were read as 3-D volumes, and each was standardized")
    return Volumes(
        source=records.source,
        ids=records.ids,
        fields=records.fields,
        notes=[*records.notes, note],
        records=records,
        values=values,
        grid_shape=grid_shape,
    )


def resample_to_common_grid(sets: Sequence[Volumes]) -> list[Volumes]:
    """Resample all sets to the lowest resolution among them, on each axis."""
    shape = tuple(np.min([volumes.grid_shape for volumes in sets], axis=0).tolist())

    def resample_set(volumes: Volumes) -> Volumes:
        rows = (_resample_to_row(row.reshape(volumes.grid_shape), shape) for row in volumes.values)
        return replace(volumes, values=concatenate_blocks(rows), grid_shape=shape)

    return [volumes if volumes.grid_shape == shape else resample_set(volumes) for volumes in sets]


def _resample_to_row(volume: np.ndarray, shape: Shape) -> np.ndarray:
    """Resample to `shape`, and return a row (1, voxel count) of mean 0 and variance 1, or zeros if it is constant."""
    row = _resample(volume, shape).reshape(1, math.prod(shape))
    return ((row - row.mean()) / (row.std() or 1)).astype(np.float32)


def _resample(volume: np.ndarray, shape: Shape) -> np.ndarray:
    """Resample by area averaging, relative to the first voxel. A memory-mapped volume is read in slabs."""
    depth_weights, row_weights, column_weights = map(_compute_area_weights, volume.shape, shape)
    # Without the offset, rounding errors would give a constant volume a pattern that standardizing amplifies.
    offset = float(volume[0, 0, 0])
    slabs = [
        row_weights @ np.subtract(slab, offset, dtype=np.float64, order="C") @ column_weights.T
        for slab in iterate_blocks(volume)
    ]
    return np.tensordot(depth_weights, np.concatenate(slabs), 1)


def _compute_area_weights(input_size: int, output_size: int) -> np.ndarray:
    """Compute the fraction of each output cell that each input cell covers, shape (output_size, input_size)."""
    edges = np.linspace(0, input_size, output_size + 1)
    return np.diff((edges[:, None] - np.arange(input_size)).clip(0, 1), axis=0) * (output_size / input_size)
