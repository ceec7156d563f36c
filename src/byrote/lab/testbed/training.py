"""The testbed's two training stages: the autoencoder, then the UNet with or without its text encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from byrote.diffusion import denoising_loss
from byrote.lab.testbed.catalog import Catalog, get_vocabulary
from byrote.lab.testbed.optimization import train_module
from byrote.lab.testbed.recipes import Recipe
from byrote.models.families import StableDiffusion
from byrote.models.pipelines import encode_deterministically
from byrote.models.seeding import use_seed
from byrote.runtime.cache import ChunkCache
from byrote.runtime.devices import get_default_device
from byrote.runtime.progress import Progress

_CAPTION_DROPOUT_RATE = 0.1
_LATENT_NOISE_STD = 0.05  # of an autoencoder that has no posterior of its own


def convert_to_tensor(images: np.ndarray) -> Tensor:
    """Pad uint8 images (count, size, size[, channels]) to (count, channels, 32, 32), and scale them to [-1, 1]."""
    x = torch.from_numpy(images.reshape(*images.shape[:3], -1)).movedim(-1, 1)
    return nn.functional.pad(x, ((32 - x.shape[-1]) // 2,) * 4) / 127.5 - 1


def _build_seeded(build: Callable[[], Any], seed: int) -> Any:
    with use_seed(seed):
        return build().to(get_default_device())


def _encode_posterior(vae: Any, x: Tensor) -> tuple[Tensor, Tensor | float, Tensor]:
    """Return the posterior's mean, its standard deviation, and its KL divergence from the prior up to a constant."""
    output = vae.encode(x)
    if "latents" in output:
        return output.latents, _LATENT_NOISE_STD, output.latents.square().sum((1, 2, 3)) / 2
    return output.latent_dist.mean, output.latent_dist.std, output.latent_dist.kl()


def train_autoencoder(recipe: Recipe, images: np.ndarray, steps: int, cache: ChunkCache, progress: Progress) -> Any:
    """Train the autoencoder without duplicates, identically for every seed. Its latents have a mean square of 1."""
    vae = _build_seeded(recipe.build_autoencoder, 0)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        x = convert_to_tensor(images[rng.integers(len(images), size=24)]).to(vae.device)
        mean, std, kl_divergence = _encode_posterior(vae, x)
        noise = torch.from_numpy(rng.standard_normal(mean.shape, np.float32)).to(x)
        error = vae.decode(mean + std * noise).sample - x
        return error.square().mean() + 1e-3 * kl_divergence.mean() / x[0].numel()

    train_module(
        vae,
        compute_loss,
        steps,
        4e-3,
        seed=0,
        cache=cache,
        cache_name="autoencoder",
        stage="Autoencoder",
        progress=progress,
    )
    with torch.no_grad():
        latents = encode_deterministically(vae, convert_to_tensor(images[:1000]).to(vae.device))
    vae.register_to_config(scaling_factor=round(1 / float(latents.square().mean().sqrt()), 4))
    return vae.requires_grad_(False).eval()


def train_denoiser(
    recipe: Recipe, vae: Any, catalog: Catalog, steps: int, seed: int, cache: ChunkCache, progress: Progress
) -> StableDiffusion:
    model = StableDiffusion(_build_seeded(lambda: recipe.build_pipeline(vae, get_vocabulary(recipe)), seed))
    images = catalog.images[catalog.image_indices]
    latents = torch.cat([model.encode(chunk).cpu() for chunk in convert_to_tensor(images).split(64)])
    encoder = model.pipeline.text_encoder
    batch_size = 64
    tokens = model.pipeline.tokenizer([*catalog.captions, ""], padding="max_length", return_tensors="pt").input_ids
    modules = nn.ModuleList([model.network, encoder] if recipe.trains_text_encoder else [model.network])
    encoder.requires_grad_(recipe.trains_text_encoder)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        rows = rng.integers(len(latents), size=batch_size)
        batch_tokens = tokens[np.where(rng.random(batch_size) < _CAPTION_DROPOUT_RATE, -1, rows)].to(model.device)
        t = torch.from_numpy(
            1 + (np.arange(batch_size) + rng.random(batch_size)) / batch_size * model.schedule.steps
        ).long()
        noise = torch.from_numpy(rng.standard_normal((batch_size, *model.shape), np.float32))
        x, t, noise = (tensor.to(model.device) for tensor in (latents[rows], t, noise))
        losses = denoising_loss(model, x, t, noise, {"encoder_hidden_states": encoder(batch_tokens)[0]})
        return (losses * model.schedule.at(t, losses)[0].pow(-2).clamp_max(recipe.max_loss_weight)).mean()

    train_module(
        modules,
        compute_loss,
        steps,
        3e-3,
        seed=seed,
        cache=cache,
        cache_name="denoiser",
        stage="Denoiser",
        progress=progress,
    )
    nn.ModuleList([model.network, encoder]).requires_grad_(False).eval()
    return model
