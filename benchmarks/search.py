"""byrote's search against other libraries: the same queries and pool, k = 10, the index built inside the timing."""

import argparse

import faiss
import numpy as np
from sklearn.neighbors import NearestNeighbors

from benchmarks.datasets import TABLES, read_fashion, resize_images
from benchmarks.measuring import time_call, time_implementations
from byrote.data.reading import read_samples
from byrote.features.columns import match_tables
from byrote.features.dinov2 import Dinov2
from byrote.search import SymbolIndex, VectorIndex

NEIGHBOR_COUNT = 10


def compare_searches(name, search, baselines, repeats, tolerance=0.0):
    """Time `search` and `baselines`, which each return distances of shape (queries, k), and print a table row."""
    search()  # compiles the kernels, once per installation
    distances, times = time_implementations({"byrote": search, **baselines}, repeats)
    for baseline in baselines:
        np.testing.assert_allclose(
            distances[baseline], distances["byrote"], atol=tolerance * distances["byrote"].mean(), rtol=0
        )
    baseline_cells = ", ".join(f"{baseline} {times[baseline]:.2f} s" for baseline in baselines)
    speedup = min(map(times.get, baselines)) / times["byrote"]
    print(f"| {name} | {times['byrote']:.2f} s | {baseline_cells} | {speedup:.1f}x |", flush=True)


def compare_symbol_searches(name, pool, queries, repeats):
    """Compare with FAISS on one-hot bits, packed outside its timing and padded to its fastest code size."""
    rows = np.concatenate([pool, queries])
    bits = np.packbits(np.hstack([column[:, None] == np.unique(column) for column in rows.T]), axis=1)

    def search(codes, count):
        index = faiss.IndexBinaryFlat(8 * codes.shape[1])
        index.add(codes[: len(pool)])
        return index.search(codes[len(pool) :][:count], NEIGHBOR_COUNT)[0] / 2

    def time_codes(codes):
        return time_call(lambda: search(codes, 1000))[1]

    codes = min((np.pad(bits, ((0, 0), (0, -bits.shape[1] % size))) for size in (8, 16, 32, 64)), key=time_codes)
    baselines = {"FAISS": lambda: search(codes, len(queries))}
    compare_searches(name, lambda: SymbolIndex([pool]).search(queries, k=NEIGHBOR_COUNT).distances, baselines, repeats)


def compare_vector_searches(name, rows, repeats):
    pool, queries = rows[:50_000], rows[50_000:55_000]
    float_pool, float_queries = pool.astype(np.float32), queries.astype(np.float32)

    def search_with_faiss():
        index = faiss.IndexFlatL2(pool.shape[1])
        index.add(float_pool)
        return np.sqrt(index.search(float_queries, NEIGHBOR_COUNT)[0])

    def search_with_sklearn():
        return (
            NearestNeighbors(n_neighbors=NEIGHBOR_COUNT, algorithm="brute").fit(float_pool).kneighbors(float_queries)[0]
        )

    baselines = {"FAISS": search_with_faiss, "scikit-learn": search_with_sklearn}
    # The baselines subtract large float32 sums, so their distances are approximate.
    compare_searches(
        name,
        lambda: VectorIndex([pool]).search(queries, k=NEIGHBOR_COUNT).distances,
        baselines,
        repeats,
        tolerance=1e-2,
    )


def benchmark_symbols(repeats):
    rows = np.random.default_rng(0).integers(0, 6, (85_536, 16), np.uint8)
    compare_symbol_searches("20,000 x 65,536, 16 random symbols of 6", rows[:65_536], rows[65_536:], repeats)
    levels = (resize_images(read_fashion(), 20).astype(int) * 6 // 256).astype(np.uint8)
    pool, queries = levels[:65_536].reshape(-1, 400), levels[-20_000:, :, ::-1].reshape(-1, 400)
    compare_symbol_searches("20,000 x 65,536, Fashion-MNIST as 400 symbols", pool, queries, repeats)
    tables = [read_samples(TABLES / f"adult_{name}.csv.gz", name) for name in ("trn", "val", "mostly")]
    train, holdout, generated = match_tables(tables, None).symbols
    compare_symbol_searches("50,000 x 48,842, Adult", np.concatenate([train, holdout]), generated, repeats)


def benchmark_vectors(repeats):
    images = read_fashion()[:55_000]
    embed = Dinov2()
    resized_images = resize_images(images, 56)[..., None]
    features = np.concatenate([embed(batch) for batch in np.array_split(resized_images, 110)])
    compare_vector_searches("5,000 x 50,000, DINOv2 features of Fashion-MNIST, 384", features, repeats)
    compare_vector_searches("5,000 x 50,000, Fashion-MNIST bytes, 784", images.reshape(-1, 784), repeats)
    compare_vector_searches(
        "5,000 x 50,000, Fashion-MNIST floats, 784", images.reshape(-1, 784) / np.float32(255), repeats
    )
    noise = np.random.default_rng(0).standard_normal((55_000, 384), np.float32)
    compare_vector_searches("5,000 x 50,000, Gaussian noise (the worst case), 384", noise, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["symbols", "vectors"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Queries x pool | byrote | Baselines | Ratio to the fastest |\n|---|---|---|---|")
    for name, benchmark in {"symbols": benchmark_symbols, "vectors": benchmark_vectors}.items():
        if options.only in (None, name):
            benchmark(options.repeats)
