"""The generic adapter: a pipeline's own `__call__` encodes the text, calls the network and decodes the latents."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser, NetworkDenoiser
from byrote.diffusion.denoiser import select_rows
from byrote.errors import InputError
from byrote.models.interception import (
    InterruptError,
    call_until_interrupted,
    copy_pipeline,
    intercept_method,
    offload_components,
    raise_first_argument,
)
from byrote.models.pipelines import PipelineDenoiser, encode_deterministically, lock_text_encoding
from byrote.models.weight_hashes import compute_text_fingerprint
from byrote.runtime.lru import LruCache

_MAX_PROMPT_BYTES = 2**14  # more than any text encoder reads
_CACHED_ENCODING_COUNT = 4
_Handlers = dict[str, Callable[..., Any]]


class SelfDrivenPipeline(PipelineDenoiser):
    """Its condition is the prompt's text, as bytes, so it has no gradients. `z` has the pipeline's own layout.

    A video model denoises a single frame, except in `generate_as_served` and `generate_frames`.
    """

    gpu_dtype = torch.bfloat16

    def __init__(self, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        self.distilled = bool(pipeline.config.get("is_distilled"))
        self._encodings = LruCache[str, Any](_CACHED_ENCODING_COUNT)
        super().__init__(pipeline, *args, **kwargs)
        self.token_limit = self.call_defaults.get("max_sequence_length")

    def _set_size(self, size: tuple[int, int] | None) -> None:
        # With its binning, a pipeline would generate at another size and resize the result.
        self._size_arguments = {"height": size[0], "width": size[1], "use_resolution_binning": False} if size else {}
        vars(self).pop("_vae_input_map", None)

        def report_latents(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            latents = prepare(*args, **kwargs)
            raise InterruptError(latents[0] if isinstance(latents, tuple) else latents)

        try:
            shape = self._call([""], {"generator": torch.Generator()}, {"prepare_latents": report_latents}).shape[1:]
        except ValueError as error:
            raise InputError(f"{type(self.pipeline).__name__} rejects its settings ({error})") from error
        self._set_shape(shape, shape[0] if len(shape) == 2 else math.prod(shape[1:]) // 4)
        channels, height, width = self.decode(torch.zeros(1, *shape)).shape[1:]
        self.picture_shape = channels, height, width

    def with_size(self, height: int, width: int) -> "SelfDrivenPipeline":
        resized = copy.copy(self)
        resized._set_size((height, width))
        return resized

    def encode_text(self, prompts: Sequence[str]) -> tuple[Condition, list[list[str]]]:
        rows = b"".join(text.encode()[:_MAX_PROMPT_BYTES].ljust(_MAX_PROMPT_BYTES, b"\0") for text in prompts)
        with lock_text_encoding(type(tokenizer := self.pipeline.tokenizer)):
            tokens = [tokenizer.tokenize(text) for text in prompts]
        return {"text": torch.frombuffer(bytearray(rows), dtype=torch.uint8).view(len(prompts), -1)}, tokens

    def null_condition(self, count: int) -> Condition:
        return self.encode_text([""] * count)[0]

    def output(self, z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
        # Z-Image's scale is 1 less than the usual one, and 0 disables guidance in every pipeline.
        return self._predict(z, t, 0.0, condition or self.null_condition(len(z)))

    def guided(self, scale: float) -> Denoiser:
        """Apply the pipeline's own guidance, with `scale` as its argument."""

        def run_guided(z: Tensor, t: Tensor, **condition: Tensor) -> Tensor:
            return self._predict(z, t, scale, condition or self.null_condition(len(z)))

        return NetworkDenoiser(run_guided, self.schedule, self.shape, self.objective, self.device)

    def _predict(self, z: Tensor, t: Tensor, guidance: float, condition: Condition) -> Tensor:
        outputs = torch.empty_like(z)

        def run_batch(step: Tensor, rows: list[int], batch: slice) -> None:
            prompts = _decode_prompts(select_rows(condition, rows[batch]))
            outputs[rows[batch]] = self._run_steps(z[rows[batch]], step[None], prompts, guidance).to(outputs)

        for step in t.unique():  # a pipeline takes one timestep per call
            rows = (t == step).nonzero()[:, 0].tolist()
            self._network_batcher(partial(run_batch, step, rows), len(rows))
        return outputs

    def _run_steps(self, z: Tensor, t: Tensor, prompts: list[str], guidance: float, **components: Any) -> Tensor:
        """Start the pipeline from `z`. With one step `t`, return the network's output, and with none, the images."""
        scheduler = self._build_scheduler()

        def set_timesteps(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            scheduler.timesteps = self._convert_to_timesteps(t.to(self.device))

        def substitute_latents(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            latents = prepare(*args, **kwargs)
            return (z.to(latents[0]), *latents[1:]) if isinstance(latents, tuple) else z.to(latents)

        intercept_method(scheduler, "set_timesteps", set_timesteps)
        intercept_method(scheduler, "step", raise_first_argument)
        vars(scheduler)["scale_model_input"] = lambda latents, *_: latents
        arguments = {"num_inference_steps": 2, self._guidance_name: guidance, "generator": torch.Generator()}
        return self._call(
            prompts, arguments, {"prepare_latents": substitute_latents}, scheduler=scheduler, **components
        )

    def _run_generation(self, condition: Condition, settings: dict[str, Any]) -> Tensor:
        frame_count = self.frames or self.call_defaults.get("num_frames")
        output = self._call(_decode_prompts(condition), settings | {"num_frames": frame_count}, {})
        offload_components(self.pipeline)
        return _convert_to_frames(output).cpu()

    def decode(self, latents: Tensor) -> Tensor:
        return _convert_to_frames(self._run_decoding(latents))[:, 0]

    def _run_decoding(self, latents: Tensor, **components: Any) -> Tensor:
        offload_components(self.pipeline)
        return self._run_steps(latents, torch.zeros(0, dtype=torch.long), [""] * len(latents), 0.0, **components)

    @cached_property
    def _vae_input_map(self) -> tuple[Tensor, Tensor, Tensor]:
        """Measure `offset`, `scale` and `source` such that the VAE decodes offset + scale * z.flatten()[source].

        Pipelines only unpack and normalize the latents. Each bit of `source` takes one probe, to be exact in bfloat16.
        """
        vae = copy.copy(self.pipeline.vae)
        intercept_method(vae, "decode", raise_first_argument)
        indices = torch.arange(math.prod(self.shape))

        def probe(values: Tensor) -> Tensor:
            return self._run_decoding(values.float().view(1, *self.shape), vae=vae)[0].float()

        offset = probe(0 * indices)
        scale = (probe(0 * indices + 16) - offset) / 16
        bits = (
            ((probe(indices >> bit & 1) - offset) / scale > 0.5).long() << bit
            for bit in range(len(indices).bit_length())
        )
        return offset, scale, torch.stack([*bits]).sum(0)

    @torch.no_grad()
    def encode(self, pictures: Tensor) -> Tensor:
        vae, (offset, scale, source) = self.pipeline.vae, self._vae_input_map
        images = (pictures[:, :, None] if offset.ndim == 4 else pictures).to(self.device, vae.dtype)
        encoded = torch.cat(self._vae_batcher(lambda rows: encode_deterministically(vae, images[rows]), len(images)))
        return ((encoded.float() - offset) / scale).flatten(1)[:, source.flatten().argsort()].view(-1, *self.shape)

    def _call(self, prompts: list[str], arguments: dict[str, Any], handlers: _Handlers, **components: Any) -> Any:
        components = {"scheduler": self._build_scheduler(), "safety_checker": None, "watermark": None} | components
        pipeline = copy_pipeline(self.pipeline, **components)
        for name, handler in (handlers | {"encode_prompt": self._encode_cached}).items():
            if hasattr(pipeline, name):
                intercept_method(pipeline, name, handler)
        arguments = {"prompt": list(prompts), "output_type": "pt", "num_frames": 1} | self._size_arguments | arguments
        # Without a negative prompt, true_cfg_scale has no effect. Qwen-Image's model card passes a space.
        default_negative = (
            " " if self._guidance_name == "true_cfg_scale" and arguments.get(self._guidance_name) else None
        )
        if (negative := default_negative if self.negative_prompt is None else self.negative_prompt) is not None:
            arguments["negative_prompt"] = [negative] * len(prompts)
        with torch.no_grad():
            return call_until_interrupted(pipeline, self._select_accepted(arguments))

    def _encode_cached(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Encode a batch of prompts once for all of its steps, as long as the text encoders do not change."""
        key = repr([inspect.signature(encode).bind(*args, **kwargs).arguments, compute_text_fingerprint(self)])
        if (encoding := self._encodings.get(key)) is None:
            with lock_text_encoding(type(self.pipeline), type(self.pipeline.tokenizer)):
                offload_components(self.pipeline)
                self._encodings.put(key, encoding := encode(*args, **kwargs))
                offload_components(self.pipeline)
        return encoding


def _decode_prompts(condition: Condition) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in condition["text"].cpu().numpy()]


def _convert_to_frames(output: Tensor) -> Tensor:
    """Convert images or videos in [0, 1] to shape (count, frames, channels, height, width) in [-1, 1]."""
    return 2 * (output if output.ndim == 5 else output[:, None]).float() - 1
