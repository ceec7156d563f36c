"""`byrote.filter` and `byrote filter`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import byrote
from tests.data.test_contact_sheets import make_sheet


@pytest.fixture
def rows(rng):
    """A training set, samples of which 3 and 7 are copies, and a holdout."""
    train, generated, holdout = rng.standard_normal((3, 100, 24)).astype(np.float32)
    generated[3], generated[7] = train[10], train[20] + 0.01
    return train, generated, holdout


def test_filter_removes_the_copies_that_an_audit_names(rows, tmp_path):
    result = byrote.filter(*rows, out=tmp_path / "filter")
    byrote.save_result(result, tmp_path / "filter")  # must not delete the kept samples
    audit = byrote.audit(*rows, out=tmp_path / "audit")
    assert (result.n_generated, result.n_removed, result.n_kept, result.kept) == (100, 2, 98, "kept.npy")
    assert (result.samples, result.verdict, result.exhibits) == (audit.samples, audit.verdict, audit.exhibits)
    assert (tmp_path / "filter/samples.csv").read_bytes() == (tmp_path / "audit/samples.csv").read_bytes()
    np.testing.assert_array_equal(np.load(tmp_path / "filter/kept.npy"), np.delete(rows[1], [3, 7], 0), strict=True)
    assert byrote.filter(*rows, out=tmp_path / "filter") == result == byrote.read_result(tmp_path / "filter")
    assert "does not make a model safe" in (tmp_path / "filter/report.html").read_text()


def test_nothing_is_written_without_an_output_directory(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = byrote.filter(*rows)
    assert (np.flatnonzero(result.samples.is_copy).tolist(), result.kept, list(tmp_path.iterdir())) == ([3, 7], "", [])


def test_a_copied_tile_or_image_of_this_or_an_earlier_run_is_not_in_the_output(scenes, tmp_path):
    train, output_directory = scenes[:20], tmp_path / "out"
    (directory := tmp_path / "samples").mkdir()
    make_sheet(list(map(Image.fromarray, scenes[[30, 31, 4, 32, 33, 34]])), 3).save(directory / "sheet.png")
    Image.fromarray(scenes[5]).save(directory / "copy.jpg", quality=95)
    Image.fromarray(scenes[35]).save(directory / "new.png")
    (directory / "metadata.csv").write_text("file_name,text\ncopy.jpg,c\nnew.png,n\nsheet.png,s\n")
    assert byrote.filter(scenes[100:120], directory, out=output_directory).n_kept == 8
    result = byrote.filter(train, directory, out=output_directory, overwrite=True)
    expected = {"new.png": 35} | {
        f"sheet.png#{tile}.png": row for tile, row in {0: 30, 1: 31, 3: 32, 4: 33, 5: 34}.items()
    }
    assert (result.n_removed, result.kept) == (2, "kept")
    assert {path.name for path in (output_directory / "kept").iterdir()} == {*expected, "metadata.jsonl"}
    for name, row in expected.items():
        assert not (output_directory / "kept" / name).is_symlink()
        np.testing.assert_array_equal(Image.open(output_directory / "kept" / name), scenes[row])
    metadata = pd.read_json(output_directory / "kept/metadata.jsonl", lines=True)
    assert (metadata.file_name.tolist(), "".join(metadata.text)) == (list(expected), "nsssss")
    assert byrote.filter(train, train[:3], out=output_directory, overwrite=True).n_kept == 0
    assert [path.name for path in output_directory.glob("kept*")] == ["kept.npy"]
    assert np.load(output_directory / "kept.npy").shape == (0, 32, 32, 3)


@pytest.mark.parametrize("role", ["train", "generated", "holdout"])
def test_an_earlier_output_is_not_overwritten_while_it_is_an_input(rows, tmp_path, role):
    byrote.filter(*rows, out=tmp_path)
    content = (tmp_path / "kept.npy").read_bytes()
    inputs = dict(zip(("train", "generated", "holdout"), rows, strict=True)) | {role: tmp_path / "kept.npy"}
    with pytest.raises(byrote.InputError, match="would be overwritten"):
        byrote.filter(**inputs, out=tmp_path, overwrite=True)
    assert (tmp_path / "kept.npy").read_bytes() == content


@pytest.mark.parametrize("name", ["kept.npy", "samples.csv"])
def test_a_user_file_is_not_replaced(rows, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(byrote.InputError, match="Move it"):
        byrote.filter(*rows, out=tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "user data"


def test_command_fails_on_copies_only_if_requested(run, rows):
    for name, values in zip(("train", "samples", "unseen"), rows, strict=True):
        pd.DataFrame(values).add_prefix("c").to_csv(f"{name}.csv", sep=";", index=False, float_format="%.4f")
    status, stdout, _ = run("filter", "--train=train.csv", "--generated=samples.csv")
    assert (status, "Removed 2 of 100 samples" in stdout) == (0, True)
    lines = Path("samples.csv").read_text().splitlines()
    assert Path("byrote-filter/kept.csv").read_text().splitlines() == lines[:4] + lines[5:8] + lines[9:]
    for name, expected_status in (("samples", 1), ("unseen", 0), ("missing", 2)):
        assert run("filter", "--train=train.csv", f"--generated={name}.csv", "--fail-on=copies")[0] == expected_status
    assert Path("byrote-filter-2/kept.csv").read_bytes() == Path("unseen.csv").read_bytes()
