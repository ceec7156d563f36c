"""Invalid input raises a short error that names the file and the cause."""

import numpy as np
import pytest

import byrote

ROWS = np.random.default_rng(0).standard_normal((3, 30, 6))


def make_array_case(values, **options):
    return "bad.npy", lambda path: np.save(path, values, **options)


def make_bytes_case(name, data):
    return name, lambda path: path.write_bytes(data)


CASES = {
    "no such file": ("bad.npy", lambda path: None),
    "contains no images": ("bad", lambda path: path.mkdir()),
    "is empty": make_array_case(np.empty((0, 6))),
    "row 4 contains NaN": make_array_case(np.where(np.arange(30)[:, None] == 4, np.nan, ROWS[1])),
    "image 0 contains NaN": make_array_case(np.full((3, 8, 8), np.inf)),
    r"shape is \(30, 5\)": make_array_case(ROWS[1, :, :5]),
    "not the label array": make_array_case(np.arange(30)),
    "contains images|contains rows of numbers": make_array_case(np.zeros((3, 8, 8), np.uint8)),
    "not pixel values in": make_array_case(np.linspace(-2.1, 2.6, 192).reshape(3, 8, 8)),
    "Python objects": make_array_case(np.array([{"a": 1}]), allow_pickle=True),
    "no single array": ("bad.npz", lambda path: np.savez(path, *ROWS)),
    "cannot be read": make_bytes_case("bad.npz", b"PK broken"),
    "does not contain the 9 items": make_bytes_case("bad.idx", bytes([0, 0, 8, 2, 0, 0, 0, 9, 0, 0, 0, 6, 1, 2])),
    "file type is not supported": make_bytes_case("bad.pt", b"\x80\x04"),
    "Pass at least one": make_bytes_case("bad.txt", b"\n\n"),
}


@pytest.mark.parametrize("cause", CASES)
@pytest.mark.parametrize("role", ["generated", "holdout"])
def test_error_names_file_and_cause(tmp_path, cause, role):
    name, write = CASES[cause]
    write(tmp_path / name)
    sets = dict(zip(("train", "generated", "holdout"), ROWS, strict=True)) | {role: tmp_path / name}
    with pytest.raises(byrote.InputError, match=cause) as raised:
        byrote.audit(**sets, out=tmp_path / "out")
    assert f"{role} ({tmp_path / name})" in str(raised.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", [ROWS[0], (ROWS[0] * 3).astype(int)], ids=["vectors", "symbols"])
@pytest.mark.parametrize("selection", [slice(None, None, -1), slice(15)], ids=["reordered", "subset"])
def test_holdout_contained_in_training_set_is_rejected(rows, selection):
    with pytest.raises(byrote.InputError, match="every item of the holdout is also in train"):
        byrote.audit(rows, rows[:5], rows[selection])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"space": "clip"}, "space must be one of .*, got 'clip'"),
        ({"space": "symbols"}, "non-integer values"),
        ({"space": "pixels"}, "cannot compare"),
        ({"seed": -1}, "seed"),
        ({"groups": "patient"}, "no column 'patient'"),
        ({"groups": ([1, 2], [3, 4])}, "2 group ids for 30 items"),
    ],
)
def test_invalid_options_are_rejected(options, cause):
    with pytest.raises(byrote.InputError, match=cause):
        byrote.audit(*ROWS, **options)
