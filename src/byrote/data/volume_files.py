"""Reader for volumes in separate files: NIfTI, or one .npy per volume."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from byrote.data.directories import METADATA_NAMES, is_hidden, read_metadata
from byrote.data.extras import import_medical_library
from byrote.data.files import get_data_suffix, translate_read_errors
from byrote.data.image_files import has_image_suffix
from byrote.data.samples import Note, Samples
from byrote.data.volumes import Shape, Volumes, build_volumes, find_volume_shape
from byrote.errors import InputError

_MAX_NIFTI_VOXELS = 2**30


def is_nifti(name: str) -> bool:
    return get_data_suffix(name) == ".nii"


def has_volume_suffix(name: str) -> bool:
    return is_nifti(name) or name.lower().endswith(".npy")


def read_volume_files(
    names: list[str], get_path: Callable[[str], Path], source: str, is_listed: bool = False
) -> Volumes | None:
    """Read the volumes among `names`, or return None unless they outnumber the images.

    `is_listed` means that the user listed each file, so files in hidden directories are read too.
    """
    visible_names = [name for name in names if not is_hidden(Path(name).name if is_listed else name)]
    candidates = [name for name in visible_names if has_volume_suffix(name)]
    if not candidates or len(candidates) <= (
        image_count := sum(has_image_suffix(Path(name)) for name in visible_names)
    ):
        return None
    shapes = {name: shape for name in candidates if (shape := _read_shape(get_path(name), f"{source}: {name}"))}
    # A single .npy with three axes is more likely a stack of images.
    if len(shapes) <= max(image_count, 0 if any(map(is_nifti, shapes)) else 1):
        return None
    volume_names = list(shapes)
    metadata_names = [name for name in visible_names if Path(name).name.lower() in METADATA_NAMES]
    records = Samples(source=source, ids=volume_names)
    if ignored_names := tuple(name for name in names if name not in shapes and name not in metadata_names):
        records.notes.append(
            Note("Files that are not volumes, or are in hidden directories, were ignored", ignored_names)
        )
    records.fields = read_metadata(metadata_names, volume_names, get_path, source, records.notes)

    def load_volume(row: int) -> np.ndarray:
        name = volume_names[row]
        return (_load_nifti if is_nifti(name) else _load_npy)(get_path(name), f"{source}: {name}").reshape(shapes[name])

    return build_volumes(records, load_volume, list(shapes.values()))


def _read_shape(path: Path, source: str) -> Shape | None:
    """Read a volume's shape from its header, in canonical axis order. Returns None for a .npy that is not a volume."""
    if not is_nifti(path.name):
        array = _load_npy(path, source)
        return find_volume_shape(array.shape) if array.dtype.kind in "biuf" else None
    with _open_nifti(path, source) as (image, orientation):
        return tuple(int((*image.shape, 1, 1)[axis]) for axis in np.argsort(orientation[:, 0]))


def _load_npy(path: Path, source: str) -> np.ndarray:
    with translate_read_errors(source):
        return np.lib.format.open_memmap(path, mode="r").view(np.ndarray)


def _load_nifti(path: Path, source: str) -> np.ndarray:
    """Load the scaled voxels, with the axes toward right, anterior and superior."""
    with _open_nifti(path, source) as (image, orientation):
        voxels = np.asarray(image.dataobj).reshape((*image.shape, 1, 1)[:3])
        return import_medical_library("nibabel", source).apply_orientation(voxels, orientation)


@contextmanager
def _open_nifti(path: Path, source: str) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield the lazily loaded image, and the transform of its axes to the canonical orientation."""
    nibabel = import_medical_library("nibabel", source)
    try:
        image = nibabel.load(path)
        if np.prod(image.shape[3:]) != 1 or image.get_data_dtype().kind not in "biuf":
            raise InputError(
                f"{source} has shape {image.shape} and dtype {image.get_data_dtype()}, but must be one volume of real "
                "numbers. Save each time point or channel in a separate file."
            )
        if min(image.shape) < 1:
            raise ValueError
        if np.prod(image.shape, dtype=float) > _MAX_NIFTI_VOXELS:
            raise MemoryError
        yield image, nibabel.io_orientation(image.affine)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{source} is too large to decode safely. Downsample it.") from error
    except Exception as error:  # nibabel's errors have no common base class
        cause = getattr(error, "strerror", None) or "truncated or invalid NIfTI"
        raise InputError(f"{source} cannot be read ({cause}). Replace or remove it.") from error
