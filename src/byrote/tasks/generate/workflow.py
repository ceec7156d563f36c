"""Resumable generation of image files with their metadata."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from PIL import Image

from byrote.data.file_subsets import encode_json_lines
from byrote.data.images import convert_to_pil, encode_data_uri
from byrote.diffusion import Denoiser
from byrote.diffusion.evaluation import use_eval_mode
from byrote.diffusion.generation import convert_to_uint8
from byrote.diffusion.noise import derive_torch_seed
from byrote.errors import InputError
from byrote.models.weight_hashes import hash_model
from byrote.runtime.cache import Arrays, ChunkCache
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_json
from byrote.runtime.results import RunIdentity, check_seed, mark_shareable
from byrote.tasks.generate.results import GenerateResult

if TYPE_CHECKING:
    from byrote.models.pipelines import PipelineDenoiser

_MAX_SAMPLE_COUNT = 10_000_000
_PREVIEW_COUNT = 24


class Generation:
    """A generation job. Sample n has the prompt n modulo the number of prompts, so every prefix covers them evenly."""

    def __init__(
        self,
        denoiser: Denoiser,
        prompts: list[str],
        count: int,
        steps: int | None,
        guidance: float | None,
        seed: int,
        shareable: bool,
    ) -> None:
        if not hasattr(denoiser, "generate_frames"):
            raise InputError("generate requires a diffusers pipeline. For other models, use byrote.diffusion.sample.")
        if bool(prompts) != denoiser.conditional:
            raise InputError(
                "Pass at least one prompt." if denoiser.conditional else "This model takes no prompts. Omit them."
            )
        self._sample_count = count * max(len(prompts), 1)
        if not 1 <= self._sample_count <= _MAX_SAMPLE_COUNT:
            raise InputError(
                f"count times the prompt count must be from 1 to {_MAX_SAMPLE_COUNT:,}, got {self._sample_count:,}."
            )
        self._denoiser, self._prompts = cast("PipelineDenoiser", denoiser), prompts
        self._serving = denoiser.serving.with_overrides(steps, guidance)
        self._settings = {
            "steps": self._serving.steps,
            "guidance": self._serving.guidance,
        } | denoiser.describe_generation()
        hashes = {"model": hash_model(denoiser), "prompts": hash_json(prompts)}
        identity = RunIdentity(
            command="generate", seed=check_seed(seed), settings=self._settings | {"count": count}, input_hashes=hashes
        )
        self.identity = mark_shareable(identity, shareable)
        self._cache = ChunkCache(None)

    def run(self, context: RunContext) -> GenerateResult:
        """Generate the images into the cache, from which `write_images` takes them."""
        identity, denoiser = self.identity, self._denoiser
        self._cache = context.open_cache(identity.seed, self._settings, identity.input_hashes, denoiser.code_hash)
        with use_eval_mode():  # the hash does not cover the decoder
            self._cache.validate(denoiser.decode(torch.ones(1, *denoiser.shape)).cpu().numpy())
        previews, preview_prompts, image_count = list[str](), list[str](), 0
        for item, files in self._iterate_files():
            image_count += len(files)
            if len(previews) < _PREVIEW_COUNT:
                previews.append(encode_data_uri(Image.open(io.BytesIO(files[0]))))
                preview_prompts.append(self._get_prompt(item))
            context.progress("Generating", item + 1, self._sample_count)
        return GenerateResult(
            **vars(identity),
            n_prompts=len(self._prompts),
            n_images=image_count,
            previews=previews,
            preview_prompts=preview_prompts,
        )

    def write_images(self, directory: Path) -> None:
        """Write the images of a finished `run` as an image directory, in the layout of diffusers' training scripts."""
        directory.mkdir()
        digit_count = len(str(self._sample_count - 1))
        with (directory / "metadata.jsonl").open("wb") as metadata:
            for item, files in self._iterate_files():
                record = {
                    "prompt": self._get_prompt(item),
                    "sample": item,
                    "seed": derive_torch_seed(self.identity.seed, item),
                }
                for frame, content in enumerate(files):
                    name = f"{item:0{digit_count}}" + f"-{frame:04}" * (len(files) > 1) + ".png"
                    (directory / name).write_bytes(content)
                    metadata.write(encode_json_lines([{"file_name": name, **record, "frame": frame}]))

    def _get_prompt(self, item: int) -> str:
        return self._prompts[item % len(self._prompts)] if self._prompts else ""

    def _iterate_files(self) -> Iterator[tuple[int, list[bytes]]]:
        """Yield each sample's index, and its frames as PNG files."""
        batch_size = self._denoiser.batch_size
        batches = [
            range(start, min(start + batch_size, self._sample_count))
            for start in range(0, self._sample_count, batch_size)
        ]
        chunks = self._cache.map_jobs(
            ((f"{items.start}-{items.stop}", items) for items in batches), self._generate_batch
        )
        for items, chunk in zip(batches, chunks, strict=True):
            files = iter(np.split(chunk["bytes"], chunk["sizes"].cumsum()[:-1]))
            yield from (
                (item, [next(files).tobytes() for _ in sizes])
                for item, sizes in zip(items, chunk["sizes"], strict=True)
            )

    def _generate_batch(self, items: range) -> Arrays:
        denoiser = self._denoiser
        with use_eval_mode():
            condition = denoiser.encode_text(list(map(self._get_prompt, items)))[0] if self._prompts else None
            frames = denoiser.generate_frames(condition, items, self.identity.seed, self._serving)
        if not frames.isfinite().all():
            raise InputError("The model generates NaN. Check its weights, or pass --dtype bfloat16 or float32.")
        buffer, offsets = io.BytesIO(), [0]
        for image in convert_to_uint8(frames.flatten(0, 1)):
            convert_to_pil(image).save(buffer, "PNG")
            offsets.append(buffer.tell())
        return {
            "bytes": np.frombuffer(buffer.getvalue(), np.uint8),
            "sizes": np.diff(offsets).reshape(frames.shape[:2]),
        }
