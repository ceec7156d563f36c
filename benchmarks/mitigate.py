"""The time of a mitigation compared with Wen et al.'s, and a guard's latency, on the testbed.

python -m benchmarks.mitigate [sd]. `sd` takes one step on Stable Diffusion 1's architecture, and reports peak memory.
"""

import resource
import sys
from functools import partial

import diffusers
import torch

import byrote
from benchmarks.measuring import measure_min_seconds, time_call
from benchmarks.scan import build_stable_diffusion, move_to_gpu
from byrote.geometry import Field, Rollout, SharedProbeCache
from byrote.lab.mitigation_experiment import run_wen_mitigation
from byrote.models.testbed import BUNDLED_DIRECTORY, Testbed
from byrote.tasks.mitigate.optimizer import MitigationOptimizer
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig, SoftPrompts


def run_wen_two_branches(probes, prompts, steps):
    """Run Wen et al.'s method as published, but batched over prompts: both branches in one pass, at every step."""
    model = probes.denoiser
    z = Field(probes, condition := model.encode_text(prompts)[0]).start().expand(2 * len(prompts), -1, -1, -1)
    states, null = (
        condition["encoder_hidden_states"].float().requires_grad_(),
        probes.null_condition["encoder_hidden_states"],
    )
    optimizer = torch.optim.AdamW([states], 0.05)
    for _ in range(steps):
        branch_states = torch.cat([null.expand_as(states), states.to(null.dtype)])
        unconditional, conditional = model.network(z.to(null.dtype), 999, branch_states).sample.float().chunk(2)
        (states.grad,) = torch.autograd.grad((conditional - unconditional).flatten(1).norm(dim=1).sum(), states)
        states.grad[:, 0] = 0
        optimizer.step()


def run_wen_shared_branch(probes, prompts, steps):
    run_wen_mitigation(probes, probes.denoiser.encode_text(prompts)[0], steps)


def benchmark_testbed():
    table = Testbed().prompts("test")
    scanner = byrote.Scanner("testbed")
    memorized, benign = (table.prompt[table.label == label].tolist() for label in ("memorized", "benign"))
    pipe = move_to_gpu(diffusers.StableDiffusionPipeline.from_pretrained(BUNDLED_DIRECTORY))
    pipe.set_progress_bar_config(disable=True)
    batches = [memorized[start : start + 32] for start in (0, 32, 64)]
    unverified_guard, guard = (byrote.Guard(pipe, scanner.calibration, verify=verify) for verify in (False, True))
    benign_scores, threshold = scanner.calibration.scores, scanner.calibration.compute_threshold(0.01)
    optimizer = MitigationOptimizer(
        scanner.scorer.probes,
        scanner.scorer.detector,
        benign_scores,
        threshold,
        scanner.scorer.denoiser.serving,
        samples=0,
    )
    byrote_seconds, guard_seconds = (
        measure_min_seconds(lambda mitigate=mitigate: [*map(mitigate, batches)]) / 96
        for mitigate in (optimizer, unverified_guard.mitigate)
    )
    print(
        f"byrote: {1e3 * byrote_seconds:.1f} ms per prompt, "
        f"and {1e3 * guard_seconds:.1f} ms including the initial scoring"
    )
    for method in (run_wen_two_branches, run_wen_shared_branch):
        for steps in (5, 10):
            wen_seconds = (
                sum(measure_min_seconds(partial(method, scanner.scorer.probes, batch, steps)) for batch in batches) / 96
            )
            print(
                f"{method.__name__}, {steps} steps: {1e3 * wen_seconds:.1f} ms: {wen_seconds / byrote_seconds:.2f}x",
                flush=True,
            )
    verified_seconds = measure_min_seconds(lambda: guard.mitigate(batches[0]), 1)
    print(f"byrote, with verification of the images: {1e3 * verified_seconds / 32:.0f} ms")
    benign_seconds = measure_min_seconds(lambda: [guard.mitigate(prompt) for prompt in benign[:10]]) / 10
    flagged_seconds = measure_min_seconds(lambda: [guard.mitigate(prompt) for prompt in memorized[:10]], 1) / 10
    for steps in (10, 50):
        generation_seconds = measure_min_seconds(partial(pipe, benign[0], num_inference_steps=steps, guidance_scale=3))
        print(
            f"{steps} steps take {1e3 * generation_seconds:.0f} ms; "
            f"a guard adds {benign_seconds / generation_seconds:.1%}; "
            f"if flagged {flagged_seconds / generation_seconds:.1f}x"
        )


def benchmark_stable_diffusion():
    soft_prompts = SoftPrompts(
        SharedProbeCache(byrote.load(build_stable_diffusion())),
        Rollout(),
        ["a red fox"],
        OptimizerConfig(),
    )
    _, seconds = time_call(lambda: soft_prompts.step([0]))
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"One step: {seconds:.3g} s, {peak_gib:.1f} GiB at the peak; "
        f"the embedding moved by {soft_prompts.compute_change_norms()[0]:.2f}"
    )


if __name__ == "__main__":
    (benchmark_stable_diffusion if sys.argv[1:] == ["sd"] else benchmark_testbed)()
