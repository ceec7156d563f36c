"""A model's outputs on fixed inputs. Unlike a hash of its weights, they also change with its code."""

import numpy as np
import torch

from byrote.diffusion.denoiser import Condition, Denoiser, get_batch_size
from byrote.diffusion.evaluation import use_eval_mode
from byrote.diffusion.noise import generate_item_noise

INPUT_COUNT = 8


def compute_fingerprint(denoiser: Denoiser, condition: Condition | None, guidance: float) -> np.ndarray:
    """Compute the guided outputs at noise levels over the whole schedule, and one decoded image, as one flat array.

    The rows of `condition` are used cyclically.
    """
    z = next(generate_item_noise(0, range(INPUT_COUNT), denoiser.shape, 1)).to(denoiser.device)
    t = torch.linspace(1, denoiser.schedule.steps, INPUT_COUNT).round().long().to(denoiser.device)
    outputs = []
    with use_eval_mode():
        model = denoiser.guided(guidance)
        for rows in torch.arange(INPUT_COUNT).split(denoiser.batch_size):
            batch = condition and {name: value[rows % get_batch_size(condition)] for name, value in condition.items()}
            outputs.append(model.output(z[rows], t[rows], batch))
        if denoiser.picture_shape:
            outputs.append(denoiser.decode(z[:1]))
    return torch.cat([output.float().cpu().flatten() for output in outputs]).numpy()
