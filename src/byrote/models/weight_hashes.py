"""Hashes that identify a conditional model, so that a calibration is used only with the model it was computed for."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch

from byrote.diffusion import Denoiser
from byrote.models.checkpoints import hash_tensors
from byrote.models.weights import iterate_weights, list_plain_tensors
from byrote.runtime.hashes import hash_json

_FINGERPRINT_VALUES_PER_TENSOR = 16


def hash_model(denoiser: Denoiser) -> str:
    """Hash the model's weights, LoRA scales, noise schedule, sample shape and objective."""
    # Calibrations are stored, so the hash must not depend on the libraries' parameter names or their order.
    module_states = {
        name: [
            sorted(hash_tensors([weights]) for _, weights in iterate_weights(module)),
            sorted(_get_adapter_states(module)),
        ]
        for name, module in denoiser.modules().items()
    }
    sigmas = denoiser.schedule.sigma[:: max(denoiser.schedule.steps // 10, 1)].tolist()
    return hash_json([module_states, [f"{sigma:.3f}" for sigma in sigmas], denoiser.shape, denoiser.objective])


def compute_weight_fingerprint(denoiser: Denoiser) -> str:
    """Hash the first values of each weight tensor, which is fast enough to run on every request.

    Merging a LoRA changes every value of the tensors that it adapts, so it changes the fingerprint.
    """
    return _fingerprint_modules(denoiser.modules().values())


def compute_text_fingerprint(denoiser: Denoiser) -> str:
    return _fingerprint_modules(module for name, module in denoiser.modules().items() if name.startswith("text"))


def _fingerprint_modules(modules: Iterable[torch.nn.Module]) -> str:
    module_states = []
    for module in modules:
        tensors = [plain for _, weights in iterate_weights(module) for plain in list_plain_tensors(weights)]
        prefixes = [
            # The first index of the leading axes avoids copying a tensor that is not contiguous.
            tensor[(0,) * (tensor.ndim - 1)][:_FINGERPRINT_VALUES_PER_TENSOR]
            for tensor in tensors
            if tensor.ndim > 1
        ]
        runs = groupby(prefixes, lambda prefix: (prefix.dtype, prefix.device))
        module_states.append(
            [
                hash_tensors(torch.cat([*run]) for _, run in runs),
                sum(map(torch.numel, tensors)),
                _get_adapter_states(module),
            ]
        )
    return hash_json(module_states)


def _get_adapter_states(module: torch.nn.Module) -> list[Any]:
    """Return the state that peft stores outside the weights: each layer's scales and disabled and merged flags."""
    layers: list[Any] = [layer for layer in module.modules() if "scaling" in vars(layer) and hasattr(layer, "lora_A")]
    return [
        [[float(layer.scaling.get(name, 0)) for name in layer.active_adapters], layer.disable_adapters, layer.merged]
        for layer in layers
    ]
