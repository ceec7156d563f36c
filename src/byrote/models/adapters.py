"""Application of any kind of adapter file to a pipeline, and its replacement by the next checkpoint's."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub

from byrote.errors import InputError
from byrote.models.checkpoints import LORA_FILES
from byrote.models.embeddings import is_embedding, set_embeddings
from byrote.models.loading import read_header, translate_load_errors
from byrote.models.lora import add_lora, remove_lora
from byrote.models.lycoris import is_lycoris, merge_lycoris


def find_adapter(adapter: str) -> Path:
    """Resolve a file, a directory or a Hub ID to the adapter's safetensors file."""
    path = Path(adapter).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        with translate_load_errors(f"The LoRA {adapter}", "Check the path or the Hub ID, and that you are online."):
            patterns = ["*.safetensors", "adapter_config.json"]
            path = Path(huggingface_hub.snapshot_download(adapter, allow_patterns=patterns, ignore_patterns="*/*"))
    names = (*LORA_FILES, "learned_embeds.safetensors")
    files = [path / name for name in names if (path / name).is_file()][:1] or sorted(path.glob("*.safetensors"))
    if len(files) != 1:
        raise InputError(
            f"{adapter} contains {len(files)} safetensors files, expected 1. Specify the LoRA file's path."
        )
    return files[0]


class AdapterLoader:
    """Holds one adapter at a time in a pipeline that byrote owns. `token` names an embedding whose file does not."""

    def __init__(self, pipeline: Any, scale: float | None, token: str | None = None) -> None:
        if not math.isfinite(scale or 0):
            raise InputError(f"lora_scale must be a finite number, got {scale}.")
        self._pipeline, self._scale, self._token = pipeline, 1.0 if scale is None else scale, token
        self._restore_weights: Callable[[], None] = lambda: None

    def apply(self, file: Path) -> None:
        """Replace the current adapter by the one in `file`."""
        self._restore_weights()
        self._restore_weights = lambda: None
        remove_lora(self._pipeline)
        keys = read_header(file)[0]
        if is_embedding(file):
            if self._scale != 1:
                raise InputError(f"{file} is a textual inversion, which has no strength. Omit lora_scale.")
            set_embeddings(self._pipeline, file, self._token or file.stem)
        elif is_lycoris(keys):
            self._restore_weights = merge_lycoris(self._pipeline, file, self._scale)
        else:
            add_lora(self._pipeline, file, self._scale)
