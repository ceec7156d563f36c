"""`byrote.CopyIndex`."""

from pathlib import Path
from typing import Any, Self

import pandas as pd
from PIL import Image

from byrote.copies.finder import CopyFinder, list_comparisons
from byrote.copies.rule import decide_copies
from byrote.copies.scores import COPY_THRESHOLD
from byrote.copies.storage import IndexContents, load_index, save_index
from byrote.data.contact_sheets import split_contact_sheets
from byrote.data.images import Images
from byrote.data.reading import read_samples
from byrote.data.samples import Samples
from byrote.errors import InputError
from byrote.features.names import SpaceName
from byrote.features.reference import Groups, ReferenceSet, make_example
from byrote.features.spaces import build_comparison
from byrote.runtime.context import NO_CONTEXT, RunContext
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress


class CopyIndex:
    """An index of a training set that tells which samples are copies, by the same rule as `byrote.audit`.

    A sample's match does not depend on the other samples. Images are read and indexed once, and any thread may then
    match against the index.

    Args:
        train: The training set, in any form that `byrote.audit` accepts.
        holdout: Real data that the model never saw. A part that it shares with a sample too is no evidence.
        groups: The unit by which the data was split, as in `byrote.audit`.
        space: Feature space in which whole items are compared.
        seed: Random seed.
        progress: Callback, called as `progress(stage, done, total)`.

    Raises:
        InputError: An input cannot be read.

    Example:
        >>> import byrote, numpy as np
        >>> train, unseen = np.random.default_rng(0).integers(1000, size=(2, 200, 64))
        >>> unseen[0, 10:40] = train[7, :30]
        >>> match = byrote.CopyIndex(train).match(unseen).iloc[0]
        >>> match.kind, int(match.train_item), match.span
        ('partial', 7, (10, 40))
    """

    def __init__(
        self,
        train: Any,
        holdout: Any = None,
        *,
        groups: Groups = None,
        space: SpaceName = "auto",
        seed: int = 0,
        progress: Progress = ignore_progress,
    ) -> None:
        reference_set = ReferenceSet(train, holdout, groups, space, seed)
        self._contents = _index_reference_set(reference_set, make_example(reference_set.train), progress)

    @classmethod
    def from_reference_set(cls, reference_set: ReferenceSet, example: Samples, progress: Progress) -> Self:
        """Index `reference_set` for samples with the image size and the channels of `example`."""
        return cls._from_contents(_index_reference_set(reference_set, example, progress))

    @classmethod
    def _from_contents(cls, contents: IndexContents) -> Self:
        index = cls.__new__(cls)
        index._contents = contents
        return index

    @property
    def train_hash(self) -> str:
        """The hash of the training images, or "" for other data."""
        return self._contents.images.hashes[0] if self._contents.images else ""

    def match(self, samples: Any, threshold: float = COPY_THRESHOLD) -> pd.DataFrame:
        """Match each sample with its best training item.

        Args:
            samples: A set in any form that `byrote.audit` accepts, or one PIL image.
            threshold: The score below which a whole item is a near-copy.

        Returns:
            One row for each sample, in input order, with the columns of samples.csv: `sample`, `is_copy`,
            `train_item`, `score` (0 for an exact copy, near 1 for an unrelated item), `kind` ("verbatim", "near",
            "partial", or "" for no copy), `copied_fraction`, and for a partial copy its `region` (left, top, right and
            bottom, as fractions), its `span` and `train_span` (start and end, in tokens), or its `columns`.

        Raises:
            InputError: `samples` cannot be read, or cannot be compared with the training set.
        """
        contents = self._contents
        if not isinstance(samples, Samples):
            samples = read_samples(
                [samples] if isinstance(samples, Image.Image) else samples, "samples", contents.space
            )
        if contents.images and contents.images.replace_generated:
            if not isinstance(samples, Images):
                raise InputError(f"{samples.source} holds {samples.kind}, but the index holds images. Pass images.")
            if isinstance(contents.real[0], Images):
                samples = split_contact_sheets(samples, contents.real[0])
            comparison = contents.images.replace_generated(samples)
        else:
            comparison = build_comparison(
                [*contents.real, samples], contents.space, contents.group_column, ignore_progress
            )
        matches = decide_copies(contents.finder.search(list_comparisons(comparison), NO_CONTEXT), threshold)
        return matches.with_ids(samples.ids, contents.train_ids).to_frame()

    def save(self, path: StrPath) -> None:
        """Save the index as one file, which contains the training data or reduced copies of its images.

        Args:
            path: The file to write, such as "index.npz".

        Raises:
            InputError: `path` cannot be written, or exists and is not an index.
        """
        save_index(self._contents, Path(path).expanduser())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Load an index that `save` wrote. It needs no access to the training set, and nothing is unpickled.

        Args:
            path: The index file.

        Returns:
            An index that gives the same matches as the one that was saved.

        Raises:
            InputError: `path` is missing, is not an index, or was written by a later release.
        """
        return cls._from_contents(load_index(Path(path).expanduser()))


def _index_reference_set(reference_set: ReferenceSet, example: Samples, progress: Progress) -> IndexContents:
    finder, images = CopyFinder(reference_set.group_codes, reference_set.seed), None
    if isinstance(example, Images):  # other data is encoded together with each set of samples
        images, context = reference_set.encode_with(example, progress), RunContext(progress)
        chance = finder.get_chance_scores(images, 0, context)
        for matcher in finder.get_matchers(chance, images.parts, context):
            finder.get_chance_strengths(matcher, chance, context)
    space, group_column = reference_set.space_name, reference_set.group_column
    return IndexContents(space, group_column, reference_set.train.ids, finder, reference_set.splits, images)
