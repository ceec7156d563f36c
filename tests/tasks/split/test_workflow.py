"""`byrote.split`, and audits of the sets that it writes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import byrote
from byrote.data.reading import read_samples
from byrote.data.split_record import get_recorded_groups
from tests.data.test_image_formats import write_dicom


@pytest.fixture
def photos(tmp_path, scenes):
    """100 patients with three images each. Image 0 has a renamed copy, and image 3 a recompressed one."""
    (directory := tmp_path / "photos").mkdir()
    for index, pixels in enumerate(scenes):
        Image.fromarray(pixels).save(directory / f"{index:03}.png")
    shutil.copy(directory / "000.png", directory / "copy.png")
    (directory / "more").mkdir()
    Image.open(directory / "003.png").save(directory / "more/again.jpg", quality=90)
    names = [f"{index:03}.png" for index in range(300)] + ["copy.png", "more/again.jpg"]
    patients = [index // 3 for index in range(300)] + [1000, 1001]
    pd.DataFrame({"file_name": names, "text": '=é, "x"', "Patient": patients}).to_csv(
        directory / "metadata.csv", index=False
    )
    return directory


def test_a_split_symlinks_whole_groups_and_audits_read_the_recorded_groups(photos, tmp_path, scenes):
    original_contents, split_directory = {file: file.read_bytes() for file in photos.rglob("*.*")}, tmp_path / "split"
    result = byrote.split(photos, split_directory, groups="patient", holdout_share=0.3)
    assert (
        byrote.split(photos, split_directory, groups="patient", holdout_share=0.3)
        == result
        == byrote.read_result(split_directory)
    )
    assert {file: file.read_bytes() for file in photos.rglob("*.*")} == original_contents
    groups = result.train_groups | result.holdout_groups
    assert (len(groups), result.n_groups, result.n_duplicates) == (302, 100, 2)
    assert (groups["copy.png"], groups["more/again.jpg"]) == (groups["002.png"], groups["005.png"])
    assert len(set(result.holdout_groups.values()) - set(result.train_groups.values())) == 30
    for split_name, names in (("train", result.train_groups), ("holdout", result.holdout_groups)):
        rows = pd.read_json(split_directory / split_name / "metadata.jsonl", lines=True)
        assert (set(rows.file_name), set(rows.text)) == (set(names), {'=é, "x"'})
        assert all((split_directory / split_name / name).resolve() == photos / name for name in names)
    assert "void" in (split_directory / "report.html").read_text()
    audit = byrote.audit(split_directory / "train", scenes[:20, ::-1], split_directory / "holdout")
    assert (audit.settings["grouped"], audit.expected_share) == (True, 0.7)
    shutil.copy(photos / "000.png", split_directory / "train/new.png")
    with pytest.raises(byrote.InputError, match="added after the split"):
        byrote.audit(split_directory / "train", scenes[:20], split_directory / "holdout")
    for output_directory, expected_message in (
        (split_directory, "did not put there"),
        (photos / "split", "inside the data"),
    ):
        with pytest.raises(byrote.InputError, match=expected_message):
            byrote.split(photos, output_directory, overwrite=True)
    assert (split_directory / "train/new.png").exists()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".npy", ".txt"])
def test_a_split_of_a_file_keeps_every_row(suffix, tmp_path, rng):
    frame, file = pd.DataFrame(rng.integers(50, size=(60, 5)), columns=list("abcde")), tmp_path / f"all{suffix}"
    write_input, read_rows = {
        ".csv": (lambda: frame.to_csv(file, sep=";", index=False), lambda path: pd.read_csv(path, sep=";")),
        ".jsonl": (
            lambda: frame.to_json(file, orient="records", lines=True),
            lambda path: pd.read_json(path, lines=True),
        ),
        ".parquet": (lambda: frame.to_parquet(file), pd.read_parquet),
        ".npy": (lambda: np.save(file, frame), np.load),
        ".txt": (
            lambda: file.write_text("\n".join(f"w{a} w{b} w{c}" for a, b, c, *_ in frame.values)),
            lambda path: np.loadtxt(path, str),
        ),
    }[suffix]
    write_input()
    result = byrote.split(file, tmp_path / "out")
    split_rows = [np.asarray(read_rows(tmp_path / "out" / name)).tolist() for name in (result.train, result.holdout)]
    assert (sorted(split_rows[0] + split_rows[1]), len(split_rows[1])) == (
        sorted(np.asarray(read_rows(file)).tolist()),
        30,
    )


def test_the_group_column_of_a_table_is_recorded(tmp_path, rng):
    frame = pd.DataFrame(rng.integers(20, size=(300, 6)), columns=list("abcdef"))
    frame[:200].assign(ward=np.arange(200) // 5).to_csv(tmp_path / "all.csv", index=False)
    byrote.split(tmp_path / "all.csv", tmp_path / "out", groups="Ward")
    result = byrote.audit(tmp_path / "out/train.csv", frame[200:], tmp_path / "out/holdout.csv")
    assert (result.settings["grouped"], "over 6 columns" in result.space_description) == (True, True)


@pytest.mark.parametrize("shareable", [False, True])
def test_dicom_frames_become_files_with_their_recorded_groups(tmp_path, scenes, shareable):
    (directory := tmp_path / "scans").mkdir()
    for name, frames in zip("abcdef", np.split(scenes[:72, ..., 0], 6), strict=True):
        write_dicom(directory / f"{name}.dcm", np.ascontiguousarray(frames))
    Image.fromarray(scenes[80]).save(directory / "a.bmp")
    result = byrote.split(directory, tmp_path / "out", groups=r"^(\w)\.", shareable=shareable)
    sets = [read_samples(tmp_path / "out" / name, name) for name in ("train", "holdout")]
    names = [name for samples in sets for name in samples.ids]
    assert len(names) == 73 and all(
        samples.open(row).size == (32, 32) for samples in sets for row in range(len(samples))
    )
    group_ids = [group_id for group_ids in get_recorded_groups(result, sets) for group_id in group_ids]
    assert group_ids == ["abcdef".index(name[0]) for name in names]
