"""Textual inversion. diffusers' loader cannot replace an embedding without removing every other added token."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file

from byrote.errors import InputError

# The keys of kohya's and ComfyUI's files, which name no token, and the suffix of the encoder that each is for.
_ENCODER_SUFFIXES = {"emb_params": "", "clip_l": "", "clip_g": "_2", "t5xxl": "_2"}
_MAX_TENSOR_COUNT = 3


def is_embedding(file: Path) -> bool:
    with safe_open(file, "pt") as tensors:
        keys = tensors.keys()
        are_vectors = all(len(tensors.get_slice(key).get_shape()) in (1, 2) for key in keys)
    return 0 < len(keys) <= _MAX_TENSOR_COUNT and are_vectors and not any("." in key[1:-1] for key in keys)


def list_tokens(file: Path, default_token: str) -> list[str]:
    with safe_open(file, "pt") as tensors:
        return list(dict.fromkeys(default_token if key in _ENCODER_SUFFIXES else key for key in tensors.keys()))  # noqa: SIM118


def set_embeddings(pipeline: Any, file: Path, default_token: str) -> None:
    """Add or overwrite the tokens in `file`. As in diffusers, further vectors are named TOKEN_1, TOKEN_2 and so on."""
    for key, tensor in load_file(file).items():
        suffix, token = _ENCODER_SUFFIXES.get(key, ""), default_token if key in _ENCODER_SUFFIXES else key
        encoder, tokenizer = (getattr(pipeline, f"{name}{suffix}", None) for name in ("text_encoder", "tokenizer"))
        vectors = tensor.reshape(-1, tensor.shape[-1])
        if encoder is None or tokenizer is None or encoder.get_input_embeddings().weight.shape[1] != vectors.shape[1]:
            raise InputError(f"{file}: {key} fits no text encoder. Check that it was trained on this base model.")
        names = [token, *(f"{token}_{index}" for index in range(1, len(vectors)))]
        tokenizer.add_tokens(names)
        if len(tokenizer) > len(encoder.get_input_embeddings().weight):
            encoder.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        weights = encoder.get_input_embeddings().weight.requires_grad_(False)
        weights[tokenizer.convert_tokens_to_ids(names)] = vectors.to(weights)
