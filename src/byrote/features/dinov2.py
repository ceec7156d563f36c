"""DINOv2 image features (Oquab et al., 2023), cached by content."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from byrote.data.samples import fingerprint_rows
from byrote.errors import InputError
from byrote.features.thumbnails import convert_channels
from byrote.runtime.devices import AdaptiveBatcher, get_default_device
from byrote.runtime.hub import limit_hub_timeout
from byrote.runtime.row_cache import RowCache

MODEL = "facebook/dinov2-small"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"  # cached features are only valid for these weights
IMAGE_SIZE = 112
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # from its preprocessor_config.json
_BATCH_SIZES = {"cpu": 32, "cuda": 512}


class Dinov2:
    """A DINOv2 encoder that loads the model, and imports torch, on the first cache miss."""

    def __init__(self) -> None:
        self._cache = RowCache(f"dinov2-small-{REVISION[:8]}-v1")
        self._batcher = AdaptiveBatcher()

    def __call__(self, thumbnails: np.ndarray) -> np.ndarray:
        """Encode square images (b, size, size, channels) as unit vectors (b, 384), bit-identical for equal images."""
        pixels = convert_channels(thumbnails, 3)
        return self._cache.get_rows(fingerprint_rows(pixels), lambda missing_rows: self.embed(pixels[missing_rows]))

    @cached_property
    def _model(self) -> Any:
        from huggingface_hub import try_to_load_from_cache
        from transformers import Dinov2Model
        from transformers.utils import logging

        logging.disable_progress_bar()
        limit_hub_timeout()
        # Even for cached weights, transformers would query the hub for adapters, which takes 30 s offline.
        is_cached = isinstance(try_to_load_from_cache(MODEL, "model.safetensors", revision=REVISION), str)
        try:
            model = Dinov2Model.from_pretrained(
                MODEL, revision=REVISION, use_safetensors=True, local_files_only=is_cached
            )
        except OSError as error:
            raise InputError(
                f"{MODEL} (88 MB) could not be downloaded from huggingface.co. "
                "Run once with network access, or pass --space pixels."
            ) from error
        return model.eval().to(get_default_device())

    def embed(self, pixels: np.ndarray, half: bool | None = None) -> np.ndarray:
        """Compute features without the cache.

        `half` selects float16, the default on CUDA. It changes a feature far less than JPEG compression does.
        """
        import torch

        model = self._model
        device_type = model.device.type
        mean, std = (torch.tensor(values, device=model.device) for values in (_MEAN, _STD))

        def embed_rows(batch: Any, rows: slice) -> Any:
            return model(((batch[rows].to(model.device) / 255 - mean) / std).permute(0, 3, 1, 2)).pooler_output

        use_half = device_type == "cuda" if half is None else half
        with torch.inference_mode(), torch.autocast(device_type, torch.float16, use_half):
            batches = torch.tensor(pixels).split(_BATCH_SIZES[device_type])
            features = [part for batch in batches for part in self._batcher(partial(embed_rows, batch), len(batch))]
        return torch.nn.functional.normalize(torch.cat(features).float()).cpu().numpy()
