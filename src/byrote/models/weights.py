"""Access to a module's weights that works if they are offloaded or quantized, and changes nothing."""

from collections.abc import Iterator

import torch
from torch import Tensor

from byrote.errors import InputError


def iterate_weights(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the values of each parameter, from wherever accelerate has offloaded it to."""
    for name, weights in module.named_parameters():
        yield name, _read_offloaded(module, name) if weights.is_meta else weights


def _read_offloaded(module: torch.nn.Module, name: str) -> Tensor:
    owner_name, _, parameter_name = name.rpartition(".")
    outer_hook = getattr(module.get_submodule(owner_name), "_hf_hook", None)
    for hook in getattr(outer_hook, "hooks", [outer_hook]):
        if getattr(hook, "weights_map", None) is not None:
            return hook.weights_map[parameter_name]
    raise InputError(f"The weights {name} are neither loaded nor offloaded by accelerate. Load the whole model.")


def list_plain_tensors(tensor: Tensor) -> list[Tensor]:
    """List the tensors that store `tensor`: itself, or the integers and scales of a quantized subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.detach()]
    return [plain for name in tensor.__tensor_flatten__()[0] for plain in list_plain_tensors(getattr(tensor, name))]
