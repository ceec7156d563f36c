"""The settings of a request to a pipeline, and its arguments once embeddings replace its prompts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import Tensor

from byrote.diffusion import Denoiser, Serving
from byrote.errors import InputError, StaleCalibrationError

if TYPE_CHECKING:
    from byrote.models.pipelines import PipelineDenoiser

# Pipeline arguments that change the conditioning without passing through the detector.
_UNSUPPORTED_ARGUMENTS = (
    "prompt_2", "prompt_3", "prompt_embeds", "pooled_prompt_embeds", "clip_skip",
    "cross_attention_kwargs", "joint_attention_kwargs",
)  # fmt: skip
_MAX_AREA_RATIO = 2  # between a request and the calibration


class RequestSettings(NamedTuple):
    """The settings that a mitigation is verified with. None stands for the calibrated model's value."""

    serving: Serving
    size: tuple[int, int] | None = None  # (height, width)
    sequence_length: int | None = None

    def adapt_text_encoding(self, denoiser: Denoiser) -> Denoiser:
        length = self.sequence_length
        return cast("PipelineDenoiser", denoiser).with_sequence_length(length) if length else denoiser

    def adapt_size(self, denoiser: Denoiser) -> Denoiser:
        return cast("PipelineDenoiser", denoiser).with_size(*self.size) if self.size else denoiser


def read_request(denoiser: "PipelineDenoiser", arguments: Mapping[str, Any]) -> RequestSettings:
    """Validate the keyword `arguments` of a call to `denoiser`'s pipeline, and return its settings."""
    if unsupported := [name for name in _UNSUPPORTED_ARGUMENTS if arguments.get(name) is not None]:
        raise InputError(
            f"Guard cannot screen a call with {unsupported[0]}, which bypasses the detector. Omit that argument."
        )
    _, calibrated_height, calibrated_width = denoiser.picture_shape or (0, 0, 0)
    height, width = arguments.get("height") or calibrated_height, arguments.get("width") or calibrated_width
    if not 1 / _MAX_AREA_RATIO <= height * width / (calibrated_height * calibrated_width) <= _MAX_AREA_RATIO:
        raise StaleCalibrationError(
            f"The calibration is for {calibrated_width} x {calibrated_height} pixels, and for any size of half to "
            f"twice that area, but width x height is {width} x {height}. Calibrate at a closer resolution, and pass "
            "the calibration and resolution to Guard."
        )
    defaults = denoiser.call_defaults
    effective = defaults | dict(arguments)
    default_length = defaults.get("max_sequence_length")
    return RequestSettings(
        denoiser.serving.with_overrides(effective["num_inference_steps"], effective.get("guidance_scale")),
        None if (height, width) == (calibrated_height, calibrated_width) else (height, width),
        effective["max_sequence_length"]
        if default_length not in (None, effective.get("max_sequence_length"))
        else None,
    )


def substitute_embeddings(arguments: Mapping[str, Any], embeddings: Mapping[str, Tensor]) -> dict[str, Any]:
    """Add `embeddings`, which have one row per prompt, to the pipeline's `arguments`.

    Some pipelines do not repeat given embeddings for `num_images_per_prompt`, or a single negative prompt for a batch
    of them. So every argument gets one row per image.
    """
    prompt_count, repeat_count = len(embeddings["prompt_embeds"]), arguments.get("num_images_per_prompt") or 1
    expanded = {**arguments, **embeddings, "num_images_per_prompt": 1}
    for name, value in expanded.items():
        if name in embeddings or (name.startswith("negative_") and isinstance(value, Tensor)):
            expanded[name] = value.repeat_interleave(repeat_count, 0)
        elif name.startswith("negative_prompt") and value is not None:
            texts = [value] * prompt_count if isinstance(value, str) else value
            expanded[name] = [text for text in texts for _ in range(repeat_count)]
    return expanded
