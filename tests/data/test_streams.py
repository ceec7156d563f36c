"""Tar archives, Parquet files and Hugging Face datasets match arrays, and oversized input is rejected."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile
import zlib

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import byrote
from byrote.data import columnar
from byrote.data.prompts import read_prompts
from byrote.data.reading import read_samples
from byrote.runtime import spool

datasets.disable_progress_bars()
ITEM_COUNT = 60


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_tar(path, files, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def make_webdataset_files(images, rows):
    encoders = {
        "png": lambda row: encode_png(images[row]),
        "txt": lambda row: f"scene {row}\n".encode(),
        "json": lambda row: json.dumps({"Artist": row // 3}).encode(),
    }
    return {f"./{row:03}.{suffix}": encode(row) for row in rows for suffix, encode in encoders.items()}


def make_records(images, make_cell=lambda image: {"bytes": encode_png(image), "path": None}):
    rows = range(len(images))
    return {
        "image": list(map(make_cell, images)),
        "text": [f"scene {n}" for n in rows],
        "artist": [n // 3 for n in rows],
    }


def write_tar_shards(directory, images):
    for index in range(3):
        write_tar(directory / f"tars/{index:03}.tar", make_webdataset_files(images, range(20 * index, 20 * index + 20)))
    pd.DataFrame({"url": ["x"]}).to_parquet(directory / "tars/000.parquet")
    return directory / "tars"


def write_parquet(directory, columns, file_count=1, **options):
    table = pa.table(columns)
    rows_per_file = ITEM_COUNT // file_count
    (directory / "data").mkdir()
    for index in range(file_count):
        pq.write_table(
            table.slice(index * rows_per_file, rows_per_file), directory / f"data/train-{index}.parquet", **options
        )
    return directory / "data" if file_count > 1 else directory / "data/train-0.parquet"


def make_dataset(images):
    return datasets.Dataset.from_dict(make_records(images, Image.fromarray))


def save_dataset(directory, images):
    make_dataset(images).save_to_disk(directory / "saved", num_shards=2)
    return directory / "saved"


def make_path_dataset(directory, images):
    def save_image(image):
        (file := directory / f"{zlib.crc32(image.tobytes())}.png").write_bytes(encode_png(image))
        return str(file)

    return datasets.Dataset.from_dict(make_records(images, save_image)).cast_column("image", datasets.Image())


FORMATS = {
    "a tar": lambda directory, images: write_tar(
        directory / "all.tar", make_webdataset_files(images, range(ITEM_COUNT))
    ),
    "a gzipped tar": lambda directory, images: write_tar(
        directory / "all.TGZ", make_webdataset_files(images, range(ITEM_COUNT)), "w:gz"
    ),
    "a directory of tars": write_tar_shards,
    "a range of tars": lambda directory, images: f"{write_tar_shards(directory, images)}/{{000..002}}.tar",
    "a list of tars": lambda directory, images: sorted(write_tar_shards(directory, images).glob("*.tar")),
    "Parquet": lambda directory, images: write_parquet(directory, make_records(images), row_group_size=25),
    "Parquet of bytes": lambda directory, images: write_parquet(directory, make_records(images, encode_png)),
    "a directory of Parquet": lambda directory, images: write_parquet(directory, make_records(images), file_count=3),
    "a pattern of Parquet": lambda directory, images: (
        write_parquet(directory, make_records(images), file_count=3) / "train-*.parquet"
    ),
    "a data frame": lambda directory, images: pd.DataFrame(make_records(images)),
    "a data frame of images": lambda directory, images: pd.DataFrame(make_records(images, Image.fromarray)),
    "a dataset": lambda directory, images: make_dataset(images),
    "a selection": lambda directory, images: (
        make_dataset(images[::-1])
        .select(range(ITEM_COUNT)[::-1])
        .map(lambda _, n: {"text": f"scene {n}", "artist": n // 3}, with_indices=True)
    ),
    "a transformed dataset": lambda directory, images: make_dataset(images).with_transform(
        lambda batch: {"pixel_values": None}
    ),
    "a dataset of paths": make_path_dataset,
    "a stream": lambda directory, images: make_dataset(images).to_iterable_dataset(),
    "a saved dataset": save_dataset,
}


@pytest.mark.parametrize("input_format", FORMATS)
def test_all_formats_match_array_result(input_format, scenes, tmp_path):
    scenes = scenes[:, :15, :15]  # too small for the slow alignment
    generated, holdout = np.concatenate([scenes[30:45], scenes[120:150]]), scenes[60:120]
    train = FORMATS[input_format](tmp_path, scenes[:ITEM_COUNT])
    result, expected = (byrote.audit(source, generated, holdout) for source in (train, scenes[:ITEM_COUNT]))
    assert (result.verdict, result.checks, result.input_hashes) == ("copying", expected.checks, expected.input_hashes)
    assert result.exhibits[0].captions[1] == f"scene {expected.exhibits[0].pair.train}"
    assert list(read_samples(train, "train").fields["artist"]) == [row // 3 for row in range(ITEM_COUNT)]


@pytest.fixture(scope="module")
def numbered_shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("numbered")
    return sorted(
        write_parquet(
            directory, {"n": [bytes([n]) for n in range(ITEM_COUNT)]}, file_count=2, row_group_size=19
        ).iterdir()
    )


@given(st.lists(st.integers(0, ITEM_COUNT - 1)), st.sampled_from([0, 100, 10**6]))
def test_parquet_cells_are_correct_in_any_access_order(numbered_shards, rows, cache_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columnar, "_MAX_CACHE_BYTES", cache_bytes)
        patch.setattr(columnar, "_IMAGE_BATCH_ROWS", 4)
        table = columnar.open_columnar_files(numbered_shards, "")
        assert [table.read_cell("n", row)[0] for row in rows] == rows


@pytest.mark.parametrize("input_format", ["parquet", "frame", "dataset"])
def test_embedding_column_is_read_as_vectors(input_format, rng, tmp_path):
    train, holdout, generated = rng.standard_normal((3, ITEM_COUNT, 1200)).astype(np.float32)
    generated[:12] = train[:12] + 0.01
    columns = {"id": range(ITEM_COUNT), "vector": list(train)}
    converters = {
        "parquet": lambda data: write_parquet(tmp_path, data),
        "frame": pd.DataFrame,
        "dataset": datasets.Dataset.from_dict,
    }
    result = byrote.audit(converters[input_format](columns), generated, holdout)
    assert (result.verdict, result.checks) == ("copying", byrote.audit(train, generated, holdout).checks)


def test_table_keeps_hive_partition_columns(rng, tmp_path):
    frame = pd.DataFrame(rng.integers(5, size=(ITEM_COUNT, 3)), columns=["a", "b", "year"])
    frame.to_parquet(tmp_path / "split=train", partition_cols=["year"])
    assert sorted(read_samples(tmp_path / "split=train", "train").frame.to_numpy().tolist()) == sorted(
        frame.to_numpy().tolist()
    )
    assert read_samples(datasets.Dataset.from_pandas(frame), "train").frame.equals(frame)


def test_parquet_images_are_split_into_parquet(scenes, tmp_path):
    result = byrote.split(
        write_parquet(tmp_path, make_records(scenes[:ITEM_COUNT]), file_count=3), tmp_path / "out", groups="artist"
    )
    splits = [pd.read_parquet(tmp_path / "out" / name) for name in (result.train, result.holdout)]
    assert not set(splits[0].artist) & set(splits[1].artist)
    assert sorted(pd.concat(splits).image.map(lambda cell: cell["bytes"])) == sorted(
        map(encode_png, scenes[:ITEM_COUNT])
    )


@pytest.mark.parametrize(
    "input_format", ["Parquet", "a directory of Parquet", "a pattern of Parquet", "a dataset", "a stream"]
)
def test_captions_are_read_as_prompts(input_format, scenes, tmp_path):
    assert read_prompts(FORMATS[input_format](tmp_path, scenes[:ITEM_COUNT]), "prompts").texts == [
        f"scene {n}" for n in range(ITEM_COUNT)
    ]


def write_truncated_tar(directory, images):
    file = write_tar(directory / "truncated.tar", make_webdataset_files(images, range(ITEM_COUNT)))
    with tarfile.open(file) as archive:
        end = archive.getmembers()[30].offset
    file.write_bytes(file.read_bytes()[:end])
    return file


INVALID_INPUTS = {
    "truncated or corrupt after 30 files": write_truncated_tar,
    "003.tar: there is no such file": lambda directory, images: (
        f"{write_tar_shards(directory, images)}/{{000..003}}.tar"
    ),
    "row 1 has no image": lambda directory, images: write_parquet(
        directory, {"jpg": [encode_png(images[0]), None] * 30}
    ),
    "row 1 cannot be read": lambda directory, images: write_parquet(
        directory, {"jpg": [encode_png(images[0]), b"<html>"] * 30}
    ),
    "in 'left' or in 'right'": lambda directory, images: write_parquet(
        directory, {column: list(map(encode_png, images)) for column in ("left", "right")}
    ),
    "differ in size": lambda directory, images: write_parquet(
        directory, {"tokens": [[1] * (20 + n) for n in range(ITEM_COUNT)]}
    ),
    "the splits train, test": lambda directory, images: datasets.DatasetDict(
        train=make_dataset(images), test=make_dataset(images)
    ),
}


@pytest.mark.parametrize("cause", INVALID_INPUTS)
def test_unreadable_part_of_set_raises_error(cause, scenes, tmp_path):
    with pytest.raises(byrote.InputError, match=cause):
        byrote.audit(INVALID_INPUTS[cause](tmp_path, scenes[:ITEM_COUNT]), scenes[100:120])


@pytest.mark.parametrize("variant", ["float16", ">f4", "int32", "fortran", "npz", "images"])
def test_memory_mapped_arrays_match_in_memory_arrays(variant, rng, scenes, tmp_path, monkeypatch):
    rows = scenes.reshape(3, 100, 32, 32, 3) if variant == "images" else 4 * rng.standard_normal((3, 100, 20))
    sets = list(rows.astype(variant) if variant[-1].isdigit() else np.asfortranarray(rows))
    expected = byrote.audit(*map(np.ascontiguousarray, sets)).checks
    files = []
    if variant == "npz":
        np.savez_compressed(tmp_path / "train.npz", np.asfortranarray(sets[0]))
        sets[0] = tmp_path / "train.npz"
    create_temporary_file = spool.tempfile.TemporaryFile
    monkeypatch.setattr(spool.tempfile, "TemporaryFile", lambda: files.append(create_temporary_file()) or files[-1])
    monkeypatch.setattr(spool, "_MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(spool, "_BLOCK_VALUES", 500)
    assert byrote.audit(*sets).checks == expected
    assert files


def write_long_line(file):
    with file.open("wb") as stream:
        stream.write(b"1,2,3")
        stream.truncate(3 * 2**30)


def write_oversized_image(file):
    header = bytearray(encode_png(np.zeros((8, 8), np.uint8)))
    header[16:24] = (60_000).to_bytes(4) * 2
    header[29:33] = zlib.crc32(header[12:29]).to_bytes(4)
    file.mkdir()
    (file / "scraped").write_bytes(header)


def write_zip_bomb(file):
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.npy", "w") as inner,
    ):
        for _ in range(20):
            inner.write(bytes(2**24))


def write_gzip_bomb(file):
    file.write_bytes(gzip.compress(b"1,2\n" * 2**22) * 1000)


def write_parquet_bomb(file):
    zeros = pa.table({"a": np.zeros(2**24, bool)})
    with pq.ParquetWriter(file, zeros.schema, compression="zstd") as writer:
        for _ in range(17):
            writer.write(zeros)


OVERSIZED_INPUTS = {
    "line.csv": (write_long_line, "a line of over 16 MiB"),
    "line.txt": (write_long_line, "a line of over 16 MiB"),
    "line.jsonl": (write_long_line, "a line of over 16 MiB"),
    "oversized_image": (write_oversized_image, "too large to decode"),
    "bomb.zip": (write_zip_bomb, "decompresses to over 200 times"),
    "bomb.npz": (write_zip_bomb, "decompresses to over 200 times"),
    "bomb.csv.gz": (write_gzip_bomb, "decompresses to over 200 times"),
    "bomb.tar.gz": (write_gzip_bomb, "decompresses to over 200 times"),
    "bomb.idx.gz": (write_gzip_bomb, "decompresses to over 200 times"),
    "bomb.parquet": (write_parquet_bomb, "decompresses to over 200 times"),
}
MEMORY_LIMITED_SCRIPT = """
import resource, sys, byrote
from byrote.data.prompts import read_prompts
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for file in sys.argv[1:]:
    try:
        read_prompts(file, "prompts") if file.endswith(".json") else byrote.audit(file, file, file)
    except byrote.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
