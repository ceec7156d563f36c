"""Adapters that call a family's network directly. Any other pipeline gets the generic `SelfDrivenPipeline`.

Mitigation needs gradients with respect to prompt embeddings, and DDPM and DiT take no text.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser, NetworkDenoiser
from byrote.errors import InputError
from byrote.models.pipelines import PipelineDenoiser, TextPipelineDenoiser
from byrote.models.self_driven import SelfDrivenPipeline
from byrote.models.unconditional_prefix import cache_unconditional_prefix


class Ddpm(PipelineDenoiser):
    gpu_dtype = torch.float32
    conditional = False

    def encode(self, pictures: Tensor) -> Tensor:
        return pictures

    def decode(self, latents: Tensor) -> Tensor:
        return latents


class StableDiffusion(TextPipelineDenoiser):
    start_token = True

    def __init__(self, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        config = pipeline.unet.config
        if config.time_cond_proj_dim or config.in_channels != pipeline.vae.config.latent_channels:
            raise InputError(
                "byrote does not support consistency (LCM) or inpainting models. Use text-to-image weights."
            )
        super().__init__(pipeline, *args, **kwargs)

    def _get_patch_size(self) -> int:
        return 1

    def embed(self, prompts: list[str]) -> Condition:
        pipeline = copy.copy(self.pipeline)
        # maybe_convert_prompt expands multi-vector textual inversions, and sorts the added vocabulary once per word.
        if not any(token.endswith("_1") for token in pipeline.tokenizer.added_tokens_encoder):
            vars(pipeline)["maybe_convert_prompt"] = lambda prompts, tokenizer: prompts
        return {"encoder_hidden_states": pipeline.encode_prompt(prompts, self.device, 1, False)[0]}

    def specialize_to_point(self) -> Denoiser:
        specialized = copy.copy(self)
        specialized._network_override = cache_unconditional_prefix(self.network)
        return specialized


class StableDiffusionXl(StableDiffusion):
    def embed(self, prompts: list[str]) -> Condition:
        states, _, pooled, _ = self.pipeline.encode_prompt(
            prompts, None, self.device, do_classifier_free_guidance=False
        )
        return {"encoder_hidden_states": states, "text_embeds": pooled}

    def null_condition(self, count: int) -> Condition:
        """Return zeros instead of the encoded empty string, where the pipeline does so without a negative prompt."""
        condition = super().null_condition(count)
        if self.pipeline.config.force_zeros_for_empty_prompt:
            return {name: torch.zeros_like(value) for name, value in condition.items()}
        return condition

    def forward(self, z: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        image_size = [size * self.vae_scale_factor for size in z.shape[2:]]
        added_condition = {
            "text_embeds": condition["text_embeds"],
            "time_ids": z.new_tensor([*image_size, 0, 0, *image_size]).expand(len(z), -1),
        }
        return self.network(z, timestep, condition["encoder_hidden_states"], added_cond_kwargs=added_condition).sample


class StableDiffusion3(TextPipelineDenoiser):
    start_token = True
    gpu_dtype = torch.bfloat16

    def embed(self, prompts: list[str]) -> Condition:
        states, _, pooled, _ = self.pipeline.encode_prompt(
            prompts, None, None, self.device, 1, False, max_sequence_length=self._sequence_length
        )
        return {"encoder_hidden_states": states, "pooled_projections": pooled}


class Flux(TextPipelineDenoiser):
    """FLUX. Its weights are guidance-distilled, so the empty prompt is only a proxy for an unconditional branch."""

    distilled = True
    gpu_dtype = torch.bfloat16

    def _get_patch_size(self) -> int:
        return 2

    def embed(self, prompts: list[str]) -> Condition:
        states, pooled, _ = self.pipeline.encode_prompt(
            prompts, None, self.device, max_sequence_length=self._sequence_length
        )
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    def forward(self, z: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        pipeline = self.pipeline
        batch_size, _, height, width = z.shape
        states = condition["encoder_hidden_states"]
        guidance = condition.get("guidance", torch.full_like(timestep, self.call_defaults["guidance_scale"]))
        packed = self.network(
            pipeline._pack_latents(z.contiguous(), *z.shape),
            states,
            condition["pooled_projections"],
            timestep=timestep / 1000,
            img_ids=pipeline._prepare_latent_image_ids(batch_size, height // 2, width // 2, z.device, z.dtype),
            txt_ids=z.new_zeros(states.shape[1], 3),
            guidance=guidance if self.network.config.guidance_embeds else None,
        ).sample
        return pipeline._unpack_latents(packed, height, width, 1)

    def _unpack_latents(self, latents: Tensor) -> Tensor:
        return self.pipeline._unpack_latents(latents, *self.shape[1:], 1)

    def guided(self, scale: float) -> Denoiser:
        """Pass `scale` to the network as an input, with no unconditional forward pass."""

        def run_guided(z: Tensor, t: Tensor, **condition: Tensor) -> Tensor:
            return self.output(z, t, condition | {"guidance": z.new_full((len(z),), scale)})

        return NetworkDenoiser(run_guided, self.schedule, self.shape, self.objective, self.device)


class PixArt(TextPipelineDenoiser):
    def embed(self, prompts: list[str]) -> Condition:
        clean_caption = self.call_defaults["clean_caption"]  # encode_prompt's default differs from that of __call__
        states, mask, *_ = self.pipeline.encode_prompt(
            prompts, False, device=self.device, clean_caption=clean_caption, max_sequence_length=self._sequence_length
        )
        return {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    def forward(self, z: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        height, width = (size * self.vae_scale_factor for size in z.shape[2:])
        sizes = {"resolution": [height, width], "aspect_ratio": [height / width]}
        added_condition = {name: z.new_tensor(values).repeat(len(z), 1) for name, values in sizes.items()}
        return self.network(z, timestep=timestep, added_cond_kwargs=added_condition, **condition).sample


class Dit(PipelineDenoiser):
    def encode_text(self, prompts: Sequence[str]) -> tuple[Condition, list[list[str]]]:
        """Encode prompts that are class names or class indices."""
        class_count = self.network.config.num_embeds_ada_norm
        class_indices = {str(index): index for index in range(class_count)} | self.pipeline.labels
        if unknown := [prompt for prompt in prompts if prompt not in class_indices]:
            raise InputError(
                f"This model has no class {unknown[0]!r}. Use a class name, or an index from 0 to {class_count - 1}."
            )
        labels = torch.tensor([class_indices[prompt] for prompt in prompts], device=self.device)
        return {"class_labels": labels}, [[prompt] for prompt in prompts]

    def null_condition(self, count: int) -> Condition:
        """Return the index after the last class. The pipeline hard-codes 1000, which is correct only for ImageNet."""
        return {"class_labels": torch.full((count,), self.network.config.num_embeds_ada_norm, device=self.device)}


FAMILIES: dict[str, type[PipelineDenoiser]] = {
    "DDPMPipeline": Ddpm,
    "DDIMPipeline": Ddpm,
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXl,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "PixArtAlphaPipeline": PixArt,
    "PixArtSigmaPipeline": PixArt,
    "DiTPipeline": Dit,
}


def find_family(class_names: Sequence[str], source: str) -> type[PipelineDenoiser]:
    """Find the adapter for the first supported entry of `class_names`: a pipeline's class, then its base classes."""
    for name in class_names:
        if name in FAMILIES:
            return FAMILIES[name]
    if any(_generates_from_text(getattr(diffusers, name, None)) for name in class_names):
        return SelfDrivenPipeline
    raise InputError(
        f"{source} is a {class_names[0]}, which byrote does not support. It supports diffusers' text-to-image and "
        "text-to-video pipelines, DDPM, DDIM and DiT. Wrap any other model in a NetworkDenoiser."
    )


def _generates_from_text(pipeline_class: Any) -> bool:
    if not hasattr(pipeline_class, "prepare_latents"):
        return False
    arguments = inspect.signature(pipeline_class.__call__).parameters
    components = inspect.signature(pipeline_class.__init__).parameters
    needs_image = {"strength", "mask_image", "control_image", "image_embeds"} & {
        *arguments
    } or "controlnet" in components
    return {"prompt", "height"} <= {*arguments} and {"vae", "scheduler"} <= {*components} and not needs_image
