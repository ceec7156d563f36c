"""`byrote.sweep` of the run that `benchmarks.unet_run` made, compared with the loop that a user would write.

python -m benchmarks.sweep DIRECTORY [check]. Both use the same sampler steps, and the loop generates as many samples
per checkpoint as a confirmation. `check` audits the recommended checkpoint, the next and the last, with new samples
from the pipeline itself and the second holdout. Given a run of `byrote lab grammar` (seed 0) as DIRECTORY, and
optionally a sample count, it sweeps and checks that run.
"""

import sys
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
from diffusers import DDPMPipeline, UNet2DModel
from PIL import Image

import byrote
from benchmarks.measuring import time_call, time_implementations
from byrote.cli.sweep import print_sweep_summary
from byrote.lab import Grammar, Transformer, sample_sequences
from byrote.tasks.audit.auditor import Auditor
from byrote.tasks.sweep.evaluation import CheckpointEvaluator
from byrote.tasks.sweep.model_evaluation import ModelEvaluator
from byrote.tasks.sweep.selection import AcceptanceCriteria

STEPS, SAMPLE_COUNT, LOSS_ITEMS = 25, 1000, 200


def load_pipeline(run, name):
    pipeline = DDPMPipeline.from_pretrained(run, unet=UNet2DModel.from_pretrained(run / name / "unet_ema"))
    pipeline.scheduler.register_to_config(timestep_spacing="trailing")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_samples(pipeline, seed):
    options = {"generator": torch.Generator().manual_seed(seed), "num_inference_steps": STEPS, "output_type": "np"}
    return np.concatenate([pipeline(125, **options).images for _ in range(SAMPLE_COUNT // 125)])


def sweep_baseline(directory):
    """Select the lowest holdout loss among checkpoints with no near-copy and a 95% excess bound under 0.1."""
    import faiss

    splits = [
        np.array([Image.open(file) for file in sorted((directory / name).iterdir())]) / 255
        for name in ("train", "holdout")
    ]
    pool = np.concatenate(splits).reshape(-1, splits[0][0].size).astype(np.float32)
    passing_losses = {}
    (index := faiss.IndexFlatL2(pool.shape[1])).add(pool)
    x = torch.tensor(splits[1][:LOSS_ITEMS, None]).float() * 2 - 1
    expected_share = len(splits[0]) / len(pool)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    for checkpoint in (directory / "run").glob("checkpoint-*"):
        pipeline = load_pipeline(directory / "run", checkpoint.name)
        with torch.no_grad():
            noisy = ((pipeline.scheduler.add_noise(x, noise, t), t) for t in torch.tensor([49, 99, 199, 349, 599]))
            loss = sum((pipeline.unet(z, t).sample - x).square().mean() for z, t in noisy)
        squared_distances, ids = index.search(generate_samples(pipeline, 0).reshape(SAMPLE_COUNT, -1), 2)
        train_share = np.mean(nearest_train := ids[:, 0] < len(splits[0]))
        margin = 1.96 * np.sqrt(train_share * (1 - train_share) / SAMPLE_COUNT)
        excess_bound = (train_share + margin - expected_share) / (1 - expected_share)
        if excess_bound < 0.1 and not (nearest_train & (9 * squared_distances[:, 0] < squared_distances[:, 1])).any():
            passing_losses[checkpoint.name] = loss
    return min(passing_losses, key=passing_losses.get, default=None)


def record_times(owner, name, seconds):
    method = getattr(owner, name)

    def wrapper(*arguments, **options):
        result, elapsed = time_call(lambda: method(*arguments, **options))
        seconds.append(elapsed)
        return result

    setattr(owner, name, wrapper)


def compare_sweeps(directory):
    diffusers.logging.set_verbosity_error(), diffusers.logging.disable_progress_bar()
    sampling_seconds, audit_seconds = [], []
    for owner, name, seconds in (
        (ModelEvaluator, "generate_samples", sampling_seconds),
        (CheckpointEvaluator, "_audit", audit_seconds),
        (Auditor, "get_null_distribution", audit_seconds),
    ):
        record_times(owner, name, seconds)
    paths = directory / "run", directory / "train", directory / "holdout"
    sweep_with_byrote = partial(byrote.sweep, *paths, steps=STEPS, samples=SAMPLE_COUNT, loss_items=LOSS_ITEMS)
    results, times = time_implementations({"byrote": sweep_with_byrote, "plain": partial(sweep_baseline, directory)})
    result = results["byrote"]
    byrote.save_result(result, directory / "sweep", overwrite=True)
    print_sweep_summary(result)
    print(f"byrote: {times['byrote']:.0f} s; auditing is {sum(audit_seconds) / sum(sampling_seconds):.1%} of sampling")
    print(f"plain: {results['plain']} in {times['plain']:.0f} s: {times['plain'] / times['byrote']:.2f}x")
    generated_count = sum(
        checkpoint.confirming * checkpoint.audit.n_generated + result.settings["first_look"]
        for checkpoint in result.checkpoints
    )
    count, levels = len(result.checkpoints), len(result.loss_steps)
    passes = (
        generated_count * STEPS + count * 2 * LOSS_ITEMS * levels,
        count * (SAMPLE_COUNT * STEPS + LOSS_ITEMS * levels),
    )
    print("passes of the network: byrote {:,}, plain {:,}".format(*passes))


def print_reaudits(result, audit_checkpoint):
    later_checkpoints = [checkpoint for checkpoint in result.checkpoints if checkpoint.step >= result.recommended_step]
    for checkpoint in (*later_checkpoints[:2], later_checkpoints[-1]):
        audit = audit_checkpoint(checkpoint.name)
        print(
            f"{checkpoint.name}: {audit.verdict}, excess {audit.excess:.1%}, at most {audit.excess_upper_bound:.1%}",
            end="",
        )
        criteria = AcceptanceCriteria(0.1, None, len(result.checkpoints))
        print(f"; by the sweep's criteria {criteria.compute_excess_bound(audit):.1%}")


def check_unet(directory):
    def audit_checkpoint(name):
        return byrote.audit(
            directory / "train", generate_samples(load_pipeline(directory / "run", name), 1), directory / "fresh"
        )

    print_reaudits(byrote.read_result(directory / "sweep"), audit_checkpoint)


def check_grammar(run):
    count = int(sys.argv[2]) if sys.argv[2:] else None

    def audit_checkpoint(name):
        samples = sample_sequences(Transformer.load(run / name), count or 4000, 24, seed=1)
        return byrote.audit(run / "train.npy", samples, Grammar.random().sample(1024, np.random.default_rng(99)))

    print_sweep_summary(result := byrote.sweep(run, samples=count))
    print_reaudits(result, audit_checkpoint)


if __name__ == "__main__":
    input_directory = Path(sys.argv[1])
    if (input_directory / "train.npy").exists():
        check_grammar(input_directory)
    elif sys.argv[2:]:
        check_unet(input_directory)
    else:
        compare_sweeps(input_directory)
