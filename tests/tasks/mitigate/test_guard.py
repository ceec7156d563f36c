"""The guard around a pipeline."""

import contextlib
import copy
import json
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import peft
import pytest
import torch

import byrote
from byrote.tasks.mitigate.optimizer import MitigationOptimizer
from byrote.tasks.scan.sampler import PromptSampler
from tests import tiny_pipelines
from tests.tasks.mitigate.conftest import MEMORIZED, SERVED, make_generator
from tests.tiny_pipelines import SHORT_PROMPTS


def test_a_guard_generates_what_the_pipeline_would_from_threads_in_inference_mode(pipe, testbed_calibration):
    guard, prompts = byrote.Guard(pipe, testbed_calibration, samples=4), ["a dark slim dress", MEMORIZED[0]] * 2
    state = copy.deepcopy([pipe.config, pipe.scheduler.timesteps.tolist(), pipe.tokenizer.backend_tokenizer.to_str()])

    def serve(prompt):
        with torch.inference_mode():
            return guard(prompt, **SERVED, generator=make_generator()).images

    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(serve, prompts))
    assert state == [pipe.config, pipe.scheduler.timesteps.tolist(), pipe.tokenizer.backend_tokenizer.to_str()]
    assert all(each.requires_grad and each.grad is None for each in pipe.unet.parameters())
    plain = [pipe(prompt, **SERVED, generator=make_generator()).images for prompt in prompts[:2]]
    assert np.array_equal(images[0], plain[0]) and np.abs(images[1] - plain[1]).mean() > 0.02
    assert np.allclose(images[1], images[3], atol=1e-4) and guard.mitigate(prompts[0]).pipeline_kwargs == {
        "prompt": prompts[0]
    }


def add_lora(pipe):
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))


def merge_lora(pipe):
    add_lora(pipe)
    pipe.fuse_lora()
    pipe.unload_lora_weights()


def swap_network(pipe):
    pipe.unet = copy.deepcopy(pipe.unet)
    pipe.unet.conv_in.weight.data *= 1.01


def swap_objective(pipe):
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, prediction_type="epsilon")


@pytest.mark.parametrize(
    "change",
    [add_lora, merge_lora, swap_network, swap_objective, lambda pipe: pipe.unet.register_to_config(sample_size=16)],
)
def test_a_guard_detects_what_invalidates_its_calibration(pipe, testbed_calibration, change):
    guard = byrote.Guard(pipe, testbed_calibration)
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    assert guard.check(MEMORIZED[0]).flagged
    change(pipe)
    for _ in range(2):
        with pytest.raises(byrote.StaleCalibrationError):
            guard("a dark slim dress")


@pytest.mark.parametrize("arguments", [{"height": 72}, {"prompt_embeds": 1}, {"cross_attention_kwargs": {"scale": 2}}])
def test_a_guard_refuses_a_request_that_it_has_not_screened(pipe, testbed_calibration, arguments):
    with pytest.raises(byrote.InputError, match=r"32 x 32|cannot screen"):
        byrote.Guard(pipe, testbed_calibration)("a dark slim dress", **arguments)


def test_a_guard_checks_with_the_steps_and_guidance_of_the_request(pipe, testbed_calibration, monkeypatch):
    checked, generate_images = [], PromptSampler.generate_images
    monkeypatch.setattr(
        PromptSampler,
        "generate_images",
        lambda self, *rest: checked.append(self.serving) or generate_images(self, *rest),
    )
    with contextlib.suppress(byrote.MitigationError):
        byrote.Guard(pipe, testbed_calibration, samples=4)(MEMORIZED[0], num_inference_steps=3)
    assert {(each.steps, each.guidance) for each in checked} == {(3, 7.5), (3, 1)}  # 1 is for the unconditional images


