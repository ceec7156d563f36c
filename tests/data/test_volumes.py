"""Volumes in arrays, .npy files and NIfTI files."""

import sys

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import byrote
from byrote.data.reading import read_samples
from byrote.data.volumes import resample_to_common_grid


@pytest.fixture
def volumes(rng):
    fields = gaussian_filter(rng.standard_normal((90, 8, 10, 12)), (0, 1, 1, 1))
    return (fields / fields.std()).astype(np.float32)


def write_npy_files(directory, volumes):
    directory.mkdir()
    for index, volume in enumerate(volumes):
        np.save(directory / f"{index:02d}.npy", volume)
    return directory


def write_nifti(path, voxels, affine=None):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def test_all_layouts_give_same_rows(volumes, tmp_path):
    expected = read_samples(volumes, "train")
    assert (expected.values.shape, expected.records.values.shape) == ((90, 960), volumes.shape)
    directory = write_npy_files(tmp_path / "set", volumes)
    paths = sorted(directory.iterdir())
    for data in (volumes[:, None], volumes[..., None], directory, directory / "*.npy", paths):
        np.testing.assert_array_equal(read_samples(data, "train").values, expected.values)


def test_copies_with_other_scale_and_resolution_are_copying(volumes):
    train, holdout, unseen = np.split(volumes, 3)
    assert byrote.audit(train, unseen, holdout).verdict not in ("copying", "biased")
    generated = 1000 + 300 * np.concatenate([train[:20], unseen[20:]]).repeat(2, axis=1)
    result = byrote.audit(train, generated, holdout)
    assert (result.verdict, result.n_train) == ("copying", 30)


def test_large_volumes_are_area_averaged(volumes):
    small = read_samples(volumes[:2], "train")
    large = read_samples(volumes[:2].repeat(8, axis=1).repeat(16, axis=3), "generated")
    assert large.grid_shape == (32, 10, 32)
    small, large = resample_to_common_grid([small, large])
    assert (small.values * large.values).mean(axis=1).min() > 0.99


def test_windowed_volume_stays_close(volumes):
    hounsfield = np.pad(40 + 50 * volumes[:2], [(0, 0), (1, 1), (1, 1), (1, 1)], constant_values=-1000)
    original, windowed = (read_samples(array, "train").values for array in (hounsfield, hounsfield.clip(-160, 240)))
    assert (original * windowed).mean(axis=1).min() > 0.97


def test_constant_volume_is_zero():
    assert not read_samples(np.full((1, 70, 33, 9), 0.3), "train").values.any()


def test_directory_has_metadata_and_lists_ignored_files(volumes, tmp_path):
    directory = write_npy_files(tmp_path / "set", [volumes[0], volumes[1].repeat(3, axis=0)])
    np.save(directory / "labels.npy", [0, 1])
    (directory / "metadata.csv").write_text("file_name,patient\n01.npy,b\n00.npy,a\n")
    samples = read_samples(directory, "train")
    assert (samples.ids, samples.fields) == (["00.npy", "01.npy"], {"patient": ["a", "b"]})
    assert samples.notes[0].names == ("labels.npy",)


def test_standardized_volumes_are_not_compared_with_raw_rows(volumes):
    with pytest.raises(byrote.InputError, match=r"contains rows of numbers, but .* contains volumes"):
        byrote.audit(volumes, volumes.reshape(90, -1))


def test_nan_is_rejected(volumes):
    volumes[3, 1, 2, 3] = np.nan
    with pytest.raises(byrote.InputError, match="volume 3 contains NaN"):
        read_samples(volumes, "train")


def test_nifti_is_read_in_canonical_orientation(volumes, tmp_path):
    write_nifti(tmp_path / "a.nii", volumes[0][..., None])
    affine = np.array([[0, 1, 0, 0], [0, 0, 1, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])
    write_nifti(tmp_path / "b.nii.gz", volumes[0].transpose(2, 0, 1)[::-1], affine)
    np.testing.assert_array_equal(read_samples(tmp_path, "train").values, read_samples(volumes[[0, 0]], "train").values)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("byte_count", [0, 100, 2000])
def test_truncated_nifti_is_rejected(volumes, tmp_path, name, byte_count):
    path = write_nifti(tmp_path / name, volumes[0])
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(byrote.InputError, match=rf"{name} cannot be read \(truncated"):
        read_samples(path, "train")


def test_nifti_time_series_is_rejected(volumes, tmp_path):
    with pytest.raises(byrote.InputError, match="must be one volume"):
        read_samples(write_nifti(tmp_path / "a.nii", volumes), "train")


def test_missing_nibabel_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    (tmp_path / "a.nii").touch()
    with pytest.raises(byrote.InputError, match=r"pip install 'byrote\[medical\]'"):
        read_samples(tmp_path, "train")
