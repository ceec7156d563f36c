"""Jobs that `test_processes` runs in one process, and in two under torchrun: python -m tests.shared_jobs OUT."""

import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

import byrote
from byrote.diffusion import NetworkDenoiser, Schedule
from byrote.features import dinov2, thumbnails
from byrote.runtime import process_group
from byrote.runtime.cache import ChunkCache
from byrote.search import index
from byrote.tasks.scan import scorer

LABELED_PROMPTS = byrote.Testbed().prompts("test")
PROMPTS = LABELED_PROMPTS.prompt[:70].tolist()
MEMORIZED_PROMPTS = LABELED_PROMPTS.prompt[LABELED_PROMPTS.label == "memorized"][:3].tolist()
ROWS = np.random.default_rng(0).standard_normal((3, 600, 12)).astype(np.float32)


def patch_chunk_sizes(patch):
    for module, name, value in [
        (index, "_LONG_SEARCH_COMPARISONS", 1e6),
        (index, "_CHUNK_QUERIES", 250),
        (thumbnails, "_PIXELS_PER_TASK", 1),
        (thumbnails, "_MIN_BATCH_SIZE", 5),
        (scorer, "_BATCHES_PER_CHUNK", 1),
        (dinov2, "IMAGE_SIZE", 28),
    ]:
        patch.setattr(module, name, value)


def make_image_sets():
    """Make the train, generated and holdout sets. One holdout image is also in train, in another rank's batch."""
    small_images = np.random.default_rng(0).integers(256, size=(40, 4, 5, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels).resize((30, 24), Image.Resampling.BICUBIC) for pixels in small_images]
    return images[:14], images[:9] + images[30:], [*images[14:22], images[1], *images[22:30]]


def make_gaussian_denoiser(variance):
    schedule = Schedule.linear(20, 0.002, 0.6)

    def network(z, t):
        alpha, sigma = schedule.at(t, z)
        return alpha * variance / (alpha**2 * variance + sigma**2) * z

    return NetworkDenoiser(network, schedule, (12,), "sample")


def run_monitor(out):
    training_monitor = byrote.Monitor(make_gaussian_denoiser(1), *ROWS[:2], out=out, tolerance=0.3)
    training_monitor.check(1)
    return training_monitor.result


def run_split(out):
    np.save(
        path := out.with_name(f"all-{process_group.get_rank()}.npy"), np.concatenate([ROWS[0], ROWS[0, :50] + 1e-3])
    )
    return byrote.split(path, out)


def make_jobs(model):
    fast_options = {
        "detector": "magnitude,level=0.2",
        "benign": LABELED_PROMPTS.prompt[LABELED_PROMPTS.label == "benign"][:20],
        "rate": 0.1,
        "batch_size": 8,
    }
    return {
        "search": lambda out, **options: byrote.audit(*ROWS, out=out, **options),
        "pixels": lambda out: byrote.audit(*make_image_sets(), out=out),
        "dinov2": lambda out: byrote.audit(*make_image_sets(), space="dinov2", out=out),
        "split": run_split,
        "sweep": lambda out, **options: byrote.sweep(
            {1: make_gaussian_denoiser(2), 2: make_gaussian_denoiser(1)}, *ROWS[:2], tolerance=0.3, out=out, **options
        ),
        "monitor": run_monitor,
        "scan": lambda out, **options: byrote.scan(model, PROMPTS, out=out, **fast_options, **options),
        "mitigate": lambda out, **options: byrote.mitigate(
            model, MEMORIZED_PROMPTS, steps=2, samples=4, out=out, **fast_options, **options
        ),
    }


def main(directory):
    torch.set_num_threads(1)
    patch_chunk_sizes(patch := pytest.MonkeyPatch())
    map_jobs, rank, log_lines = ChunkCache.map_jobs, None, []

    def map_and_log_jobs(self, named_jobs, compute):
        return map_jobs(self, named_jobs, lambda job: log_lines.append(name) or compute(job))

    patch.setattr(ChunkCache, "map_jobs", map_and_log_jobs)
    with byrote.all_processes():
        rank = process_group.get_rank()
        for name, job in make_jobs(byrote.load("testbed", device="cpu")).items():
            try:
                # The second process has a different output directory, as on another machine, and must not need it.
                result = job(directory / name if rank == 0 else directory / f"unused-{name}")
            except byrote.InputError as error:
                log_lines.append(str(error))
            else:
                (directory / f"{name}-{rank}.json").write_bytes(msgspec.json.encode(result))
    for sets in ([ROWS[0] + rank, ROWS[1]], [ROWS[0], "missing.npy" if rank else ROWS[1]]):
        with pytest.raises(byrote.InputError) as error_info, byrote.all_processes():
            byrote.audit(*sets)
        log_lines.append(str(error_info.value))
    (directory / f"log-{rank}.txt").write_text("\n".join(log_lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
