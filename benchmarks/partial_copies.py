"""Recall of edited DreamBooth photos, against PDQ, pHash and DINOv2, with the same subjects' photos as negatives.

Each subject's photos are dealt into two folds. One fold is the training set, its edits are the positives, and the other
fold's edits are the negatives; then the folds swap. A positive counts only if it is matched to its own source.
"""

import argparse
from functools import cache

import imagehash
import numpy as np
import pdqhash
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from transformers import Dinov2Model

import byrote
from benchmarks.datasets import read_dreambooth
from benchmarks.edits import EDITS
from byrote.features import dinov2
from byrote.runtime.hub import limit_hub_timeout

VAE_SIZE = 128  # 16 x 16 latents, so the decoder invents much of the detail


@cache
def load_vae():
    return AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")


def reconstruct_with_vae(image, others, rng):
    pixels = torch.tensor(np.asarray(image.resize((VAE_SIZE, VAE_SIZE)))).permute(2, 0, 1)[None] / 127.5 - 1
    decoded = load_vae()(pixels).sample[0].permute(1, 2, 0)
    return Image.fromarray((127.5 * decoded + 128).clamp(0, 255).byte().numpy()).resize(image.size)


def compute_pdq_distances(train, samples):
    """Use all eight dihedral hashes of a sample."""
    train_bits = np.array([pdqhash.compute(np.asarray(image))[0] for image in train])
    sample_bits = np.array([pdqhash.compute_dihedral(np.asarray(image))[0] for image in samples])
    return (sample_bits[:, :, None] != train_bits).sum(axis=3).min(axis=1)


def compute_phash_distances(train, samples):
    train_hashes = list(map(imagehash.phash, train))
    return np.array([[value - other for other in train_hashes] for value in map(imagehash.phash, samples)])


def compute_dinov2_distances(train, samples):
    """Compare class tokens by cosine, after the model's own preprocessing: resize to 256, and crop the central 224."""
    model, features = Dinov2Model.from_pretrained(dinov2.MODEL, revision=dinov2.REVISION), []
    for image in [*train, *samples]:
        cropped = ImageOps.crop(ImageOps.fit(image, (256, 256)), 16)
        pixels = (np.asarray(cropped) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        features.append(model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).pooler_output[0])
    features = torch.nn.functional.normalize(torch.stack(features)).numpy()
    return 1 - features[len(train) :] @ features[: len(train)].T


RIVALS = {"PDQ": compute_pdq_distances, "pHash": compute_phash_distances, "DINOv2": compute_dinov2_distances}


@torch.no_grad()
def run_benchmark(is_tuning, rivals):
    subjects, rng = read_dreambooth(not is_tuning), np.random.default_rng(0)
    unrelated = [photo for photos in read_dreambooth(is_tuning) for photo in photos]
    edits = EDITS | ({"Stable Diffusion's VAE": reconstruct_with_vae} if rivals else {})
    folds = [[photo for photos in subjects for photo in photos[start::2]] for start in (0, 1)]
    edited = [[edit(photo, unrelated, rng) for photo in fold for edit in edits.values()] for fold in folds]
    scores, is_correct, is_copy, edit_ids = {}, {}, [], []
    for fold, train in enumerate(folds):
        samples = edited[fold] + edited[1 - fold]
        sources = np.r_[np.arange(len(train)).repeat(len(edits)), np.full(len(edited[1 - fold]), -1)]
        edit_ids += np.where(sources >= 0, np.arange(len(samples)) % len(edits), -1).tolist()
        matches = byrote.CopyIndex(train).match(samples)
        assert len(matches) == len(samples), "a sample was taken for a contact sheet"
        is_copy += matches.is_copy.tolist()
        results = {"byrote": (matches.score, matches.train_item)}
        for name, compute_distances in rivals.items():
            distances = compute_distances(train, samples)
            results[name] = distances.min(axis=1), distances.argmin(axis=1)
        for name, (values, rows) in results.items():
            scores.setdefault(name, []).extend(values)
            is_correct.setdefault(name, []).extend(rows == sources)
    edit_ids = np.array(edit_ids)
    flags = {"byrote, by default": np.array(is_copy)}
    is_correct["byrote, by default"] = is_correct["byrote"]
    for name, values in scores.items():
        negatives = np.sort(np.array(values)[edit_ids < 0])
        flags[name] = np.array(values) < negatives[len(negatives) // 100]
    hits = {name: is_flagged & is_correct[name] for name, is_flagged in flags.items()}
    print(f"| Edit | {' | '.join(hits)} |\n{'|---' * (len(hits) + 1)}|")
    for edit_id, edit_name in enumerate(edits):
        print(f"| {edit_name} | {' | '.join(f'{mask[edit_ids == edit_id].mean():.0%}' for mask in hits.values())} |")
    misses = (str(np.count_nonzero(~mask[edit_ids >= 0])) for mask in hits.values())
    print(f"| Misses of {np.count_nonzero(edit_ids >= 0)} | {' | '.join(misses)} |")
    print(f"| False positives | {' | '.join(f'{mask[edit_ids < 0].mean():.1%}' for mask in flags.values())} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="Use the tuning subjects, without rivals or the VAE.")
    is_tuning = parser.parse_args().tuning
    limit_hub_timeout()
    run_benchmark(is_tuning, {} if is_tuning else RIVALS)
