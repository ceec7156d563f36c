"""Each command and each Python entry point, with a small input and one of ten times the typical size."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import byrote


class Case(NamedTuple):
    inputs: str  # the name of the function in `benchmarks.inputs` that writes them
    unit: str  # a format string for the sizes
    sizes: list[tuple[int, ...]]
    command: Callable | None  # maps the sizes to command-line arguments
    call: Callable  # takes the output directory and the sizes
    baseline: str = ""  # the name of a function in `benchmarks.baselines`
    baseline_size_count: int = 2  # the number of sizes at which the baseline finishes within minutes


def read_prompts():
    return Path("prompts.txt").read_text().splitlines()


def find_input_paths():
    return {role: next(Path().glob(f"{role}*")) for role in ("train", "holdout", "generated")}


def make_audit_case(inputs, unit, sizes, *baseline, **options):
    def build_command(*_):
        return ["audit", *(f"--{name}={value}" for name, value in (find_input_paths() | options).items())]

    return Case(
        inputs,
        "{:,} x {:,} " + unit,
        sizes,
        build_command,
        lambda out, *_: byrote.audit(**find_input_paths(), **options, out=out),
        *baseline,
    )


def make_lab_case(name, unit, sizes, scaled_setting, **fixed_settings):
    def get_settings(size):
        return fixed_settings | {scaled_setting: size}

    def build_command(size):
        return ["lab", name, *(f"--{key.replace('_', '-')}={value}" for key, value in get_settings(size).items())]

    def run_experiment(out, size):
        byrote.save_result(getattr(byrote.lab, name)(**get_settings(size)), out)

    return Case("write_nothing", unit, [(size,) for size in sizes], build_command, run_experiment)


def run_monitor(out, _):
    import numpy as np
    import safetensors.torch

    from benchmarks.own_network import build_model

    monitor = byrote.Monitor(model := build_model(), np.load("train.npy"), np.load("holdout.npy"), out=out)
    for step, file in sorted((int(file.stem[5:]), file) for file in Path("run").iterdir()):
        safetensors.torch.load_model(model.network, file)
        monitor.check(step)


def run_scanner(out, _):
    return list(map(byrote.Scanner("testbed", calibration="calibration.json").score, read_prompts()))


def run_guard(out, _):
    from benchmarks.baselines import load_pipeline

    guard = byrote.Guard(load_pipeline(), "calibration.json")
    return [guard(prompt, num_inference_steps=10, guidance_scale=3) for prompt in read_prompts()]


def run_geometry(out, count):
    sizes = {"n_prompts": count, "n_curves": count // 4, "mitigation": False}
    byrote.save_result(byrote.lab.geometry(byrote.load("testbed"), **sizes), out)


CUSTOM_MODEL, CALIBRATION_OPTION = "benchmarks.own_network:build_model", "--calibration=calibration.json"
TRAINING_SETTINGS = {"runs": 1, "points": 3, "first_step": 20, "n_samples": 200, "n_fair": 2000}
CASES = {
    "audit, vectors": make_audit_case(
        "write_vectors", "of 384", [(1_000, 5_000), (50_000, 500_000)], "audit_vectors_with_faiss",
    ),
    "audit, symbols": make_audit_case("write_symbols", "of 400", [(1_000, 5_000), (50_000, 500_000)]),
    "audit, CSV": make_audit_case(
        "write_tables", "rows", [(1_000, 2_000), (100_000, 500_000)], "audit_with_sdmetrics", 1,
    ),
    "audit, tars": make_audit_case(
        "write_tars", "PNGs", [(500, 2_000), (10_000, 60_000)], "audit_images_with_faiss", 1,
    ),
    "audit, Parquet": make_audit_case(
        "write_parquet", "JPEGs", [(200, 1_000), (2_000, 20_000)], "audit_images_with_faiss",
    ),
    "audit, folders": make_audit_case("write_photos", "photos", [(4, 20), (40, 200)], "audit_images_with_faiss"),
    "audit, DINOv2": make_audit_case("write_parquet", "JPEGs", [(10, 40), (100, 400)], space="dinov2"),
    "split": Case(
        "write_unsplit_vectors", "{:,} of 384", [(2_000,), (100_000,)], lambda _: ["split", "all.npy"],
        lambda out, _: byrote.split("all.npy", out), "split_with_faiss",
    ),
    "sweep": Case(
        "write_training_run", "{} checkpoints", [(3,), (100,)],
        lambda _: ["sweep", "run", "--train=train.npy", "--holdout=holdout.npy", f"--base={CUSTOM_MODEL}"],
        lambda out, _: byrote.sweep("run", "train.npy", "holdout.npy", base=CUSTOM_MODEL, out=out),
        "evaluate_all_checkpoints",
    ),
    "Monitor": Case("write_training_run", "{} checks", [(3,), (100,)], None, run_monitor, "evaluate_all_checkpoints"),
    "scan": Case(
        "write_prompts", "{:,} prompts", [(100,), (10_000,)],
        lambda _: ["scan", "testbed", "prompts.txt", CALIBRATION_OPTION],
        lambda out, _: byrote.scan("testbed", "prompts.txt", calibration="calibration.json", out=out),
        "scan_sequentially", 1,
    ),
    "Scanner": Case("write_prompts", "{:,} requests", [(10,), (500,)], None, run_scanner, "scan_sequentially"),
    "track": Case(
        "write_prompts", "{} prompts", [(2,), (40,)], lambda _: ["track", "testbed", *read_prompts()],
        lambda out, _: byrote.track("testbed", read_prompts(), out=out), "track_sequentially", 1,
    ),
    "mitigate": Case(
        "write_memorized_prompts", "{} flagged", [(1,), (50,)],
        lambda _: ["mitigate", "testbed", *read_prompts(), CALIBRATION_OPTION],
        lambda out, _: byrote.mitigate("testbed", read_prompts(), calibration="calibration.json", out=out),
        "mitigate_with_wen",
    ),
    "Guard": Case("write_benign_prompts", "{} requests", [(5,), (100,)], None, run_guard, "generate_without_guard"),
    "load": Case("write_nothing", "the testbed", [()], None, lambda out: byrote.load("testbed"), "load_pipeline"),
    "read_result, save_result": Case(
        "write_scan_result", "{:,} prompts", [(1_000,), (1_000_000,)], None,
        lambda out, _: byrote.save_result(byrote.read_result("stored"), out), "round_trip_json",
    ),
    "demo": Case("write_nothing", "its one size", [()], lambda: ["demo"], lambda out: byrote.demo(out)),
    "lab toy": make_lab_case("toy", "{:,} samples", [500, 20_000], "n_samples", runs=1, points=6),
    "lab grammar": make_lab_case("grammar", "{:,} steps", [50, 500], "steps", **TRAINING_SETTINGS),
    "lab fashion": make_lab_case("fashion", "{:,} steps", [50, 500], "steps", **TRAINING_SETTINGS),
    "lab geometry": Case(
        "write_nothing", "{} prompts a label", [(8,), (80,)],
        lambda n: ["lab", "geometry", f"--n-prompts={n}", f"--n-curves={n // 4}", "--no-mitigation"], run_geometry,
    ),
}  # fmt: skip
