"""Image generation for prompts, with the sampler settings of the model's users."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from byrote.diffusion.denoiser import Condition, Denoiser, Serving, get_batch_size
from byrote.diffusion.sampling import sample


def generate_samples(
    denoiser: Denoiser, condition: Condition | None, items: Sequence[int], seed: int, serving: Serving
) -> Tensor:
    """Generate as the model's users do: by a pipeline's `generate_as_served`, or else by `sample`.

    The noise of each of `items` depends only on its index and on `seed`. The result is on the CPU, and is decoded if
    the model has a `picture_shape`.
    """
    if hasattr(denoiser, "generate_as_served"):
        return denoiser.generate_as_served(condition, items, seed, serving)
    samples = sample(
        denoiser.guided(serving.guidance), len(items), seed=seed, items=items, condition=condition,
        batch_size=denoiser.batch_size, **denoiser.get_sampler_options(serving),
    )  # fmt: skip
    return denoiser.decode_in_batches(samples) if denoiser.picture_shape else samples


def generate_latents(
    denoiser: Denoiser,
    condition: Condition,
    sample_indices: Sequence[int],
    seed: int,
    serving: Serving | None = None,
    step_callback: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Generate latents of shape (prompts, len(sample_indices), *shape) with byrote's own solver.

    Every prompt gets the same noise, so its samples do not depend on the other prompts.
    """
    prompt_count = get_batch_size(condition)
    serving = serving or denoiser.serving
    latents = sample(
        denoiser.guided(serving.guidance),
        prompt_count * len(sample_indices),
        seed=seed,
        items=list(sample_indices) * prompt_count,
        condition={name: value.repeat_interleave(len(sample_indices), 0) for name, value in condition.items()},
        batch_size=denoiser.batch_size,
        step_callback=step_callback,
        **denoiser.get_sampler_options(serving),
    )
    return latents.unflatten(0, (prompt_count, len(sample_indices)))


def decode_latents(denoiser: Denoiser, latents: Tensor) -> np.ndarray:
    """Decode latents (..., *shape) to uint8 images (..., height, width, channels)."""
    pixels = convert_to_uint8(denoiser.decode_in_batches(latents.reshape(-1, *denoiser.shape)))
    return pixels.reshape(*latents.shape[: -len(denoiser.shape)], *pixels.shape[1:])


def convert_to_uint8(images: Tensor) -> np.ndarray:
    """Convert images (n, channels, height, width) in [-1, 1] to uint8 (n, height, width, channels)."""
    return ((images.clamp(-1, 1) + 1) * 127.5).round().byte().movedim(1, -1).numpy()