def test_each_call_is_logged_and_a_mitigation_is_cached_until_it_is_evicted(
    pipe, testbed_calibration, tmp_path, monkeypatch
):
    optimized, optimize = [], MitigationOptimizer.__call__
    monkeypatch.setattr(
        MitigationOptimizer, "__call__", lambda self, texts: optimized.extend(texts) or optimize(self, texts)
    )
    guard = byrote.Guard(pipe, testbed_calibration, verify=False, cache_size=2, log=tmp_path / "log.jsonl")
    prompts = ["a dark\x1b[2J\ndress", *(MEMORIZED[index] for index in (0, 1, 0, 2, 0, 1))]
    images = [
        guard(prompt, num_inference_steps=1, output_type="np", generator=make_generator()).images for prompt in prompts
    ]
    assert optimized == [MEMORIZED[index] for index in (0, 1, 2, 1)] and np.array_equal(images[1], images[3])
    events = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert [(event["outcome"], *event["prompts"]) for event in events] == list(
        zip(["passed"] + ["mitigated"] * 6, prompts, strict=True)
    )
    assert events[-1] == vars(guard.last_event) and guard.last_event.p_values[0] <= 0.01
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: guard.last_event).result() is None
    with pytest.raises(byrote.InputError, match="missing"):
        byrote.Guard(pipe, testbed_calibration, log=tmp_path / "missing/log.jsonl")


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux", "pixart"])
def test_image_counts_sequence_lengths_and_non_square_sizes_reach_the_pipeline(family, monkeypatch):
    pipeline = tiny_pipelines.build_pipeline(family)
    scanner = byrote.Scanner(pipeline, SHORT_PROMPTS, rate=0.5, detector="magnitude", resolution=16)
    prompts = [scanner.calibration.highest[0], min(SHORT_PROMPTS, key=lambda prompt: scanner.score(prompt).score)]
    verified_shapes = set()

    def skip_optimization(self, soft_prompts, scores, rows, target):
        scores[rows] = target

    def accept_images(self, before, repeats, after):
        verified_shapes.add(after.shape[1:3])
        return "verified", ""

    # With the embeddings unchanged, the guard must give exactly the images of the pipeline.
    monkeypatch.setattr(MitigationOptimizer, "_optimize", skip_optimization)
    monkeypatch.setattr(MitigationOptimizer, "_verify", accept_images)
    options = {"num_inference_steps": 2, "output_type": "np", "height": 16, "width": 24, "num_images_per_prompt": 2}
    options |= {"use_resolution_binning": False} if family == "pixart" else {}
    options |= {} if family in ("sd", "sdxl") else {"max_sequence_length": 20}
    options |= {} if family == "flux" else {"negative_prompt": ["a", "b"]}
    guard = byrote.Guard(pipeline, scanner.calibration, rate=0.5, samples=4, resolution=16)
    actual = guard(prompts, **options, generator=make_generator()).images
    assert (guard.last_event.outcome, actual.shape[:3], verified_shapes) == ("mitigated", (4, 16, 24), {(16, 24)})
    assert np.allclose(actual, pipeline(prompts, **options, generator=make_generator()).images, atol=1e-4)


def test_a_video_pipeline_refuses_a_flagged_prompt_and_a_copy_in_any_frame(scenes):
    pipeline = tiny_pipelines.build_pipeline("wan")
    scanner = byrote.Scanner(pipeline, SHORT_PROMPTS, rate=0.1, detector="magnitude", resolution=16, frames=1)
    unflagged = min(SHORT_PROMPTS, key=lambda prompt: scanner.score(prompt).score)
    options = {"num_inference_steps": 2, "num_frames": 5, "output_type": "pil", "height": 16, "width": 16}
    last_frame = np.asarray(pipeline(unflagged, **options, generator=make_generator()).frames[0][-1])
    guard = byrote.Guard(
        pipeline,
        scanner.calibration,
        rate=0.2,
        resolution=16,
        train=np.concatenate([scenes[:20, :16, :16], [last_frame]]),
    )
    with pytest.raises(byrote.MitigationError, match="cannot be mitigated"):
        guard(scanner.calibration.highest[0], **options)
    assert (guard.last_event.outcome, guard.last_event.statuses) == ("refused", ["failed"])
    with contextlib.suppress(byrote.MitigationError):
        guard(unflagged, **options, generator=make_generator())
    assert guard.last_event.matched_items[0] == "20"
