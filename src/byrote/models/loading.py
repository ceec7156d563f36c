"""Loading of pipelines from the Hub, a directory or a single file. Nothing is unpickled, and no remote code is run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import SingleFileComponentError
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from byrote.errors import InputError
from byrote.models.families import find_family
from byrote.models.pipelines import get_network_name
from byrote.runtime.hub import is_hub_id, limit_hub_timeout

# The first pattern that is a substring of a tensor name determines the pipeline class of a single file.
_ARCHITECTURE_KEY_PATTERNS = {
    "double_blocks.": "FluxPipeline",
    "joint_blocks.": "StableDiffusion3Pipeline",
    "conditioner.embedders.1.": "StableDiffusionXLPipeline",
    "diffusion_model.input_blocks.": "StableDiffusionPipeline",
}


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Suppress the libraries' progress bars, and their advice to install torchvision, which byrote does not need."""
    logging_modules = (diffusers.utils.logging, transformers.utils.logging)
    enabled_modules = [module for module in logging_modules if module.is_progress_bar_enabled()]
    for module in enabled_modules:
        module.disable_progress_bar()
    try:
        with suppress_warnings("transformers.utils.import_utils"):
            yield
    finally:
        for module in enabled_modules:
            module.enable_progress_bar()


@contextmanager
def translate_load_errors(source: object, fix: str) -> Iterator[None]:
    """Convert the libraries' exceptions to an InputError that names `source`, the truncated cause and `fix`."""
    limit_hub_timeout()
    try:
        with suppress_library_output():
            yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError, SingleFileComponentError) as error:
        cause = " ".join(str(error).split())[:240]
        raise InputError(f"{source} cannot be loaded ({cause}). {fix}") from error


def load_pipeline(
    model: str, base: str | None, device: torch.device, dtype: torch.dtype | None, variant: str | None
) -> Any:
    """Load a frozen pipeline for `device` on the host. `base` gives a single file's configuration and missing parts."""
    if Path(model).is_file():
        pipeline = _load_single_file(Path(model), base, device, dtype, variant)
    elif base:
        raise InputError(f"base applies only to a single file, which {model} is not. Omit base.")
    else:
        pipeline = _load_pretrained(model, device, dtype, variant)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.requires_grad_(False).eval()
    return pipeline


def place_pipeline(pipeline: Any, device: torch.device, offload: str | None) -> None:
    """Move `pipeline` to `device`, or install the hooks that move its components or layers there on demand."""
    if offload not in (None, "model", "sequential"):
        raise InputError(f"offload must be model or sequential, got {offload!r}.")
    if offload is None or device.type == "cpu":
        pipeline.to(device)
    else:
        getattr(pipeline, f"enable_{offload}_cpu_offload")(device=device)


@contextmanager
def suspend_offloading(pipeline: Any, device: torch.device, offload: str | None) -> Iterator[None]:
    """Keep the weights on the host without hooks, so that they can be changed in place."""
    if offload:
        pipeline.remove_all_hooks()
    try:
        yield
    finally:
        if offload:
            place_pipeline(pipeline, device, offload)


def _read_class_name(model: str) -> str:
    if Path(model).is_dir() and not (Path(model) / "model_index.json").is_file():
        raise InputError(f"{model} has no model_index.json. Specify the directory that a pipeline was saved to.")
    if not (Path(model).is_dir() or is_hub_id(model)):
        raise InputError(f"There is no file or directory {model}. Check the path, or use a Hub ID such as owner/name.")
    with translate_load_errors(model, "Check the path or the Hub ID, and that you are online and have access."):
        # When offline, diffusers' own download would retry for 30 seconds.
        directory = model if Path(model).is_dir() else snapshot_download(model, allow_patterns="model_index.json")
        return str(diffusers.DiffusionPipeline.load_config(directory)["_class_name"])


def _get_load_options(
    class_name: str, source: object, device: torch.device, dtype: torch.dtype | None
) -> dict[str, Any]:
    gpu_dtype = find_family([class_name], str(source)).gpu_dtype
    options: dict[str, Any] = {"dtype": dtype or (torch.float32 if device.type == "cpu" else gpu_dtype)}
    if class_name == "StableDiffusionPipeline":
        options |= {"safety_checker": None, "requires_safety_checker": False}
    return options


