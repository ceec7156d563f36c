"""`byrote.load`: conversion of any supported model source to a Denoiser."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from byrote.diffusion import Denoiser
from byrote.errors import InputError
from byrote.models.deployment import Deployment, Offload, Resolution
from byrote.models.testbed import Testbed, resolve_model_name
from byrote.models.transformer import Transformer
from byrote.runtime.devices import get_default_device
from byrote.runtime.memory import reuse_freed_memory
from byrote.runtime.plugins import hash_module, import_function, is_function_reference

_DTYPES = {
    "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16,
    "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16,
}  # fmt: skip


def load(
    model: Any,
    *,
    lora: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    resolution: Resolution | None = None,
    prediction_type: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    batch_size: int | None = None,
    scheduler: str | None = None,
    negative_prompt: str | None = None,
    frames: int | None = None,
    lora_scale: float | None = None,
    offload: Offload | None = None,
    variant: str | None = None,
) -> Denoiser:
    """Load a model as a Denoiser.

    Weights must be safetensors: nothing is unpickled, and no remote code is run. A pipeline or Denoiser that is passed
    in is not modified, so `lora`, `base`, `device`, `dtype`, `lora_scale`, `offload` and `variant` do not apply to
    it, or to a `module:function`.

    Args:
        model: A Hugging Face Hub ID, a pipeline directory, a single `.safetensors` file (a diffusers model or a lab
            checkpoint), `"testbed"`, a diffusers pipeline, a Denoiser, or the `"module:function"` of a function that
            takes no arguments and returns a pipeline or a Denoiser.
        lora: A LoRA, DoRA, LoHa, LoKr or textual inversion to apply: a file, a directory or a Hub ID.
        base: For a single file, the pipeline that it was trained from. It supplies the configuration and the
            components that the file lacks.
        resolution: Image size in pixels: one side, "WIDTHxHEIGHT" or (width, height). Defaults to the pipeline's own.
        prediction_type: `"epsilon"`, `"v_prediction"` or `"sample"`. Defaults to the scheduler's own.
        device: Device to load the weights on. Defaults to CUDA if a GPU is available, and to the CPU otherwise.
        dtype: Data type of the weights. Defaults to float32 on a CPU, and to half precision on a GPU, except for DDPM
            and DDIM pipelines.
        batch_size: Items per forward pass. The default depends on the device and on the sample shape.
        scheduler: A diffusers scheduler to use instead, such as "DPMSolverMultistep,use_karras_sigmas=true".
        negative_prompt: The negative prompt of every generation.
        frames: Number of frames that a video model generates.
        lora_scale: Strength of the adapter. Defaults to 1.
        offload: "model" keeps one component on the GPU at a time, and "sequential" one layer.
        variant: Variant of the weight files, such as "fp16".

    Returns:
        A Denoiser. If it wraps a diffusers pipeline, that is its `pipeline` attribute.

    Raises:
        InputError: If the model or the LoRA is missing, incomplete or unsupported, the device is unavailable, or an
            argument is invalid or does not apply to `model`.

    Example:
        >>> import byrote
        >>> denoiser = byrote.load("testbed", device="cpu")
        >>> denoiser.shape, denoiser.picture_shape
        ((4, 8, 8), (1, 32, 32))
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {batch_size}.")
    if isinstance(dtype, str):
        if dtype.lower() not in _DTYPES:
            raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}.")
        dtype = _DTYPES[dtype.lower()]
    source = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else None  # noqa: PTH111 (Path drops ./)
    try:
        target_device = torch.empty(0, device=device or get_default_device()).device
    except (RuntimeError, AssertionError) as error:  # torch raises AssertionError if it was built without CUDA
        raise InputError(
            f"device {device!r} cannot be used on this machine. Specify an available one, such as cpu or cuda:0."
        ) from error
    reuse_freed_memory()
    source = source and resolve_model_name(source)
    options: dict[str, object] = {"lora": lora, "base": base, "device": device, "dtype": dtype}
    options |= {"offload": offload, "variant": variant, "lora_scale": lora_scale}
    code_hash = ""
    if source and not Path(source).exists() and is_function_reference(source):
        with import_function(source) as build_model:
            model = build_model()
            code_hash = hash_module(build_model)
        source = None
    elif source and Transformer.is_checkpoint(Path(source)):
        model = Transformer.load(source, target_device)
        source = options["device"] = None
    if isinstance(model, Denoiser):
        options |= {"resolution": resolution, "prediction_type": prediction_type, "scheduler": scheduler}
        options |= {"negative_prompt": negative_prompt, "frames": frames}
    if not source and (inapplicable := [name for name, value in options.items() if value is not None]):
        raise InputError(
            f"{inapplicable[0]} cannot be applied to a {type(model).__name__} that is already instantiated. Omit it."
        )
    if isinstance(model, Denoiser):
        return _override_attributes(model, batch_size=batch_size, code_hash=code_hash)

    from byrote.models.families import find_family  # diffusers takes seconds to import
    from byrote.models.loading import load_pipeline, place_pipeline

    pipeline = model
    if source:
        pipeline = load_pipeline(
            source, resolve_model_name(os.fspath(base)) if base else None, target_device, dtype, variant
        )
        if lora is not None:
            from byrote.models.adapters import AdapterLoader, find_adapter

            AdapterLoader(pipeline, lora_scale).apply(find_adapter(os.fspath(lora)))
        elif lora_scale is not None:
            raise InputError("lora_scale has no effect without lora. Pass the LoRA too.")
        place_pipeline(pipeline, target_device, offload)
    family = find_family([cls.__name__ for cls in type(pipeline).__mro__], source or "The model")
    denoiser = family(pipeline, resolution, prediction_type, scheduler, negative_prompt, frames)
    denoiser.lora_scale = lora_scale
    if testbed := Testbed.from_denoiser(denoiser):
        denoiser.serving = testbed.serving
    return _override_attributes(denoiser, batch_size=batch_size, code_hash=code_hash)


def defer_load(
    model: Any,
    lora: str | os.PathLike[str] | None,
    base: str | os.PathLike[str] | None,
    resolution: Resolution | None,
    prediction_type: str | None,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    batch_size: int | None,
    deployment: Deployment,
) -> Callable[[], Denoiser]:
    """Bind the arguments of `load`, so that a command can validate its other inputs before the slow model load."""
    return partial(
        load, model, lora=lora, base=base, resolution=resolution, prediction_type=prediction_type, device=device,
        dtype=dtype, batch_size=batch_size, **deployment._asdict(),
    )  # fmt: skip


def _override_attributes(denoiser: Denoiser, **attributes: object) -> Denoiser:
    """Apply the non-empty `attributes` to a shallow copy, because the caller may own `denoiser`."""
    if overrides := {name: value for name, value in attributes.items() if value}:
        denoiser = copy.copy(denoiser)
        vars(denoiser).update(overrides)
    return denoiser
