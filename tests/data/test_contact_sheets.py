"""Contact sheets are split into exactly their tiles, and ordinary images are not split."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from byrote.data.contact_sheets import split_contact_sheets
from byrote.data.images import Images, wrap_pil_images


@pytest.fixture(scope="module")
def textures():
    """40 smooth color images of 32 x 32 pixels."""
    fields = gaussian_filter(np.random.default_rng(0).standard_normal((40, 32, 32, 3)), (0, 3, 3, 0))
    return list(map(Image.fromarray, (128 + 50 * fields / fields.std()).clip(0, 255).astype(np.uint8)))


def make_sheet(tiles, column_count, padding=2, border=2, color="black"):
    stride, row_count = tiles[0].width + padding, -(-len(tiles) // column_count)
    sheet = Image.new("RGB", [count * stride - padding + 2 * border for count in (column_count, row_count)], color)
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (border + index % column_count * stride, border + index // column_count * stride))
    return sheet


def compress_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return Image.open(buffer)


def split_images(generated, real):
    return split_contact_sheets(wrap_pil_images(generated, "generated"), wrap_pil_images(real, "train"))


def assert_images_equal(images, expected):
    assert [images.size(row) for row in range(len(images))] == [image.size for image in expected]
    assert [images.open(row).tobytes() for row in range(len(images))] == [image.tobytes() for image in expected]


LAYOUTS = {
    "torchvision": (32, (8, 2, 2)),
    "empty cells": (21, (8, 2, 2, "white")),
    "one row": (6, (6, 2, 2)),
    "one column": (3, (1, 2, 2)),
    "no border": (9, (3, 5, 0, "red")),
    "no padding": (16, (4, 0, 0)),
    "horizontal stack": (5, (5, 0, 0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_are_recovered_in_reading_order(textures, layout):
    tile_count, options = LAYOUTS[layout]
    sheet = make_sheet(textures[:tile_count], *options)
    assert_images_equal(split_images([sheet], textures), textures[:tile_count])
    assert len(split_images([compress_jpeg(sheet)], textures)) == tile_count
    assert len(split_images([sheet.resize([round(1.7 * side) for side in sheet.size])], textures)) == tile_count


@pytest.mark.parametrize("padding", [0, 2])
def test_tiles_with_black_background_are_recovered(fashion, padding):
    images = list(map(Image.fromarray, fashion[:100]))
    assert_images_equal(split_images([make_sheet(images[:29], 8, padding, padding)], images), images[:29])


def test_ids_fields_and_note_describe_tiles(textures):
    samples = wrap_pil_images([textures[9], make_sheet(textures[:4], 2)], "generated")
    samples.ids, samples.fields = ["a.png", "b.png"], {"text": ["single", "grid"]}
    tiles = split_contact_sheets(samples, wrap_pil_images(textures, "train"))
    assert tiles.ids == ["a.png", "b.png#0", "b.png#1", "b.png#2", "b.png#3"]
    assert list(tiles.fields["text"]) == ["single"] + ["grid"] * 4
    assert "sheets: 1, tiles: 4" in tiles.notes[0].text
    assert_images_equal(tiles, [textures[9], *textures[:4]])


def test_samples_are_not_split_if_real_images_are_grids(textures):
    sheets = [make_sheet(textures[start : start + 4], 2).resize((140, 140)) for start in range(0, 40, 4)]
    assert len(split_images(sheets[:2], textures)) == 8
    assert len(split_images(sheets[:2], sheets)) == 2


def test_small_images_are_not_decoded():
    samples = Images(source="generated", ids=range(9), open=pytest.fail, size=lambda row: (32, 32))
    assert split_contact_sheets(samples, samples) is samples


def paste_image(background, image, position):
    canvas = background.copy()
    canvas.paste(image, position)
    return canvas


ORDINARY_TRANSFORMS = {
    "unchanged": lambda image, other: image,
    "letterbox": lambda image, other: ImageOps.pad(image.resize((256, 128)), (256, 256)),
    "caption bar": lambda image, other: ImageOps.expand(image, (0, 0, 0, 256), "white"),
    "quadrant": lambda image, other: paste_image(other, image.reduce(2), (128, 0)),
    "flat border": lambda image, other: ImageOps.expand(image.reduce(2), 128, "white"),
    "corner of flat background": lambda image, other: ImageOps.expand(image.reduce(2), (0, 0, 128, 128)),
    "nearest neighbor": lambda image, other: image.reduce(16).resize((256, 256), Image.Resampling.NEAREST),
    "flat": lambda image, other: Image.new("L", image.size, 90),
}


@pytest.mark.parametrize("transform", ORDINARY_TRANSFORMS)
def test_ordinary_photos_are_not_split(outside_data, transform):
    paths = sorted((outside_data / "images/dreambooth").glob("*/00.jpg"))
    photos = [Image.open(path).resize((256, 256)) for path in paths]
    generated = [ORDINARY_TRANSFORMS[transform](photo, photos[index - 1]) for index, photo in enumerate(photos)]
    assert len(split_images(generated, photos)) == len(photos) > 10
