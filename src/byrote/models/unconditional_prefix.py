"""Caching of the UNet layers before the first cross-attention, whose outputs depend only on z and t."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn


class _CachedLayer(nn.Module):
    """Runs `layer` on the first row of its first input batch, and broadcasts that output from then on."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.cached_output: Tensor | None = None

    def forward(self, x: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        if self.cached_output is None:
            with torch.no_grad():
                self.cached_output = self.layer(x[:1], *(tensor[:1] for tensor in args), **kwargs)
        return self.cached_output.expand(len(x), *self.cached_output.shape[1:])


def cache_unconditional_prefix(unet: Any) -> Any:
    """Return a shallow copy of `unet` that shares its weights and runs the prefix once. `unet` is not modified."""
    config = unet.config
    # In any other configuration, the prompt enters through the time embedding or at an unknown layer.
    has_standard_blocks = {*config.down_block_types} <= {"DownBlock2D", "CrossAttnDownBlock2D"}
    if (
        has_standard_blocks
        and not config.only_cross_attention
        and type(unet) is UNet2DConditionModel
        and not (config.addition_embed_type or config.dual_cross_attention)
    ):
        for path in list(_iterate_prefix_paths(unet)):
            unet = _wrap_submodule(unet, path.split("."))
    return unet


def _iterate_prefix_paths(unet: Any) -> Iterator[str]:
    for block_index, block in enumerate(unet.down_blocks):
        if hasattr(block, "attentions"):
            yield f"down_blocks.{block_index}.resnets.0"
            yield f"down_blocks.{block_index}.attentions.0.transformer_blocks.0.attn1"
            return
        yield from (f"down_blocks.{block_index}.resnets.{index}" for index in range(len(block.resnets)))


def _wrap_submodule(module: Any, path: list[str]) -> nn.Module:
    if not path:
        return _CachedLayer(module)
    shallow_copy = copy.copy(module)
    shallow_copy._modules = module._modules | {path[0]: _wrap_submodule(module._modules[path[0]], path[1:])}
    return shallow_copy
