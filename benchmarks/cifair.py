"""Matches of CIFAR-10's test images in its training set, against the labels of ciFAIR (Barz and Denzler, 2020).

Settings were tuned on the classes airplane, bird, deer, frog and ship. Two sheets are saved for review: unlabeled test
images with their matches, and labeled ones with the labeled image and the different match.
"""

import argparse

import numpy as np
import pandas as pd
from PIL import Image

import byrote
from benchmarks.datasets import CIFAR10, read_named_cifar10

TUNING_CLASSES = ("airplane/", "bird/", "deer/", "frog/", "ship/")


def save_sheet(groups, path):
    tiles = [np.pad(np.hstack(group), ((0, 2), (0, 4), (0, 0)), constant_values=255) for group in groups]
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % 6)
    sheet = np.vstack([np.hstack(tiles[start : start + 6]) for start in range(0, len(tiles), 6)])
    Image.fromarray(sheet.repeat(3, axis=0).repeat(3, axis=1)).save(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", type=int, default=1_000, help="Number of unlabeled test images to match.")
    options = parser.parse_args()
    train, test = read_named_cifar10("train"), read_named_cifar10("test")
    labels = pd.read_csv(CIFAR10 / "near_duplicates.csv")
    others = np.random.default_rng(0).permutation(sorted(test.keys() - set(labels.test)))[: options.others]
    labels = labels[labels.judgment == 1].reset_index()
    train_names, train_images = np.array(list(train)), np.stack(list(train.values()))
    matches = byrote.CopyIndex(train_images).match(np.stack([test[name] for name in [*labels.test, *others]]))
    labeled, unlabeled = matches[: len(labels)], matches[len(labels) :].assign(name=others)
    is_correct = labeled.is_copy & (train_names[labeled.train_item] == labels.train)
    is_tuning = labels.test.str.startswith(TUNING_CLASSES)
    print(f"Flagged: {labeled.is_copy.sum()} of {len(labels)}. Matched to the labeled image: {is_correct.sum()}.")
    print(f"In the classes not tuned on: {is_correct[~is_tuning].sum()} of {(~is_tuning).sum()}.")
    flagged = unlabeled[unlabeled.is_copy].sort_values("score")
    print(f"Other test images flagged: {len(flagged)} of {len(others)}.")
    save_sheet([(test[row.name], train_images[row.train_item]) for row in flagged.itertuples()], "cifair-others.png")
    disputed = labels.assign(row=labeled.train_item)[labeled.is_copy & ~is_correct].itertuples()
    save_sheet([(test[row.test], train[row.train], train_images[row.row]) for row in disputed], "cifair-disputed.png")
