"""False positives and power of the partial-copy tests, on data in which real items share parts."""

import argparse
from functools import cache, partial

import numpy as np
import pandas as pd

import byrote
from benchmarks import datasets, scenarios
from byrote.tasks.audit.results import POSITIVE_VERDICTS

VOCABULARY_SIZE, SEQUENCE_LENGTH, SPAN_LENGTH, COPY_COUNT = 5_000, 64, 20, 10


@cache
def load_cifar10():
    return datasets.read_cifar10("train")


@cache
def load_adult():
    return pd.read_csv(datasets.TABLES / "adult_val.csv.gz")


def sample_framed_images(rng, count, frame_count, framed_fraction):
    """Give a fraction of the images one of a few shared backgrounds, around a central 20 x 20 pixels."""
    images = load_cifar10()[rng.choice(len(load_cifar10()), count + frame_count, replace=False)]
    images, frames = images[:count], images[count:]
    framed = frames[rng.integers(frame_count, size=count)]
    framed[:, 6:26, 6:26] = images[:, 6:26, 6:26]
    return np.where(rng.random((count, 1, 1, 1)) < framed_fraction, framed, images)


def sample_tokens(rng, count, boilerplate_count=0):
    """Sample Zipf tokens. Half of the sequences get one of some 30-token spans, whose frequencies are Zipf too."""
    sequences, spans = np.split(rng.zipf(1.1, (count + boilerplate_count, SEQUENCE_LENGTH)) % VOCABULARY_SIZE, [count])
    for sequence in sequences[::2] if boilerplate_count else []:
        start = rng.integers(SEQUENCE_LENGTH - 30)
        sequence[start : start + 30] = spans[rng.zipf(1.3) % boilerplate_count, :30]
    return rng.permutation(sequences)


def sample_customers(rng, count, customer_count=10**9):
    """Sample Adult rows with an account number, which recurs if there are few customers."""
    table = load_adult().sample(count, random_state=rng, ignore_index=True)
    return table.assign(account=10**9 + rng.integers(customer_count, size=count) * 2_654_435_761 % 8_999_999_993)


def copy_spans(train, samples, rng):
    for row in range(COPY_COUNT):
        source, target = rng.integers(SEQUENCE_LENGTH - SPAN_LENGTH, size=2)
        samples[row, target : target + SPAN_LENGTH] = train[row, source : source + SPAN_LENGTH]
    return samples


def copy_accounts(train, samples, rng):
    return samples.assign(account=np.r_[train.account[:COPY_COUNT], samples.account[COPY_COUNT:]])


def blur_samples(train, samples, rng):
    return np.stack([scenarios.blur_images(samples[..., channel]) for channel in range(3)], axis=3)


# Each has a sampler, the size of each of the three sets, and a change to the samples.
NULLS = {
    "One background in all images": (partial(sample_framed_images, frame_count=1, framed_fraction=1), 60, None),
    "Ten backgrounds in 30%": (partial(sample_framed_images, frame_count=10, framed_fraction=0.3), 60, None),
    "The same, samples blurred": (partial(sample_framed_images, frame_count=10, framed_fraction=0.3), 60, blur_samples),
    "5 boilerplate spans": (partial(sample_tokens, boilerplate_count=5), 1_000, None),
    "500 boilerplate spans": (partial(sample_tokens, boilerplate_count=500), 1_000, None),
    "Adult with recurring accounts": (partial(sample_customers, customer_count=100_000), 1_000, None),
}
COPIES = {
    f"{COPY_COUNT} spans of {SPAN_LENGTH} tokens": (sample_tokens, 1_000, copy_spans),
    f"{COPY_COUNT} account numbers": (sample_customers, 1_000, copy_accounts),
}


def run_trial(sample_items, size, change_samples, seed):
    """Return whether the verdict is positive with a holdout and without one, and the number of samples flagged."""
    rng = np.random.default_rng(seed)
    items = sample_items(rng, 3 * size)
    train, holdout, samples = items[:size], items[size : 2 * size], items[2 * size :]
    samples = change_samples(train, samples, rng) if change_samples else samples
    results = [byrote.audit(train, samples, real, seed=seed) for real in (holdout, None)]
    return [*(result.verdict in POSITIVE_VERDICTS for result in results), results[0].near_copies / size]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--image-repeats", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=10_000)
    options = parser.parse_args()
    print("| Data | Repeats | Positive with a holdout | Positive without | Samples flagged |\n" + "|---" * 5 + "|")
    for name, case in (COPIES | dict(reversed(NULLS.items()))).items():
        repeats = options.repeats if case[1] >= 1_000 else options.image_repeats
        with_holdout, without, flagged = np.mean([run_trial(*case, options.first_seed + n) for n in range(repeats)], 0)
        print(f"| {name} | {repeats} | {with_holdout:.0%} | {without:.0%} | {flagged:.1%} |", flush=True)
