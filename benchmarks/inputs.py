"""Writes the inputs of `benchmarks.cases` into the working directory."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import byrote
from benchmarks.datasets import TABLES, read_fashion, resize_images

ROLES = ("train", "holdout", "generated")
SEED = 7


def split_by_role(rows, n_generated):
    half = (len(rows) - n_generated) // 2
    return zip(ROLES, np.split(rows, [half, 2 * half]), strict=True)


def sample_embeddings(count, width=384):
    """Sample Gaussian rows with the covariance of real images, since a million real embeddings are not available."""
    pixels = resize_images(read_fashion()[-5000:], 20).reshape(-1, 400)[:, -width:] / 255
    cholesky_factor = np.linalg.cholesky(np.cov(pixels.T) + 1e-6 * np.eye(width)).astype(np.float32)
    return np.random.default_rng(SEED).standard_normal((count, width), np.float32) @ cholesky_factor.T


def write_vectors(n_generated, n_pool):
    for role, split in split_by_role(sample_embeddings(n_pool + n_generated), n_generated):
        np.save(role, split)


def write_unsplit_vectors(count):
    np.save("all", sample_embeddings(count))


def write_symbols(n_generated, n_pool):
    rows = np.random.default_rng(SEED).integers(6, size=(n_pool + n_generated, 400), dtype=np.uint8)
    for role, split in split_by_role(rows, n_generated):
        np.save(role, split)


def write_tables(n_generated, n_pool):
    """Sample Adult's rows with replacement, and resample the `fnlwgt` column so that each row is new."""
    rng = np.random.default_rng(SEED)
    real = pd.concat([pd.read_csv(TABLES / f"adult_{n}.csv.gz") for n in ("trn", "val")])
    rows = real.sample(n_pool + n_generated, replace=True, random_state=rng)
    rows["fnlwgt"] = rng.choice(real.fnlwgt, len(rows))
    for role, row_indices in split_by_role(np.arange(len(rows)), n_generated):
        rows.iloc[row_indices].to_csv(f"{role}.csv", index=False)


def encode_image(image, image_format):
    image.save(file := io.BytesIO(), image_format)
    return file.getvalue()


def write_tar(name, files, suffix):
    with tarfile.open(name, "w", format=tarfile.USTAR_FORMAT) as archive:
        for index, content in enumerate(files):
            (member := tarfile.TarInfo(f"{index:06}.{suffix}")).size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_tars(n_generated, n_pool):
    for role, split in split_by_role(read_fashion()[-n_pool - n_generated :], n_generated):
        write_tar(f"{role}.tar", (encode_image(Image.fromarray(image), "png") for image in split), "png")


def write_shards(n_generated, n_pool):
    """Write tar shards of new images, each composed of three garments, one per color channel."""
    rng = np.random.default_rng(SEED)
    garments = resize_images(read_fashion(), 32)
    for role, split in split_by_role(rng.integers(len(garments), size=(n_pool + n_generated, 3)), n_generated):
        Path(role).mkdir()
        for start in range(0, len(split), 10_000):
            images = map(Image.fromarray, garments[split[start : start + 10_000]].transpose(0, 2, 3, 1))
            write_tar(f"{role}/{start:07}.tar", (encode_image(image, "jpeg") for image in images), "jpg")


def sample_smooth_image(rng, size):
    return Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)).resize(size, Image.Resampling.BILINEAR)


def write_parquet(n_generated, n_pool):
    """Write synthetic JPEGs of 256 x 256, in one row group, which is the hardest to stream."""
    rng = np.random.default_rng(SEED)
    for role, split in split_by_role(np.arange(n_pool + n_generated), n_generated):
        jpegs = [encode_image(sample_smooth_image(rng, (256, 256)), "jpeg") for _ in split]
        pd.DataFrame({"jpg": jpegs}).to_parquet(f"{role}.parquet")


def write_photos(n_generated, n_pool):
    rng = np.random.default_rng(SEED)
    for role, split in split_by_role(np.arange(n_pool + n_generated), n_generated):
        Path(role).mkdir()
        for index in split:
            sample_smooth_image(rng, (4000, 3000)).save(f"{role}/{index}.jpg")


def write_training_run(n_checkpoints):
    """Train a small network on 500 vectors until its samples are biased toward them, and write its checkpoints."""
    import safetensors.torch
    import torch

    from benchmarks.own_network import build_model
    from byrote.diffusion import denoising_loss

    rows = sample_embeddings(4500, 32)
    train, holdout = np.split(rows / rows.std(), [500])
    np.save("train", train), np.save("holdout", holdout), Path("run").mkdir()
    torch.manual_seed(SEED)
    model = build_model()
    checkpoint_steps = np.linspace(0, 3000, n_checkpoints + 1).round()
    optimizer = torch.optim.Adam(model.network.parameters(), 2e-3, fused=True)
    for step in range(1, 3001):
        x = torch.from_numpy(train[torch.randint(len(train), (128,))])
        optimizer.zero_grad()
        denoising_loss(model, x, torch.randint(1, 101, (128,)), torch.randn_like(x)).mean().backward()
        optimizer.step()
        if step in checkpoint_steps:
            safetensors.torch.save_model(model.network, f"run/step-{step}.safetensors")


def write_prompts(count, label=None):
    """Write `count` of the testbed's prompts, repeated with a numeric suffix if necessary, and a calibration."""
    table = byrote.Testbed().prompts()
    texts = table.prompt[table.label == label if label else slice(None)].sample(frac=1, random_state=SEED).tolist()
    lines = (f"{texts[n % len(texts)]} {n // len(texts) or ''}".strip() for n in range(count))
    Path("prompts.txt").write_text("\n".join(lines))
    byrote.Scanner("testbed").calibration.save("calibration.json")


def write_memorized_prompts(count):
    write_prompts(count, "memorized")


def write_benign_prompts(count):
    write_prompts(count, "benign")


def write_scan_result(count):
    from dataclasses import replace

    result = byrote.scan("testbed", "testbed")
    rows = [result.prompts[n % len(result.prompts)] for n in range(count)]
    byrote.save_result(replace(result, prompts=rows), "stored")


def write_nothing(*sizes):
    pass
