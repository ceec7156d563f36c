"""Stored results remain readable, and a failed write loses no data."""

import errno
import json

import numpy as np
import pytest

import byrote
from byrote.runtime.atomic import write_atomically
from byrote.runtime.row_cache import RowCache
from tests.paths import STORED


def contains_values(new, old):
    """Return whether `new` recursively contains all of `old`. Later releases may add keys."""
    if isinstance(old, dict):
        return all(contains_values(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(contains_values, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("file", [*sorted(file.name for file in STORED.glob("*.json")), "mitigate-v1/result.json"])
def test_results_of_every_format_version_round_trip(file, tmp_path):
    byrote.save_result(byrote.read_result(STORED / file), tmp_path)
    stored, rewritten = (json.loads(path.read_text()) for path in (STORED / file, tmp_path / "result.json"))
    assert contains_values(rewritten, stored)


def test_a_later_format_version_is_rejected(tmp_path):
    (tmp_path / "result.json").write_text('{"command": "audit", "format_version": 99}')
    with pytest.raises(byrote.InputError, match="later release"):
        byrote.read_result(tmp_path)


def test_an_unrecorded_file_is_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("my own")
    with pytest.raises(byrote.InputError, match="different run"):
        byrote.save_result(byrote.read_result(STORED / "demo-v1.json"), tmp_path)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(byrote.InputError, match="No space left"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_row_cache_computes_each_row_once_and_recovers_from_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("BYROTE_CACHE", str(tmp_path))
    computed = []

    def get_squares(*values):
        keys = np.array(values, np.uint64)
        rows = RowCache("squares").get_rows(
            keys, lambda missing: computed.extend(keys[missing]) or keys[missing, None] ** 2
        )
        return rows.ravel().tolist()

    assert (get_squares(2, 3, 2), get_squares(3, 4), sorted(computed)) == ([4, 9, 4], [9, 16], [2, 3, 4])
    for path in (tmp_path / "squares").iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert get_squares(4, 2) == [16, 4]


def test_row_cache_finds_rows_after_merging_unsorted_keys(tmp_path, monkeypatch, rng):
    monkeypatch.setenv("BYROTE_CACHE", str(tmp_path))
    monkeypatch.setattr("byrote.runtime.row_cache._MAX_UNSORTED_KEYS", 5)
    cache, computed, key_batches = (
        RowCache("same"),
        [],
        rng.integers(40, size=(30, 4)).astype(np.uint64) << np.uint64(58),
    )
    for keys in key_batches:
        assert (
            cache.get_rows(keys, lambda missing, keys=keys: computed.extend(keys[missing]) or keys[missing]) == keys
        ).all()
    assert sorted(computed) == np.unique(key_batches).tolist()


def test_a_stored_calibration_and_embedding_remain_usable(testbed):
    result = byrote.read_result(STORED / "mitigate-v1")
    scanner, first = byrote.Scanner(testbed, calibration=STORED / "mitigate-v1"), result.prompts[0]
    assert scanner.score(first.prompt).score == pytest.approx(first.score_before, abs=0.01)
    assert result.verified and result.pipeline_kwargs["prompt_embeds"].shape == (1, 16, 64)
