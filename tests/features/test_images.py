"""A set of images gives the same result in every supported format."""

import gzip
import io
import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.ndimage import convolve1d
from sklearn.datasets import load_digits

import byrote
from byrote.data.images import fingerprint_image, fingerprint_pixels
from byrote.data.reading import read_samples
from byrote.features.augmentation import PixelAugmenter, reencode_as_jpeg
from byrote.features.contrast import normalize_contrast
from byrote.features.dinov2 import Dinov2


def save_images(images, directory, suffix=".png", transform=lambda image: image, **options):
    for row, pixels in enumerate(images):
        path = directory / f"part{row // 50}" / f"{row:03}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        transform(Image.fromarray(pixels)).save(path, **options)
    return directory


def save_with_exif_rotation(images, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_images(images, path, transform=lambda image: image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def write_file(path, write, *arrays):
    write(path, *arrays)
    return path


def write_idx(images, path):
    header = bytes([0, 0, 8, images.ndim]) + np.array(images.shape, ">u4").tobytes()
    return write_file(
        path.with_suffix(".idx.gz"), lambda file: file.write_bytes(gzip.compress(header + images.tobytes()))
    )


def move_channels_first(images):
    return images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)


FORMATS = {
    "png directory": save_images,
    "upper-case tiff": lambda images, path: save_images(images, path, ".TIFF"),
    "lossless webp": lambda images, path: save_images(images, path, ".webp", lossless=True),
    "opaque alpha": lambda images, path: save_images(images, path, transform=lambda image: image.convert("RGBA")),
    "exif rotation": save_with_exif_rotation,
    "zip": lambda images, path: shutil.make_archive(path, "zip", save_images(images, path)),
    "npy in [0, 1]": lambda images, path: write_file(path.with_suffix(".npy"), np.save, images / 255),
    "npz with labels": lambda images, path: write_file(path.with_suffix(".npz"), np.savez, images, range(len(images))),
    "idx": write_idx,
    "16 bits": lambda images, path: images.astype(np.uint16) * 257,
    "tensor in [-1, 1]": lambda images, path: torch.tensor(move_channels_first(images)) / 127.5 - 1,
    "PIL images": lambda images, path: [Image.fromarray(pixels).convert("RGB") for pixels in images],
}


@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("is_color", [True, False])
def test_all_formats_give_same_result(scenes, tmp_path, input_format, is_color):
    images = scenes[:, :15, :15] if is_color else scenes[:, :15, :15, 0]  # too small for the slow alignment
    sets = [images[:60], np.concatenate([images[:10], images[120:150]]), images[60:120]]
    expected = byrote.audit(*sets)
    assert (expected.verdict, expected.verbatim_train) == ("copying", 10)
    for changed_index in range(3):
        inputs = [
            FORMATS[input_format](image_set, tmp_path / str(changed_index)) if index == changed_index else image_set
            for index, image_set in enumerate(sets)
        ]
        result = byrote.audit(*inputs)
        assert (result.checks, result.input_hashes) == (expected.checks, expected.input_hashes)


def test_flattened_images_are_detected_as_images(scenes):
    sets = np.split(scenes[..., 0], 3)
    assert byrote.audit(*(images.reshape(100, -1) for images in sets)).checks == byrote.audit(*sets).checks


def test_images_with_small_value_range_pass_positive_control(rng):
    result = byrote.audit(*np.split(rng.permutation(load_digits().images), 3))
    assert not next(check for check in result.checks if check.name == "planted_control").fired


def crop_image(image):
    return image.crop((6, 2, image.width - 8, image.height - 6))


TRANSFORMS = {
    "mirrored": ImageOps.mirror,
    "cropped": crop_image,
    "re-encoded": lambda image: reencode_as_jpeg(image, 50),
    "brightened": lambda image: image.point(lambda value: 0.8 * value + 45),
    "square, small, mirrored": lambda image: ImageOps.mirror(image.crop((10, 0, 138, 128)).resize((64, 64))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_copies_of_photos_are_detected_by_default(scenes, transform):
    photos = [Image.fromarray(scene).resize((192, 128), Image.Resampling.BICUBIC) for scene in scenes[:130]]
    result = byrote.audit(
        photos[:50], [TRANSFORMS[transform](photo) for photo in photos[:15] + photos[100:]], photos[50:100]
    )
    assert result.verdict == "copying"
    assert {(pair.generated, pair.train) for pair in result.leaks} >= {(row, row) for row in range(15)}


def test_dinov2_finds_mirrored_copies_and_then_needs_only_its_cache(scenes, monkeypatch):
    sets = scenes[:12], np.concatenate([scenes[:10, :, ::-1], scenes[24:28]]), scenes[12:24]
    try:
        result = byrote.audit(*sets, space="dinov2")
    except byrote.InputError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    assert result.verdict == "copying"
    assert {(pair.generated, pair.train, pair.distance) for pair in result.closest[:10]} == {
        (n, n, 0) for n in range(10)
    }
    monkeypatch.delattr("byrote.features.dinov2.Dinov2.embed")
    assert byrote.audit(*sets, space="dinov2") == result


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_half_precision_changes_features_far_less_than_jpeg(scenes, device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    monkeypatch.setattr("byrote.features.dinov2.get_default_device", lambda: device)
    images = [Image.fromarray(scene).resize((56, 56)) for scene in scenes[:2]]
    embed = Dinov2().embed
    pixels = np.array(images)
    try:
        float32_features, float16_features = (embed(pixels, half) for half in (False, True))
    except byrote.InputError as error:
        pytest.skip(str(error))
    jpeg_features = embed(np.array([reencode_as_jpeg(image, 95) for image in images]), False)
    assert (
        0
        < np.linalg.norm(float16_features - float32_features, axis=1).max()
        < 0.1 * np.linalg.norm(jpeg_features - float32_features, axis=1).min()
    )


def test_contrast_normalization_matches_formula(scenes):
    blurred = scenes[:5].astype(float)
    for axis in (1, 2):
        blurred = convolve1d(blurred, [0.25, 0.5, 0.25], axis, mode="nearest")
    blurred = blurred.reshape(5, -1)
    mean, variance = blurred.mean(axis=1, keepdims=True), blurred.var(axis=1, keepdims=True)
    expected = 128 + (mean - 128) / 4 + 32 * (blurred - mean) / np.sqrt(variance + 64)
    np.testing.assert_allclose(normalize_contrast(scenes[:5]), expected.clip(0, 255), atol=0.501)


def test_views_contain_every_small_shift_and_its_mirror(scenes):
    views = {view.tobytes() for view in PixelAugmenter(32, 3)(scenes[:1].reshape(1, -1))[0]}
    padded = np.pad(scenes[0], ((2, 2), (2, 2), (0, 0)), "edge")
    windows = [padded[top : top + 32, left : left + 32] for top in range(5) for left in range(5)]
    assert {view.tobytes() for window in windows for view in (window, window[:, ::-1])} <= views


def test_ignored_files_are_listed_and_metadata_provides_captions_and_groups(scenes, tmp_path):
    for name, images in (("train", scenes[:40]), ("holdout", scenes[40:80])):
        directory = save_images(images, tmp_path / name)
        lines = [
            {"file_name": f"part0/{n:03}.png", "text": f"view {n}", "Patient": f"{name}{n // 2}"} for n in range(40)
        ]
        (directory / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "train/notes.txt").write_text("not an image")
    result = byrote.audit(tmp_path / "train", scenes[7:8], tmp_path / "holdout", groups="patient")
    assert [note.names for note in result.notes] == [("notes.txt",)]
    assert (result.closest[0].train, result.exhibits[0].captions) == ("part0/007.png", ["", "view 7"])
    assert "1 training and 0" in result.checks[0].evidence
    with pytest.raises(byrote.InputError, match="group 'part0' is also in"):
        byrote.audit(tmp_path / "train", scenes[:5], tmp_path / "holdout", groups=r"^(\w+)/")


@pytest.mark.parametrize("corrupt", [lambda content: content[: len(content) // 2], lambda content: b""])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_error_names_corrupt_image(scenes, tmp_path, corrupt, is_zipped):
    directory = save_images(scenes[:5], tmp_path / "train")
    (directory / "part0/003.png").write_bytes(corrupt((directory / "part0/003.png").read_bytes()))
    with pytest.raises(byrote.InputError, match=r"part0/003\.png cannot be read"):
        byrote.audit(shutil.make_archive(directory, "zip", directory) if is_zipped else directory, scenes[5:9])


def test_macos_metadata_in_zip_is_ignored(scenes, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        Image.fromarray(scenes[0]).save(file := io.BytesIO(), "PNG")
        for name, content in (("a/1.png", file.getvalue()), ("__MACOSX/a/._1.png", b"\0"), ("a/.DS_Store", b"\0")):
            archive.writestr(name, content)
    images = read_samples(tmp_path / "set.zip", "train")
    assert (images.ids, len(images.notes[0].names)) == (["a/1.png"], 2)


def test_png_suite_decodes_consistently(outside_data):
    suite = read_samples(outside_data / "images/pngsuite", "train")
    pixels = {name: np.asarray(suite.open(row)) for row, name in enumerate(suite.ids)}
    interlaced = [name for name in pixels if name.startswith("basi")]
    assert len(interlaced) >= 10
    assert all(np.array_equal(pixels[name], pixels[name.replace("basi", "basn")]) for name in interlaced)
    assert len(np.unique(pixels["basn0g16.png"])) > 100


def test_exif_orientations_decode_to_same_image(outside_data):
    photos = read_samples(outside_data / "images/exif", "train")
    upright = np.array([photos.open(row).resize((30, 20)) for row in range(len(photos))], float)
    assert len(upright) == 4
    assert np.abs(upright - upright[0]).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 3), (1001, 777), (1001, 777, 3), (3, 300_000)])
def test_image_hash_in_strips_matches_array_hash(shape, rng):
    pixels = rng.integers(256, size=shape, dtype=np.uint8)
    assert fingerprint_image(Image.fromarray(pixels)) == fingerprint_pixels(pixels[None]).item()
