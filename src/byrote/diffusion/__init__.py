"""A common interface to diffusion models, z = alpha * x + sigma * noise, with its sampler and loss."""

from byrote.diffusion.denoiser import Condition, Denoiser, NetworkDenoiser, Prediction, Serving
from byrote.diffusion.loss import denoising_loss, item_losses
from byrote.diffusion.sampling import sample
from byrote.diffusion.schedule import Schedule

__all__ = [
    "Condition",
    "Denoiser",
    "NetworkDenoiser",
    "Prediction",
    "Schedule",
    "Serving",
    "denoising_loss",
    "item_losses",
    "sample",
]
