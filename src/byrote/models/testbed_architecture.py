"""Small, untrained Stable Diffusion components for 32 x 32 images."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import AddedToken
from tokenizers.pre_tokenizers import ByteLevel

from byrote.models.loading import suppress_library_output

_MAX_TOKENS = 16


def build_grayscale_autoencoder() -> Any:
    return diffusers.AutoencoderKL(
        in_channels=1, out_channels=1, sample_size=32, block_out_channels=(8, 24, 32), norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3,
        mid_block_add_attention=False,
    )  # fmt: skip


def build_color_autoencoder() -> Any:
    return diffusers.AutoencoderTiny(
        encoder_block_out_channels=(16,) * 3, decoder_block_out_channels=(16,) * 3,
        num_encoder_blocks=(1,) * 3, num_decoder_blocks=(1,) * 3, latent_channels=8,
    )  # fmt: skip


def build_velocity_pipeline(vae: Any, words: Sequence[str]) -> Any:
    """Build a v-prediction pipeline with a UNet of three resolutions."""
    return _build_pipeline(vae, words, (32, 64, 96), 64, "v_prediction")


def build_epsilon_pipeline(vae: Any, words: Sequence[str]) -> Any:
    """Build an epsilon-prediction pipeline whose text encoder is usable without training."""
    pipeline = _build_pipeline(vae, words, (48, 96), 96, "epsilon")
    # At the default scale of 0.02, the random attention layers would overwrite each token's identity.
    torch.nn.init.normal_(pipeline.text_encoder.get_input_embeddings().weight, std=0.5)
    return pipeline


@suppress_library_output()
def _build_pipeline(
    vae: Any, words: Sequence[str], unet_widths: tuple[int, ...], text_width: int, prediction_type: str
) -> Any:
    """Build a pipeline in which each of `words` is one token, and other text is tokenized byte by byte."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens = ["<|startoftext|>", "<|endoftext|>", *alphabet, *(f"{character}</w>" for character in alphabet)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=_MAX_TOKENS)
    tokenizer.add_tokens([AddedToken(word, single_word=True, normalized=True) for word in words])
    text_config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), hidden_size=text_width, intermediate_size=4 * text_width, num_hidden_layers=2,
        num_attention_heads=4, max_position_embeddings=_MAX_TOKENS, bos_token_id=0, eos_token_id=1, pad_token_id=1,
    )  # fmt: skip
    prefixes = ["CrossAttn" if level == 1 else "" for level in range(len(unet_widths))]
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, in_channels=vae.config.latent_channels, out_channels=vae.config.latent_channels,
        block_out_channels=unet_widths, layers_per_block=1, norm_num_groups=8,
        down_block_types=[f"{prefix}DownBlock2D" for prefix in prefixes],
        up_block_types=[f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        cross_attention_dim=text_width, attention_head_dim=4, use_linear_projection=True,
    )  # fmt: skip
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1, clip_sample=False,
        prediction_type=prediction_type, timestep_spacing="trailing",
    )  # fmt: skip
    text_encoder = transformers.CLIPTextModel(text_config)
    return diffusers.StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, None, None, None, False)