def _load_pretrained(model: str, device: torch.device, dtype: torch.dtype | None, variant: str | None) -> Any:
    class_name = _read_class_name(model)
    options = _get_load_options(class_name, model, device, dtype)
    # diffusers warns about the configuration and the class of an AutoencoderTiny, although it supports one.
    with (
        suppress_warnings("diffusers.configuration_utils"),
        suppress_warnings("diffusers.pipelines.pipeline_utils"),
        translate_load_errors(
            model, "All of its components must be present, as safetensors. For *.fp16.* files, pass --variant fp16."
        ),
    ):
        return getattr(diffusers, class_name).from_pretrained(model, use_safetensors=True, variant=variant, **options)


def _load_single_file(
    file: Path, base: str | None, device: torch.device, dtype: torch.dtype | None, variant: str | None
) -> Any:
    keys, metadata = read_header(file)
    if any("lora" in key for key in keys):
        raise InputError(f"{file} is a LoRA. Pass its base model as the model, and this file as --lora.")
    matches = (name for pattern, name in _ARCHITECTURE_KEY_PATTERNS.items() if any(pattern in key for key in keys))
    class_name = _read_class_name(base) if base else next(matches, "")
    has_vae = any(key.startswith("first_stage_model.") for key in keys)
    fix = "Pass the pipeline that it was trained from as --base."
    with translate_load_errors(file, f"Check that it was trained from {base}." if base else fix):
        if base and not (
            has_vae and class_name.startswith("StableDiffusion") and class_name != "StableDiffusion3Pipeline"
        ):
            pipeline = _load_pretrained(base, device, dtype, variant)
            network_name = get_network_name(pipeline)
            base_network = getattr(pipeline, network_name)
            if not hasattr(base_network, "from_single_file"):
                raise InputError(
                    f"{file}: diffusers cannot load a {class_name} from a single file. Save the complete pipeline."
                )
            network = base_network.from_single_file(
                str(file), config=base, subfolder=network_name, dtype=base_network.dtype
            )
            pipeline.register_modules(**{network_name: network})
        elif class_name:
            options = _get_load_options(class_name, file, device, dtype)
            pipeline = getattr(diffusers, class_name).from_single_file(str(file), config=base, **options)
        else:
            raise InputError(f"{file} is not a complete model of a supported family. {fix}")
    # diffusers ignores both of the markers by which a file declares v-prediction.
    if "v_pred" in keys or metadata.get("modelspec.prediction_type") == "v":
        overrides = {"prediction_type": "v_prediction"} | ({"rescale_betas_zero_snr": True} if "ztsnr" in keys else {})
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(
            pipeline.scheduler.config, clip_sample=False, **overrides
        )
    return pipeline


def read_header(file: Path) -> tuple[list[str], dict[str, str]]:
    """Read the tensor names and the metadata of a safetensors file. A truncated file raises InputError."""
    if file.suffix.lower() != ".safetensors":
        raise InputError(f"{file} is not a safetensors file, and byrote never unpickles. Convert it to safetensors.")
    with translate_load_errors(file, "It may be partially written."), safe_open(file, "pt") as tensors:
        return tensors.keys(), tensors.metadata() or {}


def load_component(component: Any, directory: Path) -> None:
    """Load the weights that `save_pretrained` wrote to `directory` into a pipeline component, in place."""
    # An EMA model's configuration also contains its decay, about which diffusers would warn at each checkpoint.
    with (
        translate_load_errors(directory, "Check that it was trained from this base model."),
        suppress_warnings("diffusers.configuration_utils"),
    ):
        saved_component, loading_info = type(component).from_pretrained(
            directory, dtype=component.dtype, use_safetensors=True, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"the tensor {min(loading_info['missing_keys'])} is missing")
        component.load_state_dict(saved_component.state_dict())


@contextmanager
def suppress_warnings(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    original_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(original_level)
