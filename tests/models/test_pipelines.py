"""`byrote.load`, compared with the network inputs and the images of the real diffusers pipelines."""

import json
import re
import shutil

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import byrote
from byrote.diffusion import sample
from byrote.diffusion.noise import generate_item_noise
from byrote.runtime.hub import limit_hub_timeout
from tests.tiny_pipelines import IMAGE_SIZE, build_pipeline

PROMPTS = ["fox", "hen"]
CONDITIONAL_FAMILIES = ["sd", "sd_v", "sdxl", "sd3", "flux", "pixart", "pixart_1024", "pixart_sigma", "dit"]


def run_pipeline(pipeline, **options):
    if isinstance(pipeline, diffusers.DiTPipeline):
        return pipeline(pipeline.get_label_ids(PROMPTS), output_type="pt", **options).images
    if isinstance(pipeline, diffusers.DDPMPipeline):
        return pipeline(2, output_type="pt", **options).images
    if "PixArt" in type(pipeline).__name__:
        options["use_resolution_binning"] = False
    if isinstance(pipeline, diffusers.FluxPipeline) and "latents" not in options:
        options |= {"true_cfg_scale": 2, "negative_prompt": ["", ""]}
    return pipeline(PROMPTS, height=IMAGE_SIZE, width=IMAGE_SIZE, output_type="pt", **options).images


def record_network_calls(pipeline, network, **options):
    """Run the pipeline, and return the input, timestep and output of each call of `network`."""
    calls = []

    def record_call(module, args, kwargs, outputs):
        z, timestep = (*args, kwargs.get("timestep"))[:2] if args else (kwargs["hidden_states"], kwargs["timestep"])
        calls.append((z, float(torch.as_tensor(timestep).flatten()[0]), outputs[0]))

    with network.register_forward_hook(record_call, with_kwargs=True):
        run_pipeline(pipeline, generator=torch.Generator().manual_seed(0), **options)
    return calls


def compute_output(denoiser):
    z = next(generate_item_noise(0, range(2), denoiser.shape, 1))
    condition = denoiser.encode_text(PROMPTS)[0] if denoiser.conditional else None
    return denoiser.output(z, torch.tensor([300, 700]), condition)


