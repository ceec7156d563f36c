"""Adapters that byrote merges itself, compared with peft's and diffusers' loaders."""

import peft
import pytest
import torch
from safetensors.torch import save_file

import byrote
from byrote.models.adapters import AdapterLoader
from tests.models.test_pipelines import compute_output
from tests.tiny_pipelines import IMAGE_SIZE, build_pipeline

TARGETS = ["to_v", "to_out.0", "conv1", "ff.net.2"]
CONFIGS = {
    "loha": peft.LoHaConfig(r=2, alpha=3, target_modules=TARGETS),
    "loha, tucker": peft.LoHaConfig(r=2, alpha=3, target_modules=TARGETS, use_effective_conv2d=True),
    "lokr": peft.LoKrConfig(r=1, alpha=3, target_modules=TARGETS),
    "lokr, tucker": peft.LoKrConfig(r=1, alpha=3, target_modules=TARGETS, use_effective_conv2d=True),
    "dora": peft.LoraConfig(r=2, lora_alpha=3, target_modules=TARGETS, use_dora=True),
}
KOHYA_NAMES = {"lora_A.weight": "lora_down.weight", "lora_B.weight": "lora_up.weight"}


def compute_pipeline_output(pipeline):
    with torch.no_grad():
        return compute_output(byrote.load(pipeline, resolution=IMAGE_SIZE))


def train_randomly(module, config, prefix):
    """Inject a random adapter with peft, and return its tensors under kohya's names."""
    peft.inject_adapter_in_model(config, module)
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, weights in module.named_parameters():
        layer, separator, part = (
            name.replace(".default", "")
            .replace(".lora_", "/lora_")
            .replace(".hada_", "/hada_")
            .replace(".lokr_", "/lokr_")
            .partition("/")
        )
        if separator:
            weights.data = 0.3 * torch.randn(weights.shape, generator=generator)
            key = f"{prefix}_{layer.replace('.', '_')}"
            part = "dora_scale" if "magnitude" in part else KOHYA_NAMES.get(part, part)
            tensors |= {
                f"{key}.{part}": weights.data.flatten()[:, None] if part == "dora_scale" else weights.data,
                f"{key}.alpha": torch.tensor(3.0),
            }
    return tensors


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_merged_adapter_equals_pefts_and_is_replaced_without_a_trace(kind, tmp_path):
    reference, pipeline = build_pipeline("sd"), build_pipeline("sd")
    base_output = compute_pipeline_output(pipeline)
    save_file(train_randomly(reference.unet, CONFIGS[kind], "lora_unet"), tmp_path / "first.safetensors")
    text_config = peft.LoHaConfig(r=2, alpha=3, target_modules=["v_proj", "fc1"])
    text_reference = build_pipeline("sd")
    save_file(
        train_randomly(text_reference.text_encoder, text_config, "lora_te_text_model"), tmp_path / "second.safetensors"
    )
    loader = AdapterLoader(pipeline, None)
    for name, expected_pipeline in (("first", reference), ("second", text_reference)):
        loader.apply(tmp_path / f"{name}.safetensors")
        expected = compute_pipeline_output(expected_pipeline)
        torch.testing.assert_close(compute_pipeline_output(pipeline), expected, atol=1e-4, rtol=1e-4)
        assert (expected - base_output).abs().max() > 1e-3


def test_a_fused_layer_of_flux_is_split_and_scaled(tmp_path):
    pipeline = build_pipeline("flux")
    attention = pipeline.transformer.transformer_blocks[0].attn
    layers = attention.to_q, attention.to_k, attention.to_v
    original = torch.cat([layer.weight for layer in layers]).detach()
    first, second = torch.randn(6, 4), torch.randn(8, 4)
    name = "lora_unet_double_blocks_0_img_attn_qkv"
    save_file(
        {f"{name}.lokr_w1": first, f"{name}.lokr_w2": second, f"{name}.alpha": torch.tensor(1e9)},
        file := tmp_path / "a.safetensors",
    )
    AdapterLoader(pipeline, 0.5).apply(file)
    torch.testing.assert_close(
        torch.cat([layer.weight for layer in layers]), original + 0.5 * torch.kron(first, second)
    )


def test_an_adapter_of_another_model_is_rejected_and_changes_nothing(tmp_path):
    expected = compute_pipeline_output(pipeline := build_pipeline("sd"))
    tensors = train_randomly(build_pipeline("sd").unet, CONFIGS["loha"], "lora_unet")
    last_key = max(key for key in tensors if key.endswith("w1_a"))
    wider = {key: torch.ones(5, 2) for key in (last_key, last_key.replace("w1_a", "w2_a"))}
    for changed in (tensors | wider, {key.replace("to_v", "to_x"): value for key, value in tensors.items()}):
        save_file(changed, tmp_path / "a.safetensors")
        with pytest.raises(byrote.InputError, match="trained on this base"):
            AdapterLoader(pipeline, None).apply(tmp_path / "a.safetensors")
        assert torch.equal(compute_pipeline_output(pipeline), expected)


@pytest.mark.parametrize(("key", "vector_count"), [("<fox>", 1), ("<fox>", 3), ("emb_params", 2)])
def test_a_textual_inversion_equals_diffusers_and_replaces_the_previous_one(key, vector_count, tmp_path):
    reference, pipeline, vectors = build_pipeline("sd"), build_pipeline("sd"), torch.randn(vector_count, 8)
    reference.load_textual_inversion({"<fox>": vectors})
    loader = AdapterLoader(pipeline, None, "<fox>")
    for name, values in (("early", -vectors), ("late", vectors)):
        save_file({key: values}, tmp_path / f"{name}.safetensors")
        loader.apply(tmp_path / f"{name}.safetensors")
    actual = byrote.load(pipeline).encode_text(["a <fox> b"])[0]["encoder_hidden_states"]
    torch.testing.assert_close(actual, reference.encode_prompt("a <fox> b", "cpu", 1, False)[0])
