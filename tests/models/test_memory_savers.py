"""Pipelines that the user has offloaded, cast, cached or given a tiny VAE. Each works, and is left as it was."""

import accelerate
import diffusers
import pytest
import torch

import byrote
from byrote.diffusion import Serving
from byrote.geometry import Magnitude, SharedProbeCache
from byrote.models.weight_hashes import hash_model
from byrote.tasks.mitigate.soft_prompts import compute_score_gradient
from tests.models.test_pipelines import compute_output
from tests.tiny_pipelines import IMAGE_SIZE, SHORT_PROMPTS, build_pipeline


def offload_layers(pipeline):
    for name in ("unet", "text_encoder", "vae"):
        accelerate.cpu_offload(getattr(pipeline, name), torch.device("cpu"))


def offload_models(pipeline):
    hook = None
    for name in ("text_encoder", "unet", "vae"):
        _, hook = accelerate.cpu_offload_with_hook(getattr(pipeline, name), torch.device("cpu"), hook)
        vars(pipeline).setdefault("_all_hooks", []).append(hook)


def cast_layerwise(pipeline):
    network = getattr(pipeline, "transformer", None) or pipeline.unet
    network.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def enable_cache(pipeline):
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100.0))


def quantize(pipeline):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(pipeline.transformer, quantization.Int8WeightOnlyConfig())


def use_tiny_vae(pipeline):
    sizes = {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
    pipeline.vae = diffusers.AutoencoderTiny(**sizes, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1))


@pytest.mark.parametrize(
    ("family", "change", "tolerance"),
    [
        ("sd", offload_layers, 0), ("sd", offload_models, 0), ("sd", cast_layerwise, 0.3), ("sd", use_tiny_vae, 0),
        ("flux", cast_layerwise, 0.3), ("flux", enable_cache, 0), ("flux", quantize, 0.1),
    ],
)  # fmt: skip
def test_scan_mitigation_and_generation_work_and_leave_the_pipeline_unchanged(family, change, tolerance):
    pipeline = build_pipeline(family)
    with torch.no_grad():
        expected = compute_output(byrote.load(pipeline, resolution=IMAGE_SIZE))
    change(pipeline)

    def get_state():
        options = {"height": IMAGE_SIZE, "width": IMAGE_SIZE, "num_inference_steps": 2, "output_type": "np"}
        images = pipeline("a fox", **options, generator=torch.Generator().manual_seed(0)).images
        return images.tobytes(), [(weights.dtype, weights.device) for weights in model.network.parameters()]

    vars(pipeline)["maybe_free_model_hooks"] = getattr(
        getattr(pipeline, "transformer", None), "_reset_stateful_cache", lambda: None
    )
    model = byrote.load(pipeline, resolution=IMAGE_SIZE)
    state, weight_hash = get_state(), hash_model(model)
    scanner = byrote.Scanner(model, SHORT_PROMPTS, rate=0.5, detector="magnitude")
    result = byrote.mitigate(
        model, scanner.calibration.highest[0], calibration=scanner.calibration, rate=0.5, verify=False
    )
    assert result.prompts[0].score_after < result.prompts[0].score_before
    gradients = compute_score_gradient(SharedProbeCache(model), Magnitude(0.5), model.encode_text(["a fox"])[0])
    assert gradients["encoder_hidden_states"].any()
    images = model.generate_as_served(model.encode_text(["a fox"])[0], [0], 0, Serving(2, 2.0))
    with torch.no_grad():
        assert model.encode(images).shape == (1, *model.shape)
        torch.testing.assert_close(compute_output(model), expected, atol=tolerance + 1e-5, rtol=0)
    assert (get_state(), hash_model(model)) == (state, weight_hash)


def test_a_float16_vae_is_upcast_without_its_offload_hooks():
    offload_models(pipeline := build_pipeline("sd").to(dtype=torch.float16))
    model = byrote.load(pipeline)
    latents = torch.randn(1, *model.shape)
    torch.testing.assert_close(
        model.decode(latents), byrote.load(build_pipeline("sd")).decode(latents), atol=0.02, rtol=0
    )
    assert not hasattr(model._vae, "_hf_hook") and pipeline.vae.dtype == torch.float16


def test_a_variant_and_a_dtype_are_selected_on_the_command_line(run, tmp_path):
    build_pipeline("sd").to(dtype=torch.float16).save_pretrained(tmp_path / "model", variant="fp16")
    command = "generate", "model", "a fox", "--steps", "1", "--out", "images"
    status, _, errors = run(*command)
    assert status == 2 and "--variant fp16" in " ".join(errors.split())
    assert run(*command, "--variant", "fp16", "--dtype", "BF16", "--offload", "model")[0] == 0
    assert byrote.read_result("images").settings["dtype"] == "bfloat16"
