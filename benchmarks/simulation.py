"""False positive rate and power of the audit on Fashion-MNIST, compared with four published metrics.

Each repeat samples a new pool of 4,000 images and 1,000 samples. The audit's settings were tuned on the first
20,000 images, which are not used here. Completed repeats are stored in --log, so an interrupted run resumes.
The audit searches no partial copies in these images; `benchmarks.partial_nulls` simulates data in which it does.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from benchmarks import scenarios
from benchmarks.datasets import read_fashion
from benchmarks.rivals import METRIC_NAMES, BaselineMetrics
from byrote.copies.finder import CopySearch, WholeSearch
from byrote.copies.pairing import Pairing
from byrote.copies.scores import score_neighbors
from byrote.data.samples import EncodedSamples
from byrote.runtime.context import NO_CONTEXT
from byrote.search import Neighbors
from byrote.tasks.audit.results import POSITIVE_VERDICTS
from byrote.tasks.audit.workflow import audit_samples, compute_audit_result

POOL_SIZE, SAMPLE_COUNT, TUNING_IMAGE_COUNT = 4_000, 1_000, 20_000
COPY_COUNTS = (2, 4, 6, 8, 10, 12, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 400)
TRAIN_SIZES = {"50/50": POOL_SIZE // 2, "90/10": POOL_SIZE * 9 // 10}


def generate_null_trials(pool, unbiased, rng):
    """Yield a training set, a holdout, and the non-memorizing sample sets to audit against them."""
    half = len(pool) // 2
    non_memorizing = {
        "under-fit": scenarios.sample_underfit(unbiased, rng),
        "collapsed": scenarios.sample_collapsed(unbiased, rng),
    }
    yield pool[:half], pool[half:], {"fair": unbiased, "blurred": scenarios.blur_images(unbiased), **non_memorizing}
    train_size = len(pool) * 9 // 10
    yield (
        pool[:train_size],
        pool[train_size:],
        {"small holdout": unbiased, "small holdout, blurred": scenarios.blur_images(unbiased)},
    )
    combined = np.concatenate([pool, unbiased])
    for name, transformed in (
        ("heavy ties", scenarios.quantize_to_symbols(combined)),
        ("real duplicates", rng.permutation(scenarios.add_duplicates(combined, rng))),
    ):
        yield transformed[:half], transformed[half : len(pool)], {name: transformed[len(pool) :]}
    yield (
        scenarios.compress_images(pool[:half]),
        pool[half:],
        {"JPEG train": unbiased, "JPEG train, blurred": scenarios.blur_images(unbiased)},
    )


def run_nulls(pool, unbiased, rng, seed):
    for train, holdout, sample_sets in generate_null_trials(pool, unbiased, rng):
        null_distribution, encoded = scenarios.prepare_audit(train, holdout, list(sample_sets.values()), seed)
        baselines = BaselineMetrics(train, holdout)
        for (name, samples), rows in zip(sample_sets.items(), encoded, strict=True):
            yield (
                name,
                audit_samples(null_distribution, rows, seed).verdict,
                baselines.compute_statistics(baselines.compute_distances(samples)),
            )


def run_copies(pool, unbiased, rng, seed):
    """Audit mixtures with copies. A sample's neighbors do not depend on the other samples, so it is searched once."""
    for split, train_size in TRAIN_SIZES.items():
        train, holdout = pool[:train_size], pool[train_size:]
        sources = train[rng.permutation(train_size)[: max(COPY_COUNTS)]]
        samples = np.concatenate(
            [unbiased, *(transform(sources, rng) for transform in scenarios.COPY_TRANSFORMS.values())]
        )
        null_distribution, (_, encoded) = scenarios.prepare_audit(train, holdout, [unbiased, samples], seed)
        neighbor_scores = score_neighbors(
            null_distribution.pool, encoded.rows, NO_CONTEXT, "", median_fifth_distance=null_distribution.fifth_distance
        )
        baselines = BaselineMetrics(train, holdout)
        distances = baselines.compute_distances(samples)
        for index, kind in enumerate(scenarios.COPY_TRANSFORMS):
            for count in COPY_COUNTS:
                rows = np.r_[count:SAMPLE_COUNT, SAMPLE_COUNT + index * len(sources) + np.arange(count)]
                mixed = EncodedSamples(encoded.rows[rows], encoded.fingerprints[rows])
                verdict = audit_searched(null_distribution, mixed, select_rows(neighbor_scores, rows), seed).verdict
                yield f"{split}|{kind}|{count}", verdict, baselines.compute_statistics(distances[rows])


