"""`CopyIndex`, its file, and samples.csv."""

import shutil

import numpy as np
import pandas as pd
import pytest

import byrote
from benchmarks.edits import crop_image
from byrote.copies import storage
from tests.copies.test_regions import TRAIN, UNSEEN, make_photos
from tests.paths import STORED


def make_sets(kind, rng):
    """Return a training set, and samples of which only the first is a copy, of item 1."""
    if kind in ("photos", "icons"):
        train, unseen = (TRAIN, UNSEEN) if kind == "photos" else (make_photos(20, 12), make_photos(3, 12, seed=1))
        return train, [crop_image(train[1], None, rng) if kind == "photos" else train[1], *unseen[:3]]
    shape = (8, 8, 8) if kind == "volumes" else (20,)
    train, samples = rng.integers(10**6, size=(2, 50, *shape)) / 7
    samples[0] = train[1]
    if kind == "text":
        return ([" ".join(f"w{value:.0f}" for value in row) for row in rows] for rows in (train, samples))
    if kind == "table":
        return (
            pd.DataFrame(rows).assign(mixed=[1, "a"] * 25).replace({"mixed": {"a": None}}) for rows in (train, samples)
        )
    return train, samples


@pytest.mark.parametrize("kind", ["photos", "icons", "vectors", "volumes", "text", "table"])
def test_a_loaded_index_and_an_audit_give_the_same_matches(kind, rng, tmp_path):
    train, samples = make_sets(kind, rng)
    index = byrote.CopyIndex(train)
    expected = index.match(samples)
    assert np.flatnonzero(expected.is_copy).tolist() == [0] and expected.train_item[0] == 1
    index.save(tmp_path / "index")
    byrote.CopyIndex.load(tmp_path / "index").save(tmp_path / "index")
    pd.testing.assert_frame_equal(byrote.CopyIndex.load(tmp_path / "index").match(samples), expected)
    pd.testing.assert_frame_equal(byrote.audit(train, samples).samples.to_frame(), expected)


def test_the_stored_index_of_format_1_still_matches():
    matches = byrote.CopyIndex.load(STORED / "index-1.npz").match(
        [make_photos(4, 64)[2].crop((10, 0, 54, 44)), UNSEEN[0]]
    )
    assert matches.kind.tolist() == ["partial", ""] and matches.train_item[0] == 2


def test_bad_files_are_refused_and_kept(tmp_path, rng, monkeypatch):
    index, path = byrote.CopyIndex(rng.standard_normal((9, 9))), tmp_path / "data.npz"
    np.savez(path, np.arange(3))
    for action in (index.save, byrote.CopyIndex.load):
        with pytest.raises(byrote.InputError, match="byrote index"):
            action(path)
    assert np.load(path)["arr_0"].tolist() == [0, 1, 2]
    shutil.copy(STORED / "index-1.npz", path)
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(byrote.InputError, match="later release"):
        byrote.CopyIndex.load(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(byrote.InputError, match="damaged"):
        byrote.CopyIndex.load(path)


def test_samples_csv_names_every_copy_in_input_order(rng, tmp_path):
    train, samples, holdout = rng.standard_normal((3, 1_000, 32))
    samples[::2] = rng.normal(train[:500], 0.05)
    result = byrote.audit(train, samples, holdout, out=tmp_path)
    table = pd.read_csv(tmp_path / "samples.csv")
    assert table.columns[:6].tolist() == ["sample", "is_copy", "train_item", "score", "kind", "copied_fraction"]
    assert table["sample"].tolist() == list(range(1_000)) and table.is_copy.tolist() == [True, False] * 500
    assert table.train_item[::2].tolist() == list(range(500)) and result.near_copies == 500


def test_a_file_name_is_no_formula(tmp_path):
    (tmp_path / "samples").mkdir()
    make_photos(1, 12)[0].save(tmp_path / "samples/=1+1.png")
    byrote.audit(make_photos(5, 12), tmp_path / "samples", out=tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/samples.csv")["sample"].tolist() == ["'=1+1.png"]


def test_few_unseen_points_of_a_plane_are_copies(rng):
    assert (
        byrote.CopyIndex(rng.standard_normal((2_000, 2))).match(rng.standard_normal((2_000, 2))).is_copy.mean() < 0.03
    )
