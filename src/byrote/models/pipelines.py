"""Base classes that adapt a diffusers pipeline to the Denoiser interface."""

import copy
import inspect
import itertools
import logging
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser, Serving
from byrote.diffusion.denoiser import get_batch_size, select_rows
from byrote.diffusion.noise import derive_torch_seed
from byrote.errors import InputError
from byrote.models.deployment import Resolution, build_scheduler, parse_resolution
from byrote.models.interception import (
    InterruptError,
    bypass_step_cache,
    call_until_interrupted,
    copy_pipeline,
    intercept_method,
    offload_components,
)
from byrote.models.schedules import PREDICTION_TYPES, is_stochastic, read_scheduler
from byrote.models.weights import iterate_weights
from byrote.runtime.devices import AdaptiveBatcher
from byrote.runtime.hashes import hash_json

_ELEMENTS_PER_BATCH = {"cpu": 2**15, "cuda": 2**17}  # of z: 2 and 8 latents of Stable Diffusion 1
_PIPELINE_ARGUMENT_NAMES = {
    "encoder_hidden_states": "prompt_embeds",
    "encoder_attention_mask": "prompt_attention_mask",
    "text_embeds": "pooled_prompt_embeds",
    "pooled_projections": "pooled_prompt_embeds",
}
_TOKENIZER_LOCK = threading.Lock()


@contextmanager
def lock_text_encoding(*classes: type) -> Iterator[None]:
    """Serialize text encoding across threads, and drop this thread's log records from the modules of `classes`.

    A tokenizer is stateful, and the libraries' truncation warnings would print the truncated text.
    """
    thread_id = threading.get_ident()
    loggers = {logging.getLogger(base.__module__) for cls in classes for base in cls.__mro__}

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    with _TOKENIZER_LOCK:
        for logger in loggers:
            logger.addFilter(is_from_other_thread)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(is_from_other_thread)


def encode_deterministically(vae: Any, images: Tensor) -> Tensor:
    """Return the mode of the VAE's posterior. AutoencoderTiny and AutoencoderDC have none, only latents."""
    output = vae.encode(images)
    return output.latent_dist.mode() if "latent_dist" in output else output[0]


def get_network_name(pipeline: Any) -> str:
    return "transformer" if hasattr(pipeline, "transformer") else "unet"


