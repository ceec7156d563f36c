"""False positive rate and power of the audit without a holdout, on images, tables, text and vectors.

The tests were designed on the data and seeds of --tuning, which the default run does not use.
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from sklearn.datasets import load_iris

import byrote
from benchmarks import datasets, scenarios
from benchmarks.simulation import TUNING_IMAGE_COUNT

SIZES = ((10, 100), (100, 1_000), (1_000, 500))  # (training set, samples)
COPY_COUNTS = (1, 2, 4, 6, 10, 20, 50, 100)


@cache
def load_population(name, is_tuning):
    if name == "fashion":
        return np.split(datasets.read_fashion(), [TUNING_IMAGE_COUNT])[not is_tuning]
    if name == "cifar10":
        return datasets.read_cifar10("test" if is_tuning else "train")
    return pd.read_csv(datasets.TABLES / f"adult_{'trn' if is_tuning else 'val'}.csv.gz")


def make_population(name, is_tuning, columns=None):
    def sample_items(rng, count):
        population = load_population(name, is_tuning)
        rows = rng.choice(len(population), count, replace=False)
        return population[rows] if name != "adult" else population.iloc[rows][columns or slice(None)]

    return sample_items


def make_gaussian(width, decimals=None):
    return lambda rng, count: rng.standard_normal((count, width)).round(decimals or 15)


def sample_sentences(rng, count):
    """Sample sentences of 3 to 12 words with Zipf frequencies, so that short ones recur."""
    return [" ".join(f"w{rank}" for rank in rng.zipf(1.5, rng.integers(3, 13)) % 5_000) for _ in range(count)]


def sample_with_duplicates(rng, count):
    """Sample embeddings of which 2% duplicate another."""
    rows = rng.standard_normal((count, 32))
    rows[: count // 50] = rows[count - count // 50 :]
    return rng.permutation(rows)


def apply_identity(samples, rng):
    return samples


def list_nulls(is_tuning):
    """Map each name to a sampler of real items, and a transform of unseen items into non-memorizing samples."""
    fashion = make_population("fashion", is_tuning)
    return {
        "Fashion-MNIST": (fashion, apply_identity),
        "Fashion-MNIST, blurred": (fashion, lambda samples, _: scenarios.blur_images(samples)),
        "Fashion-MNIST, under-fit": (fashion, scenarios.sample_underfit),
        "Fashion-MNIST, collapsed": (fashion, scenarios.sample_collapsed),
        "Fashion-MNIST, real duplicates": (
            lambda rng, count: rng.permutation(scenarios.add_duplicates(fashion(rng, count), rng)),
            apply_identity,
        ),
        "Fashion-MNIST, heavy ties": (
            lambda rng, count: scenarios.quantize_to_symbols(fashion(rng, count)),
            apply_identity,
        ),
        "CIFAR-10": (make_population("cifar10", is_tuning), apply_identity),
        "Adult": (make_population("adult", is_tuning), apply_identity),
        "Adult, 5 columns": (
            make_population("adult", is_tuning, ["age", "education", "occupation", "sex", "hours-per-week"]),
            apply_identity,
        ),
        "Sentences": (sample_sentences, apply_identity),
        "Vectors of 2": (make_gaussian(2), apply_identity),
        "Vectors of 2, two decimals": (make_gaussian(2, 2), apply_identity),
        "Vectors of 3, one decimal": (make_gaussian(3, 1), apply_identity),
        "The same, samples of 0.7 times the spread": (make_gaussian(3, 1), lambda rows, _: (0.7 * rows).round(1)),
        "The same, samples not rounded": (
            make_gaussian(3, 1),
            lambda rows, rng: rows + rng.uniform(-0.05, 0.05, rows.shape),
        ),
        "Vectors of 32": (make_gaussian(32), apply_identity),
        "Vectors of 32, 2% duplicates": (sample_with_duplicates, apply_identity),
    }


def list_copies(is_tuning):
    """Map each name to a sampler of real items, and a transform of training items into copies."""
    fashion = make_population("fashion", is_tuning)
    return {
        "Fashion-MNIST, exact": (fashion, apply_identity),
        "Fashion-MNIST, JPEG": (fashion, lambda images, _: scenarios.compress_images(images)),
        "Adult, exact": (make_population("adult", is_tuning), apply_identity),
        "Vectors of 32, noise of 0.1": (make_gaussian(32), lambda rows, rng: rng.normal(rows, 0.1)),
    }


def is_flagged(sample_items, transform, sizes, seed, copy_count=0):
    """Return whether the verdict is `copying`. `transform` applies to the copies if any, otherwise to all samples."""
    rng = np.random.default_rng(seed)
    train_count = sizes[0]
    items = sample_items(rng, sum(sizes))
    train, samples = items[:train_count], items[train_count + copy_count :]
    if copy_count:
        concatenate = pd.concat if isinstance(train, pd.DataFrame) else np.concatenate
        samples = concatenate([transform(train[:copy_count], rng), samples])
    return byrote.audit(train, samples if copy_count else transform(samples, rng), seed=seed).verdict == "copying"


def print_header(title):
    print(f"\n| {title} | {' | '.join(f'{n:,} x {m:,}' for n, m in SIZES)} |\n{'|---' * (len(SIZES) + 1)}|")


def print_false_positives(seeds, is_tuning, prefix):
    print_header("Null")
    counts = []
    for name, null in list_nulls(is_tuning).items():
        if not name.startswith(prefix):
            continue
        counts += [sum(is_flagged(*null, sizes, seed) for seed in seeds) for sizes in SIZES]
        print(f"| {name} | {' | '.join(f'{count / len(seeds):.0%}' for count in counts[-len(SIZES) :])} |", flush=True)
    low, high = binomtest(max(counts), len(seeds)).proportion_ci()
    print(f"\nAll: {sum(counts)} of {len(counts) * len(seeds):,}. The worst cell's interval: {low:.1%} to {high:.1%}.")
    iris = (np.split(np.random.default_rng(seed).permutation(load_iris().data), 2) for seed in seeds)
    print(f"Halves of Iris: {np.mean([byrote.audit(*halves).verdict == 'copying' for halves in iris]):.0%}")


def print_power(seeds, is_tuning, prefix):
    print_header("Copies")

    def find_copy_count(case, sizes):
        for count in (count for count in COPY_COUNTS if count <= sizes[0]):
            if np.mean([is_flagged(*case, sizes, seed, count) for seed in seeds]) >= 0.8:
                return str(count)
        return "never"

    for name, case in list_copies(is_tuning).items():
        if name.startswith(prefix):
            print(f"| {name} | {' | '.join(find_copy_count(case, sizes) for sizes in SIZES)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--power-repeats", type=int, default=20)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--only", default="", help="Prefix of the names to run.")
    options = parser.parse_args()
    first_seed = 0 if options.tuning else 10_000
    print_false_positives(range(first_seed, first_seed + options.repeats), options.tuning, options.only)
    print_power(range(first_seed, first_seed + options.power_repeats), options.tuning, options.only)
