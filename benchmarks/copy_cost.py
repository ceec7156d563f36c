"""Time and memory of an audit and of a `CopyIndex`, on JPEG files of 512 x 512 pixels.

The files are collages of CIFAR-10 images. DreamBooth photos among them, and edits of those, measure retrieval.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import byrote
from benchmarks.datasets import read_cifar10, read_dreambooth
from benchmarks.edits import EDITS
from byrote.runtime.threads import map_in_threads


def write_collages(directory, count, patches, stream):
    def write_collage(index):
        rng = np.random.default_rng([stream, index])
        collage = cv2.resize(patches[rng.integers(len(patches))], (256, 256))
        for size in rng.integers(24, 96, 25):
            top, left = rng.integers(256 - size, size=2)
            collage[top : top + size, left : left + size] = cv2.resize(
                patches[rng.integers(len(patches))], (size, size)
            )
        cv2.imwrite(directory / f"{index:06}.jpg", cv2.resize(collage, (512, 512)))

    directory.mkdir()
    list(map_in_threads(write_collage, range(count)))


def run_benchmark(directory, train_count, sample_count, measures_index):
    photos, others = ([photo for subject in read_dreambooth(half) for photo in subject] for half in (1, 0))
    patches, rng, edits = read_cifar10("train"), np.random.default_rng(0), list(EDITS.values())
    write_collages(directory / "train", train_count - len(photos), patches, 0)
    write_collages(directory / "samples", sample_count - len(photos), patches, 1)
    del patches
    for index, photo in enumerate(photos):
        photo.resize((512, 512)).save(directory / f"train/photo-{index}.jpg")
        edits[index % len(edits)](photo, others, rng).resize((512, 512)).save(directory / f"samples/photo-{index}.jpg")
    start = time.perf_counter()
    matches = byrote.audit(directory / "train", directory / "samples").samples.to_frame()
    print(f"Audit of {sample_count:,} against {train_count:,}: {time.perf_counter() - start:.0f} s")
    print(f"Peak memory, with mapped files: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    is_edit = matches["sample"].str.startswith("photo")
    found_count = (matches.is_copy & (matches["sample"] == matches.train_item))[is_edit].sum()
    print(f"Edits found: {found_count} of {len(photos)}. Others flagged: {matches.is_copy[~is_edit].sum()}", flush=True)
    if measures_index:
        byrote.CopyIndex(directory / "train").save(directory / "index.npz")
        size = (directory / "index.npz").stat().st_size
        start = time.perf_counter()
        index = byrote.CopyIndex.load(directory / "index.npz")
        print(f"Index: {size / 1e6:.0f} MB, loads in {time.perf_counter() - start:.1f} s")
        durations = []
        for path in rng.permutation(sorted((directory / "samples").iterdir()))[:40]:
            start = time.perf_counter()
            index.match(path)
            durations.append(1000 * (time.perf_counter() - start))
        print(f"One match: median {np.median(durations):.0f} ms, 90th percentile {np.quantile(durations, 0.9):.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=1_000)
    parser.add_argument("--no-index", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        run_benchmark(Path(name), options.train, options.samples, not options.no_index)