class PipelineDenoiser(Denoiser):
    """A Denoiser that shares a pipeline's weights and never modifies it. Inputs and outputs are float32."""

    gpu_dtype = torch.float16
    conditional = True
    has_embeddings = False  # whether a condition can be optimized, and passed to the pipeline
    lora_scale: float | None = None  # only for the record: it is applied when an adapter is loaded
    _network_override: Any = None  # used instead of the pipeline's network

    def __init__(
        self,
        pipeline: Any,
        resolution: Resolution | None = None,
        prediction_type: str | None = None,
        scheduler: str | None = None,
        negative_prompt: str | None = None,
        frames: int | None = None,
    ) -> None:
        self.pipeline, self.negative_prompt, self.frames = pipeline, negative_prompt, frames
        self.network_name = get_network_name(pipeline)
        self._scheduler_description, self._prediction_type = scheduler, prediction_type
        self._dtype_cache: dict[torch.dtype, torch.dtype] = {}
        self._network_batcher, self._vae_batcher, self._pipeline_batcher = (AdaptiveBatcher() for _ in range(3))
        self.call_defaults = {
            name: parameter.default for name, parameter in inspect.signature(pipeline).parameters.items()
        }
        if negative_prompt is not None and ("negative_prompt" not in self.call_defaults or self.distilled):
            raise InputError(f"{type(pipeline).__name__} does not use a negative prompt. Omit negative_prompt.")
        if frames is not None and ("num_frames" not in self.call_defaults or frames < 1):
            raise InputError(f"frames must be positive, and applies only to a video model, got {frames}.")
        self._set_size(None if resolution is None else parse_resolution(resolution))
        own_scheduler = self._build_scheduler()
        is_clipped = own_scheduler.config.get("clip_sample") and hasattr(own_scheduler, "_get_variance")
        self.serving = Serving(
            steps=min(self.call_defaults["num_inference_steps"], self.schedule.steps),
            guidance=self.call_defaults.get(self._guidance_name, 1.0),
            stochastic=is_stochastic(own_scheduler),
            clip=own_scheduler.config.get("clip_sample_range", 1.0) if is_clipped else None,
        )

    @property
    def _guidance_name(self) -> str:
        """The pipeline's argument for the guidance scale. Qwen-Image's `guidance_scale` is for distilled weights."""
        return "true_cfg_scale" if self.call_defaults.get("guidance_scale", 1) is None else "guidance_scale"

    @property
    def vae_scale_factor(self) -> int:
        vae = getattr(self.pipeline, "vae", None)
        return 2 ** (len(vae.config.block_out_channels) - 1) if vae else 1

    def _build_scheduler(self) -> Any:
        return build_scheduler(self.pipeline.scheduler, self._scheduler_description, self._prediction_type)

    def _set_size(self, size: tuple[int, int] | None) -> None:
        """Set the attributes that depend on the image's (height, width). None selects the pipeline's default."""
        scale_factor, config = self.vae_scale_factor, self.network.config
        if size is None:
            if (sample_size := getattr(self.pipeline, "default_sample_size", None) or config.sample_size) is None:
                raise InputError("The model's configuration has no sample_size. Specify the resolution.")
            height, width = (sample_size, sample_size) if isinstance(sample_size, int) else sample_size
        else:
            if any(side % (multiple := scale_factor * self._get_patch_size()) for side in size):
                raise InputError(
                    f"resolution must be a multiple of {multiple} for this model, got {size[1]} x {size[0]}."
                )
            height, width = (side // scale_factor for side in size)
        vae = getattr(self.pipeline, "vae", None)
        shape = vae.config.latent_channels if vae else config.in_channels, height, width
        self._set_shape(shape, height * width // self._get_patch_size() ** 2)
        self.picture_shape = (vae.config.out_channels if vae else shape[0], height * scale_factor, width * scale_factor)

    def _set_shape(self, shape: Sequence[int], token_count: int) -> None:
        if self._prediction_type not in (None, *PREDICTION_TYPES):
            raise InputError(
                f"prediction_type must be one of {', '.join(PREDICTION_TYPES)}, got {self._prediction_type!r}."
            )
        schedule, objective = read_scheduler(self._build_scheduler(), token_count, self._prediction_type)
        if objective != read_scheduler(self.pipeline.scheduler, token_count, self._prediction_type)[1]:
            raise InputError(f"The scheduler {self._scheduler_description!r} is for another objective. Choose another.")
        super().__init__(schedule, shape, objective, self.pipeline._execution_device)
        self.batch_size = max(_ELEMENTS_PER_BATCH.get(self.device.type, 2**15) // math.prod(shape), 1)

    def with_size(self, height: int, width: int) -> Self:
        """Return a copy for images of `height` x `width` pixels, rounded down to a size that the network accepts."""
        resized, multiple = copy.copy(self), self.vae_scale_factor * self._get_patch_size()
        resized._set_size((max(height // multiple, 1) * multiple, max(width // multiple, 1) * multiple))
        return resized

    def with_sequence_length(self, length: int) -> Self:
        """Return a copy that encodes prompts as the pipeline does with `max_sequence_length=length`."""
        changed = copy.copy(self)
        changed.call_defaults = self.call_defaults | {"max_sequence_length": length}
        return changed

    @property
    def network(self) -> Any:
        return self._network_override or getattr(self.pipeline, self.network_name)

    @property
    def _network_dtype(self) -> torch.dtype:
        """The network's dtype. Cached: diffusers traverses all modules for it, a tenth of a small network's pass."""
        if (storage_dtype := next(self.network.parameters()).dtype) not in self._dtype_cache:
            self._dtype_cache[storage_dtype] = self.network.dtype
        return self._dtype_cache[storage_dtype]

    def modules(self) -> dict[str, torch.nn.Module]:
        components = self.pipeline.components.items()
        prefixes = (self.network_name, "text_encoder")
        return {name: module for name, module in components if module is not None and name.startswith(prefixes)}

    def _get_patch_size(self) -> int:
        """Return the number that the latent's height and width must be multiples of."""
        config = self.network.config
        return config.get("patch_size") or 2 ** (len(config.block_out_channels) - 1)

    def forward(self, z: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        """Call the network as the pipeline does."""
        return self.network(z, timestep=timestep, **condition).sample

    def _convert_to_timesteps(self, t: Tensor) -> Tensor:
        return self.schedule.steps * self.schedule.at(t, t.float())[1] if self.objective == "flow" else t - 1

    def output(self, z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
        if condition is None and self.conditional:
            condition = self.null_condition(len(z))
        dtype = self._network_dtype
        timestep = self._convert_to_timesteps(t)
        cast_condition = {
            name: value.to(z.device, dtype if value.is_floating_point() else None)
            for name, value in (condition or {}).items()
        }

        def run_batch(rows: slice) -> Tensor:
            with bypass_step_cache(self.network):
                output = self.forward(z[rows].to(dtype), timestep[rows], select_rows(cast_condition, rows))
            return output[:, : self.shape[0]].to(z.dtype)  # drops learned variances

        # With gradients, the activations of every sub-batch would stay in memory, so the caller must reduce the batch.
        if torch.is_grad_enabled():
            return run_batch(slice(None))
        return torch.cat(self._network_batcher(run_batch, len(z)))

    def describe_generation(self) -> dict[str, Any]:
        scheduler, (_, height, width) = self._build_scheduler(), self.picture_shape or (0, 0, 0)
        config = {key: repr(value) for key, value in sorted(scheduler.config.items()) if not key.startswith("_")}
        options = {"negative_prompt": self.negative_prompt, "frames": self.frames, "lora_scale": self.lora_scale}
        return {
            "scheduler": ",".join([type(scheduler).__name__, *(self._scheduler_description or "").split(",")[1:]]),
            "scheduler_hash": hash_json(config),
            "dtype": str(self._network_dtype).removeprefix("torch."),
            "width": width,
            "height": height,
            **{name: value for name, value in options.items() if value is not None},
        }

    def generate_as_served(
        self, condition: Condition | None, items: Sequence[int], seed: int, serving: Serving
    ) -> Tensor:
        """Generate images. Of a video, each item gives one frame, in turn, so that the images are independent."""
        frames = self.generate_frames(condition, items, seed, serving)
        return frames[range(len(items)), [item % frames.shape[1] for item in items]]

    @torch.no_grad()
    def generate_frames(self, condition: Condition | None, items: Sequence[int], seed: int, serving: Serving) -> Tensor:
        """Generate with the pipeline's own call, shape (len(items), frames, *picture_shape). An image is one frame."""
        if condition is None and self.conditional:
            condition = self.null_condition(len(items))
        settings = {"num_inference_steps": serving.steps or self.schedule.steps, self._guidance_name: serving.guidance}

        def generate_batch(start: int, rows: slice) -> Tensor:
            rows = slice(start + rows.start, start + rows.stop)
            generators = [torch.Generator().manual_seed(derive_torch_seed(seed, item)) for item in items[rows]]
            return self._run_generation(select_rows(condition or {}, rows), settings | {"generator": generators})

        batches = []
        for start in range(0, len(items), self.batch_size):
            batches += self._pipeline_batcher(partial(generate_batch, start), min(self.batch_size, len(items) - start))
        return torch.cat(batches)

    def _run_generation(self, condition: Condition, settings: dict[str, Any]) -> Tensor:
        """Stop after the scheduler's last step, since `decode` avoids float16's overflow and the safety checker."""
        scheduler, step_numbers = self._build_scheduler(), itertools.count(1)

        def stop_at_last_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            if next(step_numbers) == len(scheduler.timesteps):
                raise InterruptError(output[0])
            return output

        intercept_method(scheduler, "step", stop_at_last_step)
        _, height, width = self.picture_shape or (0, 0, 0)
        row_count = len(settings["generator"])
        arguments = settings | {"height": height, "width": width, "batch_size": row_count}
        arguments |= {"use_resolution_binning": False, **self._make_prompt_arguments(condition)}
        latents = call_until_interrupted(
            copy_pipeline(self.pipeline, scheduler=scheduler), self._select_accepted(arguments)
        )
        return self.decode_in_batches(self._unpack_latents(latents)[:row_count].float())[:, None]

    def _select_accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self.call_defaults}

    def _make_prompt_arguments(self, condition: Condition) -> dict[str, Any]:
        return {name: value.tolist() for name, value in condition.items()}

    def _unpack_latents(self, latents: Tensor) -> Tensor:
        return latents

    @cached_property
    def _vae(self) -> Any:
        """The pipeline's VAE, or a float32 copy of a float16 one, because SDXL's overflows in float16."""
        vae = self.pipeline.vae
        if vae.dtype != torch.float16:
            return vae
        # deepcopy would also copy the offload hooks, and through them the network.
        with torch.random.fork_rng(devices=[]):
            upcast = type(vae).from_config(vae.config).requires_grad_(False).eval()
        upcast.load_state_dict(dict(vae.named_buffers()) | dict(iterate_weights(vae)), strict=False)
        vars(upcast).update({name: value for name, value in vars(vae).items() if name.startswith(("use_", "tile_"))})
        return upcast.to(self.device)

    def _get_latent_normalization(self) -> tuple[Tensor, Tensor]:
        """Return `offset` and `scale` such that the VAE's latent is offset + scale * x."""
        config = self._vae.config
        offset = config.get("latents_mean") or config.get("shift_factor") or 0.0
        std = config.get("latents_std") or 1.0
        offset, std = (torch.tensor(values, device=self.device).reshape(-1, 1, 1) for values in (offset, std))
        return offset, std / config.scaling_factor

    def encode(self, pictures: Tensor) -> Tensor:
        offload_components(self.pipeline)
        offset, scale = self._get_latent_normalization()
        images = pictures.to(self.device, self._vae.dtype)
        batches = self._vae_batcher(lambda rows: encode_deterministically(self._vae, images[rows]), len(images))
        return (torch.cat(batches).float() - offset) / scale

    def decode(self, latents: Tensor) -> Tensor:
        """Decode without the safety checker and the watermark, either of which would corrupt an audit."""
        offload_components(self.pipeline)
        offset, scale = self._get_latent_normalization()
        vae_latents = (offset + scale * latents.to(self.device)).to(self._vae.dtype)
        batches = self._vae_batcher(lambda rows: self._vae.decode(vae_latents[rows]).sample, len(vae_latents))
        return torch.cat(batches).float()


class TextPipelineDenoiser(PipelineDenoiser):
    has_embeddings = True

    @property
    def token_limit(self) -> int:  # type: ignore[override]
        # Of several text encoders, the first has the lowest token limit. T5 has none, so the pipeline sets one.
        is_clip = type(self._tokenizer).__name__.startswith("CLIP")
        max_length = self._tokenizer.model_max_length if is_clip else self._sequence_length
        return max_length - self._tokenizer.num_special_tokens_to_add()

    @property
    def _sequence_length(self) -> int:
        return self.call_defaults["max_sequence_length"]

    @property
    def _tokenizer(self) -> Any:
        return self.pipeline.tokenizer or self.pipeline.tokenizer_2

    @abstractmethod
    def embed(self, prompts: list[str]) -> Condition:
        """Embed `prompts` as a condition whose keys are argument names of the network."""

    @torch.no_grad()
    def encode_text(self, prompts: Sequence[str]) -> tuple[Condition, list[list[str]]]:
        with lock_text_encoding(type(self.pipeline), type(self._tokenizer)):
            token_ids = self._tokenizer(list(prompts), add_special_tokens=False).input_ids
            offload_components(self.pipeline)
            condition = self.embed(list(prompts))
            offload_components(self.pipeline)
            return condition, [self._tokenizer.convert_ids_to_tokens(ids) for ids in token_ids]

    def null_condition(self, count: int) -> Condition:
        return {name: value.expand(count, *value.shape[1:]) for name, value in self.encode_text([""])[0].items()}

    def _make_prompt_arguments(self, condition: Condition) -> dict[str, Any]:
        """Pass the negative prompt as embeddings too, since threads cannot share the pipeline's tokenizer."""
        arguments = self.convert_for_pipeline({name: value.to(self.device) for name, value in condition.items()})
        if self.distilled:
            return arguments
        row_count = get_batch_size(condition)
        negative = (
            self.null_condition(1) if self.negative_prompt is None else self.encode_text([self.negative_prompt])[0]
        )
        rows = self.convert_for_pipeline(select_rows(negative, [0] * row_count))
        return arguments | {"negative_prompt": None} | {f"negative_{name}": value for name, value in rows.items()}

    def convert_for_pipeline(self, condition: Condition) -> Condition:
        return {
            _PIPELINE_ARGUMENT_NAMES[name]: value.to(self._network_dtype) if value.is_floating_point() else value
            for name, value in condition.items()
        }