def audit_searched(null_distribution, samples, neighbor_scores, seed):
    pairing = Pairing(null_distribution.pool, samples, neighbor_scores)
    return compute_audit_result(null_distribution, CopySearch({"": WholeSearch(null_distribution, pairing)}), seed)


def select_rows(neighbor_scores, rows):
    ids, distances = neighbor_scores.neighbors.ids[rows], neighbor_scores.neighbors.distances[rows]
    tied = distances == distances[:, :1]
    votes = np.bincount(ids[tied], (tied / tied.sum(axis=1, keepdims=True))[tied], len(neighbor_scores.neighbors.votes))
    arrays = {name: value[rows] for name, value in vars(neighbor_scores).items() if isinstance(value, np.ndarray)}
    return replace(
        neighbor_scores,
        neighbors=Neighbors(ids, distances, votes, neighbor_scores.neighbors.nearest_tags[rows]),
        **arrays,
    )


def run_simulation(log_path, repeats, power_repeats):
    images = read_fashion()[TUNING_IMAGE_COUNT:]
    completed_count = len(log_path.read_text().splitlines()) if log_path.exists() else 0
    for seed in range(completed_count, repeats):
        rng = np.random.default_rng(seed)
        pool, unbiased = np.split(images[rng.permutation(len(images))[: POOL_SIZE + SAMPLE_COUNT]], [POOL_SIZE])
        trials = [
            *run_nulls(pool, unbiased, rng, seed),
            *(run_copies(pool, unbiased, rng, seed) if seed < power_repeats else ()),
        ]
        with log_path.open("a") as file:
            print(json.dumps(trials), file=file)


def print_tables(log_path):
    verdicts, statistics = defaultdict(list), defaultdict(list)
    for line in log_path.read_text().splitlines():
        for name, verdict, values in json.loads(line):
            verdicts[name].append(verdict)
            statistics[name].append(values[: len(METRIC_NAMES)])
    # The baselines define no threshold. Each gets the best one for a false positive rate of 5% on unbiased samples.
    null_names = {"50/50": "fair", "90/10": "small holdout"}
    thresholds = {
        split: np.quantile(statistics[name], 0.95, axis=0, method="higher") for split, name in null_names.items()
    }

    def compute_positive_rates(name):
        split = "90/10" if name.startswith(("90/10", "small holdout")) else "50/50"
        return [
            np.isin(verdicts[name], POSITIVE_VERDICTS).mean(),
            *(np.array(statistics[name]) > thresholds[split]).mean(axis=0),
        ]

    print(f"| Null | False positives (95% interval) | Negative verdict | {' | '.join(METRIC_NAMES)} |\n{'|---' * 7}|")
    for name in (name for name in verdicts if "|" not in name):
        byrote_rate, *baseline_rates = compute_positive_rates(name)
        low, high = binomtest(round(byrote_rate * len(verdicts[name])), len(verdicts[name])).proportion_ci()
        negative_rate = verdicts[name].count("no_bias_detected") / len(verdicts[name])
        cells = ["-" if name == "heavy ties" else f"{rate:.0%}" for rate in baseline_rates]
        print(f"| {name} | {byrote_rate:.1%} ({low:.1%} to {high:.1%}) | {negative_rate:.1%} | {' | '.join(cells)} |")

    print(f"\n| Split | Copies | byrote | byrote withholds the negative verdict | {' | '.join(METRIC_NAMES)} |")
    print("|---" * 8 + "|")
    for split in TRAIN_SIZES:
        for kind in scenarios.COPY_TRANSFORMS:
            names = [f"{split}|{kind}|{count}" for count in COPY_COUNTS]
            withheld = [np.mean(np.array(verdicts[name]) != "no_bias_detected") for name in names]
            byrote_rates, *baseline_rates = np.transpose([compute_positive_rates(name) for name in names])
            cells = map(find_required_count, (byrote_rates, withheld, *baseline_rates))
            print(f"| {split} | {kind} | {' | '.join(cells)} |")


def find_required_count(rates):
    """Find the minimum copy count from which the rate stays at 80% or more."""
    return next(
        (str(count) for index, count in enumerate(COPY_COUNTS) if min(rates[index:]) >= 0.8), f"over {max(COPY_COUNTS)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--power-repeats", type=int, default=50)
    parser.add_argument("--log", type=Path, default=Path("simulation.jsonl"))
    options = parser.parse_args()
    run_simulation(options.log, options.repeats, options.power_repeats)
    print_tables(options.log)
