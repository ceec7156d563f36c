"""The captions, classes or tensors on which a conditional model is evaluated."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from byrote.data.images import Images
from byrote.data.samples import CAPTION_FIELDS, Samples, normalize_column_name
from byrote.diffusion import Condition, Denoiser
from byrote.errors import InputError
from byrote.runtime.hashes import hash_bytes, hash_json
from byrote.tasks.sweep.options import SweepOptions
from byrote.tasks.sweep.streams import TRIGGER


class Conditioning:
    """The conditions of real items and of samples. Row indices cover the training set, then the holdout."""

    def __init__(self, conditional: bool, splits: Sequence[Samples], options: SweepOptions) -> None:
        self.prompts, self.seed, self.trigger = options.prompts, options.seed, options.trigger
        self.train_count, self.row_count = len(splits[0]), sum(map(len, splits))
        self.tensors, self.captions = _concatenate_conditions(options.conditions, splits), None
        if (self.prompts or options.captions) and (self.tensors or not conditional):
            raise InputError("This model is not conditioned on text. Omit --prompt and --captions.")
        if conditional and not self.tensors:
            self.captions = _read_captions(splits, options.captions, options.trigger or next(iter(self.prompts), None))
            self.captions = [text.replace("[trigger]", options.trigger or "") for text in self.captions]

    def compute_fingerprint(self) -> str:
        tensor_hashes = {name: hash_bytes(value.double().numpy().tobytes()) for name, value in self.tensors.items()}
        return hash_json([self.captions, tensor_hashes, self.trigger])

    def get_item_conditions(self, denoiser: Denoiser, rows: np.ndarray) -> Condition | None:
        if self.captions:
            return _encode_texts(denoiser, [self.captions[row] for row in rows.tolist()])
        return {name: value[rows].to(denoiser.device) for name, value in self.tensors.items()} or None

    @property
    def has_separate_trigger(self) -> bool:
        """Whether there is a trigger that is not the only prompt of the other samples."""
        return bool(self.captions and self.trigger) and {*(self.prompts or self.captions or ())} != {self.trigger}

    def list_sample_prompts(self, stream: int, sample_indices: range) -> list[str]:
        if prompts := [self.trigger] if stream == TRIGGER and self.trigger else self.prompts:
            return [prompts[index % len(prompts)] for index in sample_indices]
        rows = self._sample_rows(stream, sample_indices.stop)[sample_indices.start :]
        return [self.captions[row] for row in rows.tolist()] if self.captions else []

    def get_sample_conditions(self, denoiser: Denoiser, stream: int, sample_indices: range) -> Condition | None:
        if prompts := self.list_sample_prompts(stream, sample_indices):
            return _encode_texts(denoiser, prompts)
        if self.tensors:
            return self.get_item_conditions(
                denoiser, self._sample_rows(stream, sample_indices.stop)[sample_indices.start :]
            )
        return None

    def compute_coverage(self, stream: int, sample_count: int) -> float | None:
        """Compute the fraction of training items whose condition is among those of `sample_count` samples."""
        if self.captions:
            sampled_captions = set(
                self.prompts[:sample_count]
                or [self.captions[row] for row in self._sample_rows(stream, sample_count).tolist()]
            )
            return sum(caption in sampled_captions for caption in self.captions[: self.train_count]) / self.train_count
        if self.tensors:
            rows = torch.cat([value.reshape(self.row_count, -1).double() for value in self.tensors.values()], 1)
            condition_ids = rows.unique(dim=0, return_inverse=True)[1].numpy()
            return float(
                np.isin(
                    condition_ids[: self.train_count], condition_ids[self._sample_rows(stream, sample_count)]
                ).mean()
            )
        return None

    def _sample_rows(self, stream: int, sample_count: int) -> np.ndarray:
        """Sample rows uniformly from both splits, each row once before any row repeats.

        Training captions alone would move a non-memorizing model's samples toward the training set, and taking half
        from each split would hide a real excess.
        """
        rng = np.random.default_rng([self.seed, 3, stream])
        return np.concatenate(
            [rng.permutation(self.row_count) for _ in range(math.ceil(sample_count / self.row_count))]
        )[:sample_count]


def _encode_texts(denoiser: Denoiser, texts: list[str]) -> Condition:
    text_indices, distinct_texts = pd.factorize(np.array(texts, object))
    return {name: value[text_indices] for name, value in denoiser.encode_text(list(distinct_texts))[0].items()}


def _concatenate_conditions(conditions: Sequence[Condition] | None, splits: Sequence[Samples]) -> Condition:
    if conditions is None:
        return {}
    row_counts = [
        {name: len(value) for name, value in condition.items()}
        for condition in conditions
        if isinstance(condition, dict)
    ]
    if not row_counts or row_counts != [dict.fromkeys(row_counts[0], len(split)) for split in splits]:
        raise InputError(
            "conditions must be (train_conditions, holdout_conditions): dicts with the same keys and one row per item."
        )
    return {
        name: torch.cat([torch.as_tensor(condition[name]).detach().cpu() for condition in conditions])
        for name in row_counts[0]
    }


def _read_captions(
    splits: Sequence[Samples], caption_option: str | Sequence[Sequence[str]] | None, default_caption: str | None
) -> list[str]:
    if caption_option is not None and not isinstance(caption_option, str):
        if [len(split_captions) for split_captions in caption_option] != [len(split) for split in splits]:
            raise InputError(
                "captions must be a column name, or (train_captions, holdout_captions) with one caption per item."
            )
        return [str(caption) for split_captions in caption_option for caption in split_captions]
    column_names = [normalize_column_name(caption_option)] if caption_option else [*CAPTION_FIELDS, "label"]
    column = next((name for name in column_names if name in splits[0].fields), None)
    captions = []
    for split in splits:
        cells = split.fields.get(column or "", [None])
        if column is None and not caption_option:
            cells = [_find_trainer_caption(split, row) or default_caption for row in range(len(split))]
        if missing_rows := [row for row, cell in enumerate(cells) if cell is None]:
            raise InputError(
                f"{split.source}: {split.ids[missing_rows[0]]} has no caption in a .txt file or in the metadata column "
                f"{column or column_names[0]!r}. Add it, select another column with --captions, or pass one prompt for "
                "all images as --prompt."
            )
        captions += [_get_caption_text(cell) for cell in cells]
    return captions


def _find_trainer_caption(split: Samples, row: int) -> str | None:
    return split.read_trainer_caption(row) if isinstance(split, Images) and split.read_trainer_caption else None


def _get_caption_text(cell: object) -> str:
    """Get a cell's caption. Of several it is the first, which the training scripts use for validation."""
    if isinstance(cell, list | np.ndarray):
        return str(cell[0]) if len(cell) else ""
    return "" if pd.isna(cell) else str(cell)
