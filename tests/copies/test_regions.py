"""Copied regions of images, with known transforms."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import byrote
from benchmarks.edits import EDITS, crop_image, fill_template
from byrote.copies.partial import keypoints
from byrote.features.canvases import make_canvas, warp_image


def make_photos(count, size, seed=0):
    """Make color textures with detail at several scales."""
    rng = np.random.default_rng(seed)

    def make_layer(cell_count):
        cells = rng.standard_normal((cell_count, cell_count, 1)) + 0.3 * rng.standard_normal(
            (cell_count, cell_count, 3)
        )
        return cv2.resize(cells, (size, size), interpolation=cv2.INTER_CUBIC)

    arrays = (128 + 25 * sum(map(make_layer, (4, 10, min(size // 2, 30)))) for _ in range(count))
    return [Image.fromarray(array.clip(0, 255).astype(np.uint8)) for array in arrays]


TRAIN, UNSEEN = make_photos(12, 160), make_photos(12, 160, seed=1)


@pytest.fixture(scope="module")
def index():
    return byrote.CopyIndex(TRAIN)


def test_warping_averages_each_cell(rng):
    image = rng.integers(256, size=(32, 32)).astype(np.float32)
    assert np.allclose(warp_image(image, np.eye(3), 8), image.reshape(8, 4, 8, 4).mean(axis=(1, 3)), atol=1e-3)


def test_a_canvas_omits_flat_borders():
    canvas = make_canvas(ImageOps.expand(TRAIN[0], (0, 10, 40, 30), "white"), 128)
    assert np.allclose(canvas.boxes, [[0, 0.05, 0.8, 0.85]]) and np.allclose(canvas.sizes, 160)


@pytest.mark.parametrize("edit", EDITS.values())
def test_edits_are_matched_to_their_sources_and_unseen_images_are_not(index, edit, rng):
    matches = index.match([edit(image, UNSEEN[6:], rng) for image in TRAIN[:4] + UNSEEN[:4]])
    assert matches.is_copy.tolist() == [True] * 4 + [False] * 4 and matches.train_item[:4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_keypoints_give_the_transform_of_a_rotated_image(is_mirrored):
    rotated = TRAIN[0].transpose(Image.Transpose.TRANSPOSE if is_mirrored else Image.Transpose.ROTATE_90)
    canvases = [make_canvas(image, 128) for image in (rotated, TRAIN[0])]
    detected = [keypoints.detect_keypoints(canvas.pixels[0], canvas.sizes[0]) for canvas in canvases]
    transform = keypoints.fit_transform(*detected, [canvas.sizes[0] for canvas in canvases], is_mirrored)
    assert np.allclose(transform[:2], [[0, 1, 0], [1, 0, 0]] if is_mirrored else [[0, -1, 1], [1, 0, 0]], atol=0.01)


def test_a_paste_has_its_region_fraction_and_transform():
    sample = UNSEEN[0].copy()
    sample.paste(TRAIN[3].resize((80, 80)), (64, 16))
    matches = byrote.audit(TRAIN[:4], [sample]).samples
    overlap = matches.overlap[0]
    assert (matches.kind, matches.train_item) == (["partial"], [3])
    assert overlap.region == pytest.approx((0.4, 0.1, 0.9, 0.6), abs=0.03)
    assert overlap.transform == pytest.approx([2, 0, -0.8, 0, 2, -0.2], abs=0.03)
    assert matches.copied_fraction[0] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "edit", [lambda *arguments: crop_image(*arguments, scale=0.7), fill_template, EDITS["30° rotation"]]
)
def test_images_of_32_pixels_are_matched(edit, rng):
    train, unseen = make_photos(30, 32), make_photos(20, 32, seed=1)
    matches = byrote.CopyIndex(train).match([edit(image, unseen[10:], rng) for image in train[:10] + unseen[:10]])
    assert (matches.is_copy & (matches.train_item == matches.index))[:10].sum() >= 9 and not matches.is_copy[10:].any()


def test_crops_of_three_images_are_copying_without_a_holdout(rng):
    result = byrote.audit(TRAIN[:3], [crop_image(image, None, rng, 0.6) for image in TRAIN[:3] * 2] + UNSEEN[:4])
    assert (result.verdict, result.near_copies) == ("copying", 6)


def test_a_template_is_a_copy_only_if_the_holdout_lacks_it(rng):
    templated = [fill_template(UNSEEN[0], [content], rng) for content in make_photos(3, 160, seed=2)]
    for holdout, is_copy in ((UNSEEN[1:], True), ([templated[1], *UNSEEN[1:]], False)):
        assert byrote.CopyIndex([templated[0], *TRAIN], holdout).match(templated[2]).is_copy.tolist() == [is_copy]


def test_a_background_of_all_images_is_no_evidence_but_a_crop_is(rng):
    images = [fill_template(UNSEEN[0], [content], rng) for content in TRAIN]
    matches = byrote.CopyIndex(images[:8]).match([*images[8:], images[2].crop((30, 30, 130, 130))])
    assert matches.is_copy.tolist() == [False] * 4 + [True] and matches.train_item[4] == 2


@pytest.mark.parametrize("train_count", [10, 200])
def test_small_silhouettes_are_not_aligned_and_the_result_says_so(fashion, train_count):
    result = byrote.audit(fashion[:train_count], fashion[1000:1100])
    assert "partial" not in result.samples.kind and any("Partial copies were not" in note.text for note in result.notes)


@pytest.mark.parametrize("method", list(Image.Transpose))
def test_flips_and_quarter_turns_are_near_copies(method):
    train = make_photos(20, 12)
    match = byrote.CopyIndex(train).match(train[5].transpose(method)).iloc[0]
    assert (match.kind, match.train_item) == ("near", 5) and match.score < 0.05


@pytest.mark.parametrize("color", ["black", "gray", "white"])
def test_composites_of_transparent_images_are_copies(color):
    mask = Image.fromarray(np.pad(np.full((6, 6), 255, np.uint8), 3))
    train = [Image.merge("RGBA", (*image.split(), mask)) for image in make_photos(20, 12)]
    sample = Image.alpha_composite(Image.new("RGBA", (12, 12), color), train[7]).convert("RGB")
    assert byrote.CopyIndex(train).match(sample).iloc[0][["is_copy", "train_item"]].tolist() == [True, 7]


def test_a_cropped_duplicate_in_train_does_not_excuse_many_crops(rng):
    train = [*TRAIN, crop_image(TRAIN[0], None, rng, 0.8)]
    assert byrote.audit(train, [crop_image(image, None, rng) for image in TRAIN[1:9]] + UNSEEN[:2]).verdict == "copying"


def test_deduplication_keeps_two_subjects_on_one_backdrop(tmp_path):
    images = [*TRAIN, TRAIN[0].resize((120, 120))]
    for subject in UNSEEN[:2]:
        images.append(Image.new("RGB", (160, 160), "orangered"))
        images[-1].paste(subject.resize((40, 40)), (60, 60))
    (tmp_path / "data").mkdir()
    for index, image in enumerate(images):
        image.save(tmp_path / f"data/{index:02}.png")
    assert byrote.dedup(tmp_path / "data", tmp_path / "out").n_removed == 1
    assert not (tmp_path / "out/deduplicated/12.png").exists()


def test_blurred_images_that_align_by_chance_are_no_copies(scenes, rng):
    crops = [crop_image(Image.fromarray(image), None, rng, 0.7) for image in scenes[:5]]
    matches = byrote.CopyIndex(scenes[:40]).match([*crops, *map(Image.fromarray, scenes[40:100])])
    assert np.flatnonzero(matches.is_copy).tolist() == list(range(5))