def test_oversized_input_is_rejected_under_memory_limit(tmp_path):
    cases = OVERSIZED_INPUTS | {"line.json": (write_long_line, "over 512 MiB of text")}
    for name, (write, _) in cases.items():
        write(tmp_path / name)
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *cases], cwd=tmp_path, capture_output=True, text=True
    )
    errors = dict(zip(cases, process.stdout.splitlines(), strict=True))
    assert {name: error for name, error in errors.items() if name not in error or cases[name][1] not in error} == {}


def test_variable_length_lists_are_table_cells(tmp_path):
    file = write_parquet(tmp_path, {"age": range(ITEM_COUNT), "orders": [[1] * (20 + n) for n in range(ITEM_COUNT)]})
    assert list(read_samples(file, "train").frame) == ["age", "orders"]


def test_records_with_embeddings_are_split_as_records(tmp_path, rng):
    expected_records = [{"id": number, "embedding": rng.normal(size=32).tolist()} for number in range(ITEM_COUNT)]
    (file := tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, expected_records)))
    result = byrote.split(file, tmp_path / "out")
    lines = [
        line for name in (result.train, result.holdout) for line in (tmp_path / "out" / name).read_text().splitlines()
    ]
    assert sorted(map(json.loads, lines), key=lambda record: record["id"]) == expected_records