@pytest.mark.parametrize("family", CONDITIONAL_FAMILIES)
@torch.no_grad()
def test_conditional_and_unconditional_outputs_match_the_pipeline(family):
    denoiser = byrote.load(pipeline := build_pipeline(family), resolution=IMAGE_SIZE)
    calls = record_network_calls(
        pipeline, denoiser.network, num_inference_steps=2, **({"sigmas": [1, 0.5]} if family == "sd3" else {})
    )
    if family == "flux":
        z, conditional, unconditional = (
            pipeline._unpack_latents(packed, IMAGE_SIZE, IMAGE_SIZE, 2) for packed in (*calls[2][::2], calls[3][2])
        )
    else:
        z, (unconditional, conditional) = calls[1][0][:2], calls[1][2][:, :4].chunk(2)[:: -1 if family == "dit" else 1]
    t = torch.tensor([500, 500])
    torch.testing.assert_close(
        denoiser.output(z, t, denoiser.encode_text(PROMPTS)[0]), conditional, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(denoiser.output(z, t, denoiser.null_condition(2)), unconditional, atol=1e-4, rtol=1e-4)
    assert (unconditional - conditional).abs().max() > 1e-3


@pytest.mark.parametrize("family", CONDITIONAL_FAMILIES)
@torch.no_grad()
def test_sampled_images_match_the_pipeline(family, monkeypatch):
    denoiser = byrote.load(pipeline := build_pipeline(family), resolution=IMAGE_SIZE)
    initial_noise = next(generate_item_noise(0, range(2), denoiser.shape, 1)) * float(denoiser.schedule.sigma[-1])
    options = (
        {"latents": initial_noise, "sigmas": [1, 0.75, 0.5, 0.25]} if family == "sd3" else {"latents": initial_noise}
    )
    if family == "sdxl":  # Euler's latents are z / alpha, which the pipeline computes by multiplying by sigma / alpha
        options = {"latents": initial_noise / float(denoiser.schedule.sigma[-1])}
    elif family == "flux":
        options = {"latents": pipeline._pack_latents(initial_noise, *initial_noise.shape)}
    elif family == "dit":
        monkeypatch.setattr("diffusers.pipelines.dit.pipeline_dit.randn_tensor", lambda **_: initial_noise)
        options = {}
    assert not denoiser.serving.stochastic
    condition = denoiser.encode_text(PROMPTS)[0]
    actual = denoiser.decode(sample(denoiser.guided(2.5), 2, steps=4, condition=condition, stochastic=False))
    expected = run_pipeline(pipeline, num_inference_steps=4, guidance_scale=2.5, **options)
    torch.testing.assert_close((actual / 2 + 0.5).clamp(0, 1), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_ddpm_sampled_images_match_the_pipeline(prediction_type, monkeypatch):
    pipeline = build_pipeline("ddpm", prediction_type=prediction_type, num_train_timesteps=10, beta_end=0.7)
    denoiser = byrote.load(pipeline)
    initial_noise, *step_noises = generate_item_noise(0, range(2), denoiser.shape, 11)
    noise_iterator = iter([initial_noise * float(denoiser.schedule.sigma[-1]), *step_noises])
    for module in ("pipelines.ddpm.pipeline_ddpm", "schedulers.scheduling_ddpm"):
        monkeypatch.setattr(f"diffusers.{module}.randn_tensor", lambda *_, **__: next(noise_iterator))
    assert denoiser.serving == byrote.diffusion.Serving(10, 1, True, 1)
    torch.testing.assert_close(
        sample(denoiser, 2, clip=1) / 2 + 0.5, run_pipeline(pipeline, num_inference_steps=10), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_encode_decode_round_trip_matches_the_vae(family):
    denoiser = byrote.load(pipeline := build_pipeline(family), resolution=IMAGE_SIZE)
    images = torch.rand(2, 3, IMAGE_SIZE, IMAGE_SIZE)
    torch.testing.assert_close(denoiser.decode(denoiser.encode(images)), pipeline.vae(images).sample, atol=1e-4, rtol=0)


def test_pretrained_cifar10_model_matches_the_pipeline():
    limit_hub_timeout()
    try:
        pipeline = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True)
    except OSError:
        pytest.skip("google/ddpm-cifar10-32 cannot be downloaded")
    denoiser = byrote.load("google/ddpm-cifar10-32", device="cpu")
    z, timestep, noise = record_network_calls(pipeline, pipeline.unet, num_inference_steps=2)[0]
    predicted = denoiser(z, torch.full((2,), int(timestep) + 1))
    torch.testing.assert_close(predicted.noise, noise, atol=1e-4, rtol=1e-4)
    image = sample(denoiser, 1, steps=10, clip=1)
    assert (image.diff(dim=-1).std() < image.std() / 2, image.std() > 0.05) == (True, True)  # an image, not noise


@pytest.mark.parametrize("family", ["ddpm", "sd_v", "sdxl", "sd3", "flux", "pixart", "dit"])
def test_pipeline_directory_loads_with_a_lora(family, tmp_path):
    reference = byrote.load(pipeline := build_pipeline(family), resolution=IMAGE_SIZE)
    pipeline.save_pretrained(tmp_path / "model")
    base_output = compute_output(reference)
    torch.testing.assert_close(
        compute_output(byrote.load(tmp_path / "model", resolution=IMAGE_SIZE, device="cpu")), base_output
    )
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    if hasattr(pipeline, "save_lora_weights"):
        reference.network.add_adapter(config)
        layers = {f"{reference.network_name}_lora_layers": peft.get_peft_model_state_dict(reference.network)}
        pipeline.save_lora_weights(tmp_path / "lora", **layers)
    else:
        config.lora_alpha = 6
        peft.get_peft_model(reference.network, config).save_pretrained(tmp_path / "lora")
    lora_output = compute_output(
        byrote.load(tmp_path / "model", lora=tmp_path / "lora", resolution=IMAGE_SIZE, device="cpu")
    )
    torch.testing.assert_close(lora_output, compute_output(reference), atol=1e-5, rtol=1e-4)
    assert (lora_output - base_output).abs().max() > 1e-3
    (file,) = (tmp_path / "lora").glob("*.safetensors")
    weights = load_file(file)
    for substring in ("to_q", "to_"):  # renames some of its layers, then all of them
        save_file({name.replace(substring, "absent_"): value for name, value in weights.items()}, tmp_path / "new")
        (tmp_path / "new").replace(file)
        with pytest.raises(byrote.InputError, match="trained on this base"):
            byrote.load(tmp_path / "model", lora=file, resolution=IMAGE_SIZE)


@pytest.mark.parametrize(
    ("stored_name", "message"),
    [("lora_magnitude_vector", None), ("dora_scale", None), ("magnitude", None), ("diff", "not a plain LoRA")],
)
def test_dora_is_loaded_exactly_or_rejected(sd_directory, tmp_path, stored_name, message):
    reference = byrote.load(sd_directory, device="cpu", resolution=IMAGE_SIZE)
    reference.network.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], use_dora=True))
    initial_output = compute_output(reference)
    for name, weights in reference.network.named_parameters():
        weights.data *= 2 if "magnitude" in name else 1
    tensors = peft.get_peft_model_state_dict(reference.network)
    tensors = {f"unet.{name.replace('lora_magnitude_vector', stored_name)}": value for name, value in tensors.items()}
    save_file(tensors, file := tmp_path / "adapter.safetensors")
    if message:
        with pytest.raises(byrote.InputError, match=f"adapter.safetensors is {message}"):
            byrote.load(sd_directory, lora=file)
        return
    torch.testing.assert_close(
        compute_output(byrote.load(sd_directory, lora=file, device="cpu", resolution=IMAGE_SIZE)),
        compute_output(reference),
    )
    assert (compute_output(reference) - initial_output).abs().max() > 1e-3
    if stored_name != "lora_magnitude_vector":
        return
    del tensors[next(name for name in tensors if stored_name in name)]
    save_file(tensors, tmp_path / "partial.safetensors")
    with pytest.raises(byrote.InputError, match="magnitudes do not all match"):
        byrote.load(sd_directory, lora=tmp_path / "partial.safetensors")


