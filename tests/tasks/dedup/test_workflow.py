"""`byrote.dedup` and `byrote dedup`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import byrote
from byrote.data.images import encode_data_uri
from tests.data.test_subsets import read_files


@pytest.fixture
def photos(tmp_path, scenes):
    """20 distinct images with captions. Image 0 has a renamed copy, and image 3 a recompressed one."""
    (directory := tmp_path / "photos").mkdir()
    for index, pixels in enumerate(scenes[:20]):
        Image.fromarray(pixels).save(directory / f"{index:02}.png")
    shutil.copy(directory / "00.png", directory / "=copy.png")
    Image.open(directory / "03.png").save(directory / "again.jpg", quality=90)
    names = sorted(path.name for path in directory.iterdir())
    for name in names:
        (directory / name).with_suffix(".caption").write_text(name)
    pd.DataFrame({"file_name": names, "text": names}).to_csv(directory / "metadata.csv", index=False)
    return directory


def test_one_image_of_each_group_is_linked_with_its_captions(photos, tmp_path):
    original_files, output_directory = read_files(photos), tmp_path / "out"
    result = byrote.dedup(photos, output_directory)
    assert (result.n_items, result.n_groups, result.n_removed) == (22, 20, 2)
    assert byrote.dedup(photos, output_directory) == result == byrote.read_result(output_directory)
    byrote.save_result(result, output_directory)  # must not delete the deduplicated set
    assert read_files(photos) == original_files
    expected_names = [f"{index:02}.png" for index in range(20)]
    links = {path.name: path.readlink() for path in (output_directory / "deduplicated").glob("*") if path.is_symlink()}
    assert links == {path.name: path for path in photos.glob("[01]*")}
    metadata = pd.read_json(output_directory / "deduplicated/metadata.jsonl", lines=True)
    assert metadata.file_name.tolist() == metadata.text.tolist() == expected_names
    groups = pd.read_csv(output_directory / "groups.csv")
    assert (groups.item[groups.is_kept].tolist(), groups.group.tolist()) == (expected_names, [*range(20), 0, 3])
    assert groups[~groups.is_kept][["item", "kept_item", "kind"]].to_numpy().tolist() == [
        ["'=copy.png", "00.png", "verbatim"],
        ["again.jpg", "03.png", "near"],
    ]
    assert 0 == groups.score[20] < groups.score[21] < 1 / 3
    assert sorted(preview.captions for preview in result.exhibits) == [["=copy.png", "00.png"], ["again.jpg", "03.png"]]
    for preview in result.exhibits:
        assert preview.captions == [preview.pair.generated, preview.pair.train]
        assert preview.pictures == [encode_data_uri(Image.open(photos / name)) for name in preview.captions]
    for path, out, expected_message in (
        (photos, photos / "out", "inside the data"),
        (output_directory / "deduplicated", output_directory, "would be overwritten"),
        (output_directory / "deduplicated/*.png", output_directory, "would be overwritten"),
    ):
        with pytest.raises(byrote.InputError, match=expected_message):
            byrote.dedup(path, out, overwrite=True)
    assert read_files(photos) == original_files


@pytest.mark.parametrize(("row_indices", "expected_count"), [([0], 1), ([0, 0, 0], 1), ([0, 1], 2), ([0, 1, 0, 2], 3)])
def test_tiny_sets_keep_each_distinct_row(tmp_path, rng, row_indices, expected_count):
    rows = rng.standard_normal((3, 16))
    np.save(tmp_path / "data.npy", rows[row_indices])
    assert byrote.dedup(tmp_path / "data.npy", tmp_path / "out").n_groups == expected_count
    np.testing.assert_array_equal(np.load(tmp_path / "out/deduplicated.npy"), rows[:expected_count])


def test_command_fails_on_duplicates_only_if_requested(run, rng):
    lines = ["a;b;c;d;e;f\n", *(";".join(map("{:03}".format, row)) + "\n" for row in rng.integers(50, size=(60, 6)))]
    Path("data.csv").write_text("".join(lines + lines[5:8]))
    status, stdout, _ = run("dedup", "data.csv")
    assert (status, "Removed 3 of 63 items" in stdout) == (0, True)
    assert Path("byrote-dedup/deduplicated.csv").read_text() == "".join(lines)
    for path, expected_status in (("data.csv", 1), ("byrote-dedup/deduplicated.csv", 0), ("missing.csv", 2)):
        arguments = ["--out=again", "--overwrite", "--fail-on=duplicates"]
        assert run("dedup", path, *arguments)[0] == expected_status
