"""A subset has exactly the selected items, in the format of the input."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from byrote.data.contact_sheets import split_contact_sheets
from byrote.data.reading import read_samples
from byrote.data.subsets import make_subset_writer
from tests.data.test_contact_sheets import make_sheet
from tests.data.test_image_formats import write_dicom


@pytest.fixture
def write_subset(tmp_path):
    def write_rows(data, rows, space="auto", use_links=False, real=None):
        samples = read_samples(data, "generated", space)
        tiles = None if real is None else split_contact_sheets(samples, read_samples(real, "train"))
        writer = make_subset_writer(data, samples, use_links=use_links, tiles=tiles)
        writer.write(np.array(rows, int), output_path := tmp_path / f"subset{len(rows)}{writer.suffix}")
        return output_path

    return write_rows


@pytest.fixture
def photos(tmp_path, scenes):
    (directory := tmp_path / "photos").mkdir()
    for name, pixels in zip("abc", scenes, strict=False):
        Image.fromarray(pixels).save(directory / f"{name}.jpg")
        (directory / f"{name}.txt").write_text(f"text {name}")
        (directory / f"{name}.caption").write_text(f"caption {name}")
    return directory


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_pixels(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize(
    ("name", "header", "rows", "footer"),
    [
        ("a.csv", ' Id ;"Name"\r\n', ['007;"a;b"\r\n', "1,50;NA\r\n", '+3;"x\r\ny"\r\n'], ""),
        ("a.csv", ",a,b\n", ["0,1.50,\n", "1,2,y\n", "2,1e3,z"], ""),
        ("a.csv", "", ["1,2.0\n", "3,4\n", "5,06\n"], ""),
        ("a.tsv", "name\tmass\n\tkg\n", [f"n{index}\t{index}\n" for index in range(8)], "\nTotal\t28\n"),
        ("a.jsonl", "", ['{"a": 12345678901234567891}\n', '{"b": 1}\n', '{"b":1.0,  "a":2}\n'], "\n"),
        ("a.txt", "", ["  one two\n", "three\n", "four\u2028five \n"], "\n"),
        ("a.txt", "", ["1 2.50\n", "3 4\n", "5 6\n"], ""),
    ],
)
def test_text_records_are_copied_unchanged(write_subset, tmp_path, name, header, rows, footer):
    content = "".join([header, rows[0], "\n", *rows[1:], footer]).encode()
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    output_path = write_subset(path, [0, 2])
    assert (output_path.suffix, output_path.read_bytes()) == (Path(name).suffix, (header + rows[0] + rows[2]).encode())
    assert write_subset(path, []).read_bytes() == header.encode()


def test_a_cell_beyond_the_csv_module_limit_is_kept(write_subset, tmp_path):
    (path := tmp_path / "a.csv").write_text("a;b\n" + "01;x\n" * 300 + f"02;{'y' * 200_000}\n")
    assert write_subset(path, [0, 300]).read_text() == f"a;b\n01;x\n02;{'y' * 200_000}\n"


def test_strings_are_lines_unless_they_contain_line_breaks(write_subset):
    assert write_subset([" a b", "", "c d", "e f\n"], [0, 2]).read_text() == " a b\ne f\n"
    assert json.loads(write_subset(["a\nb", "c"], [0]).read_text()) == {"text": "a\nb"}


@pytest.mark.parametrize("space", ["auto", "vectors"])
@pytest.mark.parametrize(("shape", "dtype"), [((4, 9), ">f8"), ((4, 3, 8, 8), "f2"), ((4, 1, 6, 6, 6), "f4")])
def test_arrays_keep_their_dtype_and_shape(write_subset, tmp_path, rng, space, shape, dtype):
    np.save(path := tmp_path / "a.npy", array := rng.random(shape).astype(dtype))
    tensors = [torch.from_numpy(array), list(torch.from_numpy(array))] if array.dtype.isnative else []
    for data in (array, path, *tensors):
        for rows in ([1, 3], []):
            np.testing.assert_array_equal(np.load(write_subset(data, rows, space)), array[rows], strict=True)


def test_npz_keeps_only_the_arrays_with_an_entry_for_each_item(write_subset, tmp_path, scenes):
    np.savez(tmp_path / "a.npz", Images=scenes[:4], Labels=np.arange(4, dtype="i1"), best=scenes[0, ..., 0])
    with np.load(write_subset(tmp_path / "a.npz", [1, 3])) as arrays:
        assert list(arrays) == ["Images", "Labels"]
        np.testing.assert_array_equal(arrays["Images"], scenes[[1, 3]], strict=True)
        np.testing.assert_array_equal(arrays["Labels"], np.array([1, 3], "i1"), strict=True)


def test_tables_keep_their_types(write_subset, tmp_path):
    table = pa.table({"id": [2**60 + 1, None, 3], "name": ["a", "b", "c"]})
    (tmp_path / "shards").mkdir()
    pq.write_table(table, path := tmp_path / "shards/a.parquet")
    for data in (path, path.parent, [path], datasets.Dataset(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert pq.read_table(write_subset(data, [0, 1])).to_pylist() == table.to_pylist()[:2]
        assert pq.read_table(write_subset(data, [])).shape == (0, 2)
    mixed = pd.DataFrame({"cell": [1, "a", None], "grid": list(np.ones((3, 2, 2)))})
    assert pq.read_table(write_subset(mixed, [0, 2]))["cell"].to_pylist() == ["1", None]


@pytest.mark.parametrize("form", ["directory", "pattern", "paths", "strings", "zip", "tar", "gztar"])
def test_image_files_are_copied_with_their_captions(write_subset, photos, form):
    paths = sorted(photos.glob("*.jpg"))
    inputs = {"directory": photos, "pattern": photos / "*.jpg", "paths": paths, "strings": list(map(str, paths))}
    data = inputs.get(form) or shutil.make_archive(photos, form, photos)
    rows = [row for row, name in enumerate(read_samples(data, "generated").ids) if not name.endswith("b.jpg")]
    files = read_files(output_directory := write_subset(data, rows))
    files.pop("metadata.jsonl", None)  # a tar's captions are fields too
    assert files == {name: content for name, content in read_files(photos).items() if name[0] != "b"}
    assert not any(path.is_symlink() for path in output_directory.iterdir())
    assert list(write_subset(data, []).glob("[abc].*")) == []


def test_items_with_the_same_name_in_two_shards_are_distinct(write_subset, photos, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for name in "ab":
        with tarfile.open(shards / f"{name}.tar", "w") as archive:
            archive.add(photos / f"{name}.jpg", "0.left.jpg")
            archive.add(photos / f"{name}.txt", "0.txt")
    files = read_files(write_subset(shards, [1]))
    assert json.loads(files.pop("metadata.jsonl")) == {"file_name": "b.tar/0.left.jpg", "text": "text b"}
    assert files == {"b.tar/0.left.jpg": (photos / "b.jpg").read_bytes(), "b.tar/0.left.txt": b"text b"}


def test_archive_members_stay_in_the_output_directory(write_subset, photos, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for member_name, name in (("../x.jpg", "a"), (f"{tmp_path}/y.jpg", "b"), ("x.jpg", "c")):
            archive.writestr(member_name, (photos / f"{name}.jpg").read_bytes())
    files = read_files(write_subset(tmp_path / "a.zip", [0, 1, 2]))
    assert sorted(files.values()) == sorted(path.read_bytes() for path in photos.glob("*.jpg"))
    assert list(tmp_path.glob("*.jpg")) == []


def test_pil_images_keep_their_mode_and_fields(write_subset, scenes):
    images = [Image.fromarray(pixels[..., 0].astype(np.uint16) * 200) for pixels in scenes[:12]]
    np.testing.assert_array_equal(read_pixels(write_subset(images, [2]) / "02.png"), images[2], strict=True)
    files = read_files(write_subset(pd.DataFrame({"image": images, "text": list("abcdefghijkl")}), [1, 11]))
    assert sorted(files) == ["01.png", "11.png", "metadata.jsonl"]
    assert json.loads(files["metadata.jsonl"].splitlines()[1]) == {"file_name": "11.png", "text": "l"}


@pytest.mark.parametrize("use_links", [False, True])
def test_images_that_parquet_stores_as_relative_paths_are_still_found(write_subset, photos, use_links):
    cells = [{"bytes": None, "path": f"{name}.jpg"} for name in "abc"]
    pq.write_table(pa.table({"image": cells}), photos / "a.parquet")
    output_path = write_subset(photos / "a.parquet", [2], use_links=use_links)
    np.testing.assert_array_equal(read_samples(output_path, "kept").open(0), read_pixels(photos / "c.jpg"))
    assert (pq.read_table(output_path)["image"][0]["bytes"].as_py() is None) == use_links


def test_tiles_are_written_without_their_sheet(write_subset, tmp_path, scenes):
    sheet = make_sheet(list(map(Image.fromarray, scenes[:8])), 4)
    (directory := tmp_path / "sheets").mkdir()
    sheet.save(directory / "a.png")
    (directory / "a.txt").write_text("caption")
    Image.fromarray(scenes[9]).save(directory / "a.png#5", "PNG")  # an omitted image with the id of a selected tile
    files = read_files(write_subset(directory, [5], real=scenes[100:140]))
    assert (sorted(files), files["a.png#5.txt"]) == (["a.png#5.png", "a.png#5.txt"], b"caption")
    np.testing.assert_array_equal(read_pixels(io.BytesIO(files["a.png#5.png"])), scenes[5])
    for data in ([sheet], np.asarray(sheet)[None]):
        output_directory = write_subset(data, [2, 3], real=scenes[100:140])
        np.testing.assert_array_equal([read_pixels(path) for path in sorted(output_directory.iterdir())], scenes[2:4])


def test_dicom_frames_are_written_as_png_among_links(write_subset, photos, scenes):
    write_dicom(photos / "d.dcm", np.ascontiguousarray(scenes[:3, ..., 0]))
    output_directory = write_subset(photos, [0, 4], use_links=True)
    assert sorted(read_files(output_directory)) == ["a.caption", "a.jpg", "a.txt", "d.dcm#1.png"]
    assert (output_directory / "a.jpg").readlink() == photos / "a.jpg"
    np.testing.assert_array_equal(read_pixels(output_directory / "d.dcm#1.png"), read_samples(photos, "data").open(4))


def test_volume_files_are_copied(write_subset, tmp_path, rng):
    (directory := tmp_path / "volumes").mkdir()
    for name in "abc":
        np.save(directory / f"{name}.npy", rng.integers(1000, size=(6, 7, 8)))
    assert read_files(write_subset(directory, [1])) == {"b.npy": (directory / "b.npy").read_bytes()}