@pytest.fixture(scope="module")
def sd_directory(tmp_path_factory):
    build_pipeline("sd").save_pretrained(directory := tmp_path_factory.mktemp("sd"))
    return directory


def convert_to_compvis_layout(pipeline):
    """Return the tiny pipeline's weights under the original CompVis key names."""
    resnet_names = {
        "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
    }  # fmt: skip
    unet_rules = {
        r"(resnets\.\d\.)(\w+)": lambda match: match[1] + resnet_names[match[2]],
        r"down_blocks\.(\d)\.(res|att)\w+\.0":
            lambda match: f"input_blocks.{2 * int(match[1]) + 1}.{int(match[2] == 'att')}",
        r"up_blocks.(\d).(res|att)\w+.(\d)":
            lambda match: f"output_blocks.{2 * int(match[1]) + int(match[3])}.{match[2] == 'att':d}",
        r"mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        "mid_block.attentions.0": "middle_block.1", "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
        "up_blocks.0.upsamplers.0": "output_blocks.1.1", "^conv_in": "input_blocks.0.0", "^conv_norm_out": "out.0",
        "^conv_out": "out.2", "time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2",
    }  # fmt: skip
    vae_rules = {
        r"up_blocks\.(\d)": lambda match: f"up.{1 - int(match[1])}", "down_blocks": "down", "samplers.0": "sample",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}", "resnets": "block",
        "mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out", "to_": "",
        "conv_norm_out": "norm_out",
    }  # fmt: skip
    weights = {}
    for prefix, component, rules in (
        ("model.diffusion_model.", pipeline.unet, unet_rules),
        ("first_stage_model.", pipeline.vae, vae_rules),
        ("cond_stage_model.transformer.text_model.", pipeline.text_encoder, {"^text_model.": ""}),
    ):
        for name, value in component.state_dict().items():
            for pattern, replacement in rules.items():
                name = re.sub(pattern, replacement, name)
            weights[prefix + name] = value[..., None, None] if "attn_1" in name and value.ndim == 2 else value
    return weights


