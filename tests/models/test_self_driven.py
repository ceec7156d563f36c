"""Generation by a pipeline's own call, and the generic adapter, compared with the real diffusers pipelines."""

import inspect

import diffusers
import peft
import pytest
import torch

import byrote
from byrote.diffusion import Serving
from byrote.diffusion.noise import derive_torch_seed
from byrote.models.interception import intercept_method
from byrote.models.pipelines import encode_deterministically
from byrote.models.self_driven import SelfDrivenPipeline
from tests.tiny_pipelines import SHORT_PROMPTS, build_pipeline

PROMPTS = ["a fox", "two hens"]
GENERIC_FAMILIES = ["klein", "qwen", "zimage", "sana", "lumina2", "chroma", "hidream", "wan"]
SIZE = 32


def call_pipeline(pipeline, guidance=2.5, items=(4, 9), **options):
    """Call the pipeline as its user would, with the seeds that byrote derives from seed 7."""
    parameters = inspect.signature(pipeline).parameters
    defaults = {
        "prompt": list(PROMPTS), "class_labels": [3, 7], "batch_size": 2, "height": SIZE, "width": SIZE,
        "output_type": "pt", "num_inference_steps": 3, "use_resolution_binning": False, "num_frames": 1,
        "generator": [torch.Generator().manual_seed(derive_torch_seed(7, item)) for item in items],
    }  # fmt: skip
    is_qwen = isinstance(pipeline, diffusers.QwenImagePipeline)
    defaults |= {"true_cfg_scale": guidance, "negative_prompt": [" "] * 2} if is_qwen else {"guidance_scale": guidance}
    return pipeline(**{name: value for name, value in defaults.items() if name in parameters} | options)[0]


@pytest.mark.parametrize("family", ["ddpm", "dit", "sd", "sdxl", "sd3", "flux", "pixart", *GENERIC_FAMILIES])
def test_generated_images_equal_the_pipelines(family):
    pipeline = build_pipeline(family)
    model = byrote.load(
        pipeline,
        resolution=None if family in ("ddpm", "dit", "sd3") else SIZE,
        batch_size=2,
        frames=1 if family == "wan" else None,
    )
    condition = model.encode_text(["fox", "hen"] if family == "dit" else PROMPTS)[0] if model.conditional else None
    actual = model.generate_as_served(condition, [4, 9], 7, Serving(3, 2.5))
    expected = call_pipeline(pipeline, **{"height": 16, "width": 16} if family == "sd3" else {})
    assert actual.shape == (2, *model.picture_shape) and isinstance(model, SelfDrivenPipeline) == (
        family in GENERIC_FAMILIES
    )
    torch.testing.assert_close((actual / 2 + 0.5).clamp(0, 1), expected.reshape(actual.shape), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", GENERIC_FAMILIES)
def test_a_prediction_equals_the_pipelines_step_and_latents_round_trip(family):
    model = byrote.load(pipeline := build_pipeline(family), resolution=SIZE)
    steps = []

    def record_step(step, output, timestep, latents, **options):
        steps.append((output, float(timestep), latents))
        return step(output, timestep, latents, **options)

    original_scheduler = pipeline.scheduler
    vars(pipeline)["scheduler"] = type(original_scheduler).from_config(original_scheduler.config)
    intercept_method(pipeline.scheduler, "step", record_step)
    call_pipeline(pipeline, guidance=0)
    vars(pipeline)["scheduler"] = original_scheduler
    expected, timestep, z = steps[1]
    model.schedule.sigma[500] = timestep / 1000  # the pipeline's noise levels lie between those of the schedule
    t, condition = torch.tensor([500, 500]), model.encode_text(PROMPTS)[0]
    torch.testing.assert_close(model.output(z, t, condition), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model.output(z, t, None), expected, atol=1e-6, rtol=0)
    mixed = model.output(z, torch.tensor([200, 500]), condition)
    assert torch.allclose(mixed[1], expected[1], atol=1e-4) and not torch.allclose(mixed[0], expected[0], atol=1e-5)

    images = torch.rand(2, *model.picture_shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.no_grad():
        latents = encode_deterministically(pipeline.vae, images[:, :, None] if family in ("qwen", "wan") else images)
        reconstructed = pipeline.vae.decode(latents)[0].clamp(-1, 1).reshape(images.shape)
    torch.testing.assert_close(model.decode(model.encode(images)), reconstructed, atol=1e-4, rtol=0)


def test_scheduler_negative_prompt_size_and_lora_scale_are_those_of_the_deployment(tmp_path):
    (pipeline := build_pipeline("sd")).save_pretrained(tmp_path / "model")
    pipeline.unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False))
    pipeline.save_lora_weights(tmp_path / "lora", peft.get_peft_model_state_dict(pipeline.unet))
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        pipeline.scheduler.config, use_karras_sigmas=True
    )
    options = {"scheduler": "dpmsolvermultistep, use_karras_sigmas=True", "negative_prompt": "owl", "lora_scale": 0.5}
    model = byrote.load(tmp_path / "model", lora=tmp_path / "lora", resolution="24x16", device="cpu", **options)
    actual = model.generate_as_served(model.encode_text(PROMPTS)[0], [4, 9], 7, Serving(3, 2.5))
    expected = call_pipeline(
        pipeline, height=16, width=24, negative_prompt=["owl"] * 2, cross_attention_kwargs={"scale": 0.5}
    )
    torch.testing.assert_close((actual / 2 + 0.5).clamp(0, 1), expected, atol=1e-4, rtol=0)
    record = model.describe_generation()
    assert record["scheduler"].startswith("DPMSolverMultistepScheduler,")
    assert [record[name] for name in ("width", "height", "negative_prompt", "lora_scale")] == [24, 16, "owl", 0.5]
    for invalid, message in (
        ("Eulr", "no scheduler"),
        ("DDIM,order=2", "no setting"),
        ("FlowMatchEuler", "another objective"),
    ):
        with pytest.raises(byrote.InputError, match=message):
            byrote.load(pipeline, scheduler=invalid)


def test_each_sample_of_a_video_model_is_another_frame():
    model = byrote.load(pipeline := build_pipeline("wan"), resolution=SIZE, frames=5)
    videos = call_pipeline(pipeline, items=(4, 7), num_frames=5)
    actual = model.generate_as_served(model.encode_text(PROMPTS)[0], [4, 7], 7, Serving(3, 2.5))
    torch.testing.assert_close(actual / 2 + 0.5, videos[[0, 1], [4, 2]], atol=1e-4, rtol=0)


def test_a_generic_pipeline_is_loaded_from_its_directory_and_scanned(tmp_path):
    build_pipeline("chroma").save_pretrained(tmp_path)
    result = byrote.scan(
        tmp_path, SHORT_PROMPTS, SHORT_PROMPTS, rate=0.1, resolution=16, steps=2, confirm=True, device="cpu"
    )
    assert len({row.score for row in result.prompts}) == 10 and result.settings["width"] == 16
