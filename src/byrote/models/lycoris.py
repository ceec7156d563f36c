"""LoHa, LoKr and the trainers' DoRA, which diffusers cannot load. They are merged into the weights.

The formulas are those of LyCORIS (Yeh et al., 2024) and of DoRA (Liu et al., 2024).
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import convert_state_dict_to_peft, convert_unet_state_dict_to_peft
from diffusers.utils.state_dict_utils import StateDictType
from safetensors.torch import load_file
from torch import Tensor

from byrote.errors import InputError
from byrote.models.loading import translate_load_errors
from byrote.models.lora import MISMATCH_FIX

_KEY_PATTERN = re.compile(
    r"(.+)\.(hada_w[12]_[ab]|hada_t[12]|lokr_w[12](?:_[ab])?|lokr_t2|lora_(?:down|up|mid|A|B)|alpha|dora_scale|magnitude)"
    r"(?:\.weight)?"
)
type _Parts = dict[str, Tensor]


def is_lycoris(keys: list[str]) -> bool:
    return any(re.search(r"\.(hada_|lokr_|lora_mid|dora_scale|magnitude$)", key) for key in keys)


@torch.no_grad()
def merge_lycoris(pipeline: Any, file: Path, scale: float) -> Callable[[], None]:
    """Merge the adapter in `file` at the strength `scale`, and return a function that restores the weights."""
    layers: dict[str, _Parts] = defaultdict(dict)
    for key, tensor in load_file(file).items():
        if not (match := _KEY_PATTERN.fullmatch(key)):
            raise InputError(f"{file} has the unknown tensor {key}. Merge it with its trainer's tools instead.")
        layers[match[1]][match[2].replace("lora_A", "lora_down").replace("lora_B", "lora_up")] = tensor.float()
    with translate_load_errors(file, MISMATCH_FIX):
        targets = _locate_layers(pipeline, {name: _compute_delta(parts).shape for name, parts in layers.items()})
        if missing := [name for name in layers if name not in targets]:
            raise InputError(f"{file}: the layer {missing[0]} is not in this model. {MISMATCH_FIX}")
        originals = [(weights, weights.to("cpu", copy=True)) for entries in targets.values() for weights, _ in entries]

        def restore_weights() -> None:
            for weights, original in originals:
                weights.data.copy_(original)

        try:
            for name, parts in layers.items():
                order = torch.cat([rows for _, rows in targets[name]]).argsort()
                original = torch.cat([weights.cpu().float() for weights, _ in targets[name]])[order]
                merged = _merge_layer(original, parts, scale)
                for weights, rows in targets[name]:
                    weights.copy_(merged[rows])
        except RuntimeError:
            restore_weights()
            raise
    return restore_weights


def _compute_delta(parts: _Parts) -> Tensor:
    """Compute a layer's additive change of the weights, shape (outputs, inputs, *kernel) or flattened to two axes."""
    ranks = []

    def multiply_factors(left: str, right: str, core: str) -> Tensor:
        ranks.append(len(parts[right]))
        if core in parts:  # a Tucker decomposition of a convolution
            outer = parts[left].flatten(1).T if core == "lora_mid" else parts[left]
            return torch.einsum("ij...,ip,jr->pr...", parts[core], outer, parts[right].flatten(1))
        return (parts[left].flatten(1) @ parts[right].flatten(1)).unflatten(1, parts[right].shape[1:])

    if "hada_w1_a" in parts:
        first, second = (multiply_factors(f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in (1, 2))
        delta = first * second
    elif "lora_up" in parts:
        delta = multiply_factors("lora_up", "lora_down", "lora_mid")
    else:
        first, second = (
            parts[name] if name in parts else multiply_factors(f"{name}_a", f"{name}_b", f"lokr_t{name[-1]}")
            for name in ("lokr_w1", "lokr_w2")
        )
        delta = torch.kron(first.contiguous(), second.flatten(1).contiguous())
    # A LoKr without a low-rank factor ignores its alpha.
    return delta * (float(parts["alpha"]) / ranks[-1] if ranks and "alpha" in parts else 1)


def _merge_layer(original: Tensor, parts: _Parts, scale: float) -> Tensor:
    merged = original + _compute_delta(parts).reshape(original.shape)
    if (magnitude := parts.get("dora_scale", parts.get("magnitude"))) is not None:
        axis = int(magnitude.ndim > 1 and len(magnitude) == 1)  # each input has a magnitude, or each output
        norms = torch.linalg.vector_norm(merged, dim=[n for n in range(merged.ndim) if n != axis], keepdim=True)
        merged *= magnitude.reshape(norms.shape) / (norms + torch.finfo().eps)
    return original.lerp(merged, scale)


def _locate_layers(pipeline: Any, shapes: dict[str, torch.Size]) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """Map each layer name to the weights that it changes, each with its rows in that layer, which may be fused.

    Trainers name layers in many ways, which diffusers converts for a LoRA only. So this converts a LoRA of rank 1 with
    the same names, whose values are the index of each layer and of each row.
    """
    marker: _Parts = {}
    for index, (name, shape) in enumerate(shapes.items()):
        down, up = torch.full((1, math.prod(shape[1:])), float(index)), torch.arange(float(shape[0]))[:, None]
        if name.startswith("lora_"):
            marker |= {
                f"{name}.lora_down.weight": down,
                f"{name}.lora_up.weight": up,
                f"{name}.alpha": torch.tensor(1.0),
            }
        else:
            marker |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    if hasattr(pipeline, "lora_state_dict"):
        unet_config = getattr(getattr(pipeline, "unet", None), "config", None)
        converted = pipeline.lora_state_dict(marker, unet_config=unet_config)
        marker = converted[0] if isinstance(converted, tuple) else converted
    # The converted names are those of diffusers' former LoRA format.
    legacy = {key: value for key, value in marker.items() if not re.search(r"lora_[AB]", key)}
    text = {key: legacy.pop(key) for key in list(legacy) if key.startswith("text_encoder")}
    marker |= convert_unet_state_dict_to_peft(legacy)
    marker |= convert_state_dict_to_peft(text, StateDictType.DIFFUSERS_OLD)
    layers = {
        f"{component_name}.{name}".replace(".text_model.", "."): layer
        for component_name, component in pipeline.components.items()
        if isinstance(component, torch.nn.Module)
        for name, layer in component.named_modules()
    }
    names, targets = list(shapes), defaultdict(list)
    for key, down in marker.items():
        if (path := key.removesuffix(".lora_A.weight")) != key and (
            layer := layers.get(path.replace(".text_model.", "."))
        ):
            targets[names[int(down.max())]].append((layer.weight, marker[f"{path}.lora_B.weight"].flatten().long()))
    return dict(targets)