def test_single_file_loads_with_a_base_pipeline(sd_directory, tmp_path):
    fine_tuned = build_pipeline("sd")
    file = tmp_path / "model.safetensors"
    for weights in fine_tuned.unet.parameters():
        weights.data *= 1.1
    save_file(fine_tuned.unet.state_dict(), file)
    torch.testing.assert_close(
        compute_output(byrote.load(file, base=sd_directory, device="cpu")), compute_output(byrote.load(fine_tuned))
    )
    with pytest.raises(byrote.InputError, match="--base"):
        byrote.load(file)
    for weights in fine_tuned.text_encoder.parameters():
        weights.data *= 1.1
    save_file(convert_to_compvis_layout(fine_tuned) | {"v_pred": torch.zeros(0)}, file)
    full_model = byrote.load(file, base=sd_directory, device="cpu")
    torch.testing.assert_close(compute_output(full_model), compute_output(byrote.load(fine_tuned)))
    assert full_model.objective == "velocity"


def test_half_precision_weights_load_with_a_uniform_dtype(tmp_path):
    (pipeline := build_pipeline("sd")).to(dtype=torch.float16).save_pretrained(tmp_path)
    loaded = byrote.load(tmp_path, device="cpu")
    assert {loaded.pipeline.components[name].dtype for name in ("unet", "vae", "text_encoder")} == {torch.float32}
    wrapped = byrote.load(pipeline)
    torch.testing.assert_close(compute_output(wrapped), compute_output(loaded), atol=0.02, rtol=0)
    assert (wrapped.decode(compute_output(wrapped)).dtype, pipeline.vae.dtype) == (torch.float32, torch.float16)


def test_load_errors_name_the_cause(sd_directory, tmp_path):
    unsupported = shutil.copytree(sd_directory, tmp_path / "other")
    model_index = json.loads((unsupported / "model_index.json").read_text()) | {"_class_name": "KandinskyPipeline"}
    (unsupported / "model_index.json").write_text(json.dumps(model_index))
    build_pipeline("ddpm").save_pretrained(tmp_path / "pickled", safe_serialization=False)
    (tmp_path / "old.ckpt").write_bytes(b"pickle")
    for model, options, message in (
        (unsupported, {}, "KandinskyPipeline, which byrote does not support"),
        (tmp_path / "pickled", {}, "safetensors"),
        (tmp_path / "old.ckpt", {}, "never unpickles"),
        (tmp_path, {}, "no model_index.json"),
        (tmp_path / "absent", {}, "no file or directory"),
        ("absent_module:build", {}, "cannot be imported"),
        (torch.nn.Linear(1, 1), {}, "NetworkDenoiser"),
        (sd_directory, {"resolution": 15}, "multiple of 2"),
        (sd_directory, {"device": "gpu"}, "cannot be used"),
        (sd_directory, {"lora": sd_directory / "unet"}, "contains no LoRA"),
        (build_pipeline("sd"), {"lora": sd_directory}, "already instantiated"),
    ):
        with pytest.raises(byrote.InputError, match=message):
            byrote.load(model, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gpu_defaults_to_half_precision(sd_directory):
    gpu_model, cpu_model = byrote.load(sd_directory), byrote.load(sd_directory, device="cpu")
    assert (gpu_model.device.type, gpu_model.network.dtype) == ("cuda", torch.float16)
    samples = [sample(model, 2, steps=2, condition=model.encode_text(PROMPTS)[0]) for model in (gpu_model, cpu_model)]
    torch.testing.assert_close(*samples, atol=0.5, rtol=0.05)
