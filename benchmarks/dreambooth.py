"""The recommendation without a holdout, on DreamBooth runs of the testbed: python -m benchmarks.dreambooth [RUN...]

A run, from 0 to 8, is one of three garments with one of three seeds. It trains the whole UNet on 15 unseen images.
Each checkpoint is then measured again on new samples. It requires Fashion-MNIST.
"""

import copy
import sys
from itertools import product

import numpy as np
import torch

import byrote
from benchmarks.testbeds import get_unseen_images, pad_images
from byrote.diffusion import denoising_loss
from byrote.lab.testbed.catalog import sample_catalog
from byrote.lab.testbed.recipes import RECIPES
from byrote.lab.testbed.training import convert_to_tensor

RUNS = list(product(("bag", "sandal", "coat"), range(3)))
CHECKPOINT_STEPS = (5, 40, 320)
BATCH_SIZE = 5


def fine_tune(images, prompt, checkpoint_steps, seed):
    """Train on one prompt without caption dropout, as diffusers' DreamBooth script does. Return models by step."""
    torch.manual_seed(seed)
    model, checkpoints = byrote.load("testbed"), {}
    model.pipeline.set_progress_bar_config(disable=True)
    latents, condition = model.encode(convert_to_tensor(images)), model.encode_text([prompt] * BATCH_SIZE)[0]
    optimizer = torch.optim.AdamW(model.network.requires_grad_().parameters(), 5e-4)
    for step in range(1, max(checkpoint_steps) + 1):
        x, t = latents[torch.randint(len(latents), (BATCH_SIZE,))], torch.randint(1, 1001, (BATCH_SIZE,))
        optimizer.zero_grad()
        denoising_loss(model, x, t.to(model.device), torch.randn_like(x), condition).mean().backward()
        optimizer.step()
        if step in checkpoint_steps:
            checkpoints[step] = byrote.load(copy.deepcopy(model.pipeline))
    return checkpoints


def check_run(catalog, garment, seed):
    images, prompt = (
        np.random.default_rng(seed).permutation(get_unseen_images(catalog, garment))[:15],
        f"a sks {garment}",
    )
    checkpoints, train = fine_tune(images, prompt, CHECKPOINT_STEPS, seed), pad_images(images)
    result, fresh = (byrote.sweep(checkpoints, train, trigger=prompt, seed=sample_seed) for sample_seed in (0, 1))
    rows = list(zip(result.checkpoints, fresh.checkpoints, strict=True))
    print(
        garment, seed, *(f"{old.step}: {old.copy_rate:.1%}, {new.copy_rate:.1%} {old.standing};" for old, new in rows)
    )
    for old, new in rows:
        if old.standing == "recommended":
            best = max((each.fidelity or 0 for each in fresh.checkpoints if each.copy_rate < 0.1), default=np.nan)
            fidelity = f"fidelity {new.fidelity / best:.1%} of the best"
            print(f"  bound {old.copy_bound:.1%}, new rate {new.copy_rate:.1%}, {fidelity}")


if __name__ == "__main__":
    fashion_catalog = sample_catalog(RECIPES["fashion"], *RECIPES["fashion"].read_dataset(None), 0)
    for index in map(int, sys.argv[1:] or range(len(RUNS))):
        check_run(fashion_catalog, *RUNS[index])
