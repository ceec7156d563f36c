"""LoRA loading that fails unless every tensor is applied. diffusers only logs the tensors that match no layer."""

import json
import math
import re
from pathlib import Path
from typing import Any

import peft
import torch
from diffusers.utils import recurse_remove_peft_layers
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file

from byrote.errors import InputError
from byrote.models.checkpoints import LORA_FILES
from byrote.models.loading import read_header, suppress_warnings, translate_load_errors
from byrote.models.pipelines import get_network_name

_DOWN_PROJECTION_PATTERN = re.compile(r"(lora_A|lora[._]down|_lora\.down|lora_linear_layer\.down)(\.\w+)?\.weight$")
_SUPPORTED_KEY_PATTERN = re.compile(
    r"(lora_[AB]|lora[._](down|up)|lora_linear_layer\.(down|up))(\.\w+)?\.(weight|bias)$"
    r"|\.alpha$|\.lora_magnitude_vector(\.weight)?$"
)
_MAGNITUDE_KEY = "lora_magnitude_vector"
MISMATCH_FIX = "Check that it was trained on this base model."


def remove_lora(pipeline: Any) -> None:
    if hasattr(pipeline, "unload_lora_weights"):
        pipeline.unload_lora_weights()
    if hasattr(network := getattr(pipeline, get_network_name(pipeline)), "peft_config"):
        recurse_remove_peft_layers(network)
        del network.peft_config


def add_lora(pipeline: Any, file: Path, scale: float) -> None:
    """Load the LoRA in `file`, or a DoRA that peft saved, into `pipeline`."""
    modules = [component for component in pipeline.components.values() if isinstance(component, torch.nn.Module)]
    network = getattr(pipeline, get_network_name(pipeline))
    keys = read_header(file)[0]
    use_pipeline_loader = file.name != LORA_FILES[1] and hasattr(pipeline, "load_lora_weights")
    if use_pipeline_loader:
        _check_tensor_names(file, keys)
    expected_layer_count = sum(bool(_DOWN_PROJECTION_PATTERN.search(key)) for key in keys)
    if not expected_layer_count:
        raise InputError(f"{file} contains no LoRA weights. Specify a LoRA's safetensors file.")
    # diffusers warns about every component without LoRA weights. Unmatched layers are counted below instead.
    with translate_load_errors(file, MISMATCH_FIX), suppress_warnings("diffusers.loaders.lora_base"):
        if use_pipeline_loader:
            pipeline.load_lora_weights(str(file.parent), weight_name=file.name, use_safetensors=True)
        else:
            _inject_peft_adapter(network, file)
    layers = [layer for module in modules for layer in module.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.scale_layer(scale)
    loaded_layer_count = len(layers)
    if loaded_layer_count < expected_layer_count:
        raise InputError(
            f"{file}: {loaded_layer_count} of its {expected_layer_count} layers match this model. {MISMATCH_FIX}"
        )
    _check_magnitudes(file, keys, modules)
    for module in modules:
        module.requires_grad_(False).eval()


def _check_tensor_names(file: Path, keys: list[str]) -> None:
    """Reject tensors that diffusers would drop, because the remaining ones would load as a different model."""
    unknown_keys = [key for key in keys if not _SUPPORTED_KEY_PATTERN.search(key)]
    if 0 < len(unknown_keys) < len(keys):
        raise InputError(
            f"{file} is not a plain LoRA: diffusers would ignore its tensor {unknown_keys[0]} and produce incorrect "
            "outputs. Merge it into the model with its trainer's tools, and pass the merged model."
        )


def _check_magnitudes(file: Path, keys: list[str], modules: list[torch.nn.Module]) -> None:
    """Check that every DoRA magnitude was loaded. A layer that keeps its initial magnitude acts as a plain LoRA."""
    loaded = [tensor for module in modules for name, tensor in module.named_parameters() if _MAGNITUDE_KEY in name]
    with safe_open(file, "pt") as tensors:
        stored = [tensors.get_tensor(key) for key in keys if _MAGNITUDE_KEY in key]
    if len(loaded) == len(stored):
        # The libraries rename the tensors, so they are matched by their norms.
        norms = (sorted(float(tensor.detach().float().norm()) for tensor in group) for group in (loaded, stored))
        if all(math.isclose(*pair, rel_tol=2**-8) for pair in zip(*norms, strict=True)):  # bfloat16's precision
            return
    raise InputError(f"{file} is a DoRA whose magnitudes do not all match this model's layers. {MISMATCH_FIX}")


def merge_lora(pipeline: Any) -> None:
    """Add the pipeline's LoRA to its weights, and remove the LoRA's layers."""
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module) and hasattr(component, "peft_config"):
            for layer in component.modules():
                if isinstance(layer, LoraLayer):
                    layer.merge()
            recurse_remove_peft_layers(component)
            del component.peft_config
            vars(component).pop("_hf_peft_config_loaded", None)


def _inject_peft_adapter(network: torch.nn.Module, file: Path) -> None:
    """Load a LoRA in peft's format, which stores the scale in a configuration file beside the weights."""
    if not (config_file := file.with_name("adapter_config.json")).is_file():
        raise InputError(f"{file} has no {config_file.name} beside it. This model family requires peft's LoRA format.")
    if json.loads(config_file.read_bytes()).get("peft_type") != "LORA":
        raise InputError(f"{file} is not a LoRA. Merge it into the model, and save the merged model.")
    weights = {key.removeprefix("base_model.model."): tensor for key, tensor in load_file(file).items()}
    peft.inject_adapter_in_model(peft.LoraConfig.from_pretrained(str(file.parent)), network)
    if unexpected_keys := peft.set_peft_model_state_dict(network, weights).unexpected_keys:
        raise InputError(f"{file} has {len(unexpected_keys)} tensors that match none of this model's. {MISMATCH_FIX}")
