"""The noise schedule and objective of a diffusers scheduler. It is stateful, so it is only read, never called."""

import math
from typing import Any

import torch

from byrote.diffusion import Schedule
from byrote.diffusion.denoiser import Objective
from byrote.errors import InputError

PREDICTION_TYPES: dict[str, Objective] = {"epsilon": "noise", "v_prediction": "velocity", "sample": "sample"}
_MIN_ALPHA_BAR = 2.0**-24  # at alpha = 0, a noise prediction does not determine the sample


def read_scheduler(scheduler: Any, token_count: int, prediction_type: str | None) -> tuple[Schedule, Objective]:
    """Convert `scheduler` to a Schedule and an objective.

    The network's timestep is t - 1, or T * sigma[t] for a flow model, whose shift may depend on `token_count`.
    """
    config, class_name = scheduler.config, type(scheduler).__name__
    if class_name.startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction":
        if prediction_type:
            raise InputError(f"prediction_type={prediction_type!r} does not apply to a flow model. Omit it.")
        shift = config.get("shift") or config.get("flow_shift", 1.0)
        unshifted_sigma = torch.linspace(0, 1, config.num_train_timesteps + 1, dtype=torch.float64)
        if config.get("use_dynamic_shifting") and "base_image_seq_len" in config:
            fraction = (token_count - config.base_image_seq_len) / (
                config.max_image_seq_len - config.base_image_seq_len
            )
            shift = config.base_shift + fraction * (config.max_shift - config.base_shift)
            shift = shift if config.get("time_shift_type") == "linear" else math.exp(shift)
        sigma = shift * unshifted_sigma / (1 + (shift - 1) * unshifted_sigma)
        return Schedule((1 - sigma).clamp_min(0), sigma), "flow"
    prediction_type = prediction_type or config.get("prediction_type", "epsilon")
    if prediction_type not in PREDICTION_TYPES or not hasattr(scheduler, "alphas_cumprod"):
        raise InputError(
            f"byrote does not support {class_name} with prediction_type={prediction_type!r}. It supports flow "
            f"matching, and schedulers with betas that predict {', '.join(PREDICTION_TYPES)}."
        )
    alpha_bar = torch.cat([torch.ones(1), scheduler.alphas_cumprod.cpu()]).double()
    alpha_bar = alpha_bar.clamp_min(_MIN_ALPHA_BAR) if prediction_type == "epsilon" else alpha_bar
    return Schedule(alpha_bar.sqrt(), (1 - alpha_bar).sqrt()), PREDICTION_TYPES[prediction_type]


def is_stochastic(scheduler: Any) -> bool:
    """Return whether `scheduler` adds new noise at each step."""
    config, class_name = scheduler.config, type(scheduler).__name__
    if any(marker in class_name for marker in ("DDPM", "Ancestral", "SDE", "SASolver")):
        return True
    return config.get("algorithm_type", "").startswith("sde") or bool(config.get("stochastic_sampling"))
