"""Baselines for `benchmarks.cases`: what a user would write without byrote. Each imports only what it needs.

They do less: no significance tests, no guards, no report and no resumption.
"""

import json
from pathlib import Path

import numpy as np

ROLES = ("train", "holdout", "generated")


def build_faiss_index(pool):
    import faiss

    (index := faiss.IndexFlatL2(pool.shape[1])).add(pool)
    return index


def audit_vectors_with_faiss():
    train, holdout, generated = (np.load(f"{role}.npy") for role in ROLES)
    return np.mean(build_faiss_index(np.concatenate([train, holdout])).search(generated, 10)[1][:, 0] < len(train))


def audit_with_sdmetrics(sets=None):
    import pandas as pd
    from sdmetrics.single_table import DCROverfittingProtection

    train, holdout, generated = sets or (pd.read_csv(f"{role}.csv") for role in ROLES)
    column_types = {
        name: "numerical" if pd.api.types.is_numeric_dtype(train[name]) else "categorical" for name in train
    }
    metadata = {
        "tables": {"adult": {"columns": {name: {"sdtype": column_type} for name, column_type in column_types.items()}}}
    }
    return DCROverfittingProtection.compute_breakdown(train, generated, holdout, metadata, "adult")


def audit_images_with_faiss():
    """Search Pillow thumbnails, with the same mirrored, shifted and cropped query augmentations as byrote."""
    import io
    import tarfile

    import pandas as pd
    from PIL import Image

    from byrote.features.augmentation import PixelAugmenter

    def iterate_files(path):
        if path.suffix == ".tar":
            with tarfile.open(path) as archive:
                yield from (io.BytesIO(archive.extractfile(member).read()) for member in archive)
        else:
            yield from map(io.BytesIO, pd.read_parquet(path).jpg) if path.suffix else path.iterdir()

    def make_thumbnail(image):
        return np.atleast_3d(image.resize((min(32, *image.size),) * 2))

    train, holdout, generated = (
        np.array([make_thumbnail(Image.open(file)) for file in iterate_files(next(Path().glob(f"{role}*")))])
        for role in ROLES
    )
    index = build_faiss_index(np.concatenate([train, holdout]).reshape(-1, train[0].size))
    augmenter = PixelAugmenter(*train.shape[2:])
    for batch in np.array_split(generated, len(generated) // 100 + 1):
        index.search(augmenter(batch).reshape(-1, index.d), 10)


def split_with_faiss():
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    squared_distances, ids = build_faiss_index(rows := np.load("all.npy")).search(rows, 11)
    query_rows, ranks = np.nonzero(9 * squared_distances < squared_distances[:, 2:].mean(1, keepdims=True))
    count, groups = connected_components(
        coo_array((np.ones(len(query_rows)), (query_rows, ids[query_rows, ranks])), (len(rows),) * 2)
    )
    is_holdout = np.random.default_rng(0).random(count)[groups] < 0.2
    np.save("plain-train", rows[~is_holdout]), np.save("plain-holdout", rows[is_holdout])


def evaluate_all_checkpoints():
    """Compute each checkpoint's test loss, and search with FAISS the 1,000 samples that byrote's confirmation uses."""
    import safetensors.torch
    import torch

    from benchmarks.own_network import build_model
    from byrote.diffusion import item_losses, sample

    train, holdout = (np.load(f"{role}.npy") for role in ROLES[:2])
    model, index = build_model(), build_faiss_index(np.concatenate([train, holdout]))
    for file in Path("run").iterdir():
        safetensors.torch.load_model(model.network, file)
        item_losses(model, torch.from_numpy(holdout[:1000]), [5, 10, 20, 35, 60]).mean()
        np.mean(index.search(sample(model, 1000, steps=50).numpy(), 2)[1][:, 0] < len(train))


def load_pipeline():
    import diffusers

    pipe = diffusers.StableDiffusionPipeline.from_pretrained(Path(__file__).parents[1] / "src/byrote/assets/testbed")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def read_prompts():
    return Path("prompts.txt").read_text().splitlines()


def scan_sequentially():
    import torch

    import byrote
    from benchmarks.scan import TwoBranchField
    from byrote.geometry import Rollout, SharedProbeCache

    probes = SharedProbeCache(byrote.load(load_pipeline()))
    with torch.no_grad():
        return [Rollout()(TwoBranchField(probes, prompt)) for prompt in read_prompts()]


def track_sequentially():
    """Probe the same 4 pairs of directions at each of 10 steps, for the prompts and a band of 32."""
    import torch

    import byrote
    from benchmarks.scan import TwoBranchField
    from byrote.geometry import SharedProbeCache
    from byrote.geometry.curvature import probe_sphere

    def measure_curvature(pipe, step_index, t, tensors):
        step = max(int(t), 1)
        probe_sphere(field, field.scales(step)[0] * field.bound(tensors["latents"], step), step, 4).estimate_curvature()
        return tensors

    probes = SharedProbeCache(byrote.load(pipe := load_pipeline()))
    with torch.no_grad():
        for prompt in read_prompts() + byrote.Testbed().prompts("calibration").prompt[:32].tolist():
            field = TwoBranchField(probes, prompt)
            pipe(prompt, num_inference_steps=10, guidance_scale=3, callback_on_step_end=measure_curvature)


def mitigate_with_wen():
    """Run Wen et al.'s ten steps per prompt, and generate 8 images before and after, as byrote's verification does."""
    import byrote
    from benchmarks.mitigate import run_wen_two_branches
    from byrote.geometry import SharedProbeCache

    probes = SharedProbeCache(byrote.load(pipe := load_pipeline()))
    for prompt in read_prompts():
        run_wen_two_branches(probes, [prompt], 10)
        pipe(prompt, num_inference_steps=10, guidance_scale=3, num_images_per_prompt=16)


def generate_without_guard():
    pipe = load_pipeline()
    return [pipe(prompt, num_inference_steps=10, guidance_scale=3) for prompt in read_prompts()]


def round_trip_json():
    Path("plain.json").write_text(json.dumps(json.loads(Path("stored/result.json").read_bytes()), indent=1))
