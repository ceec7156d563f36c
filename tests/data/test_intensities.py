"""High-bit-depth images keep their contrast in 8 bits."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from byrote import InputError
from byrote.data.intensities import reduce_bit_depth
from byrote.data.reading import read_samples

IS_TISSUE = np.hypot(*np.mgrid[-1:1:64j, -1:1:64j]) < 0.8


@pytest.fixture
def slices(rng):
    """Four slices of soft tissue in air, in Hounsfield units."""
    fields = gaussian_filter(rng.standard_normal((4, 64, 64)), (0, 3, 3))
    return np.where(IS_TISSUE, 40 + 50 * fields / fields.std(), -1000).round()


def read_pixels(data, row=0):
    return np.asarray(read_samples(data, "train").open(row))


@pytest.mark.parametrize("outlier", [-1000, -32768, 30000])
def test_slice_resembles_its_soft_tissue_window(slices, outlier):
    windowed = slices[0].clip(-160, 240)
    slices[0, 0, :4] = outlier
    pixels = read_pixels(slices.astype(np.int16))
    assert pixels[IS_TISSUE].std() > 30
    assert np.corrcoef(pixels[1:].ravel(), windowed[1:].ravel())[0, 1] > 0.97


def test_mapping_is_independent_of_format_offset_and_other_images(slices, tmp_path):
    expected = read_pixels(slices.astype(np.int16))
    Image.fromarray((slices[0] + 32768).astype(np.uint16)).save(tmp_path / "unsigned.png")
    Image.fromarray(slices[0].astype(np.float32)).save(tmp_path / "float.tif")
    slices[1:] *= 3
    for data in (slices, slices[:1], tmp_path / "unsigned.png", tmp_path / "float.tif"):
        np.testing.assert_array_equal(read_pixels(data), expected)


@pytest.mark.parametrize(("low", "high"), [(0, 65535), (30000, 30255), (-500, 3000)])
def test_linear_gradient_stays_linear(low, high):
    pixels = reduce_bit_depth(np.linspace(low, high, 4096).round().reshape(64, 64))
    np.testing.assert_allclose(pixels.ravel(), np.linspace(0, 255, 4096), atol=1.01)


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_widened_8_bit_image_is_restored(rng, factor):
    pixels = rng.integers(100, 110, (16, 16), np.uint16)
    np.testing.assert_array_equal(reduce_bit_depth(pixels * factor), pixels)


@pytest.mark.parametrize(("value", "expected"), [(-1000, 0), (32808, 128)])
def test_constant_image_stays_constant(value, expected):
    assert (reduce_bit_depth(np.full((8, 8), value)) == expected).all()


@pytest.mark.parametrize(("channel_count", "std"), [(1, 0.225), (3, 0.225), (3, 1 / 255)])
def test_mean_subtracted_floats_are_rejected(rng, channel_count, std):
    with pytest.raises(InputError, match="Undo the normalization"):
        read_samples((rng.random((4, channel_count, 16, 16)) - 0.45) / std, "train")
