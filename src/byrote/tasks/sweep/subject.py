"""The measurements of a fine-tune that has no holdout: close copies, and DINOv2's fidelity and diversity."""

from collections import Counter
from functools import cached_property

import numpy as np

from byrote.copies.matches import Matches, escape_id
from byrote.data.images import Images, encode_data_uri
from byrote.data.samples import Note
from byrote.errors import InputError
from byrote.features import dinov2
from byrote.features.thumbnails import resize_to_square, stack_images
from byrote.runtime import process_group
from byrote.stats.significance import compute_wilson_interval
from byrote.tasks.sweep.results import CopiedItem, SubjectMetrics

PREVIEW_COUNT = 4
_MAX_TRAIN_FEATURE_COUNT, _MAX_SAMPLE_FEATURE_COUNT, _COPIED_ITEM_COUNT = 200, 48, 6


class SubjectEvaluator:
    def __init__(self, train: Images, shareable: bool) -> None:
        self._train, self._shareable, self._encoder = train, shareable, dinov2.Dinov2()
        self.notes: list[Note] = []

    def _embed(self, images: Images, rows: list[int]) -> np.ndarray:
        def embed_rows() -> np.ndarray:
            return self._encoder(stack_images([resize_to_square(images.open(row), dinov2.IMAGE_SIZE) for row in rows]))

        return process_group.run_on_rank_zero(embed_rows)

    @cached_property
    def _mean_train_feature(self) -> np.ndarray | None:
        rows = range(0, len(self._train), len(self._train) // _MAX_TRAIN_FEATURE_COUNT + 1)
        try:
            return self._embed(self._train, list(rows)).mean(0)
        except InputError:
            self.notes.append(Note(f"{dinov2.MODEL} could not be downloaded, so later steps rank higher, not fidelity"))
            return None

    def measure(self, name: str, samples: Images, matches: Matches, prompts: list[str]) -> SubjectMetrics:
        """Measure `samples`, of which the first have the `prompts`."""
        is_copy = np.array(matches.is_copy)
        fidelity = diversity = None
        if (train_feature := self._mean_train_feature) is not None:
            features = self._embed(samples, list(range(count := min(len(samples), _MAX_SAMPLE_FEATURE_COUNT))))
            originals = features[~is_copy[:count]]  # a copy has a high fidelity for the wrong reason
            fidelity = float((originals @ train_feature).mean()) if len(originals) else None
            diversity = float(1 - (features @ features.T)[np.triu_indices(count, 1)].mean()) if count > 1 else None
        counts = Counter(int(matches.train_item[sample]) for sample in np.flatnonzero(is_copy))
        return SubjectMetrics(
            prompts=name,
            n_samples=len(samples),
            copy_rate=float(is_copy.mean()),
            copy_interval=compute_wilson_interval(float(is_copy.mean()), len(samples)),
            fidelity=fidelity,
            diversity=diversity,
            copied_items=[self._describe_item(*entry) for entry in counts.most_common(_COPIED_ITEM_COUNT)],
            pictures=[encode_data_uri(samples.open(row)) for row in range(min(len(samples), PREVIEW_COUNT))],
            picture_prompts=prompts,
        )

    def _describe_item(self, row: int, count: int) -> CopiedItem:
        if self._shareable:
            return CopiedItem(row, count)
        return CopiedItem(escape_id(self._train.ids[row]), count, encode_data_uri(self._train.open(row)))
