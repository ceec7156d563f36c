"""Grouping of a data set's duplicates, and the selection of one item from each group."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from byrote.copies.clusters import find_duplicates
from byrote.copies.matches import escape_id
from byrote.data.images import Images
from byrote.data.reading import read_samples
from byrote.data.samples import Note, escape_surrogates
from byrote.data.subsets import check_output_directory, list_input_paths, make_subset_writer
from byrote.features.previews import Id, Pair, PairPreview
from byrote.features.reference import make_example
from byrote.features.spaces import build_comparison
from byrote.runtime.context import RunContext
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity, check_seed, mark_shareable
from byrote.runtime.threads import map_in_threads
from byrote.tasks.dedup.results import DedupResult, GroupMember

_OUTPUT_STEM = "deduplicated"
_PREVIEW_COUNT = 96
_MAX_PREVIEWED_GROUP_COUNT = 48


class Deduplication:
    """A dedup job. The constructor reads the data and sets `identity`; `run` decides which rows `files` writes."""

    def __init__(self, path: StrPath, out: StrPath, seed: int, shareable: bool, progress: Progress) -> None:
        seed = check_seed(seed)
        self._samples = read_samples(path, "the data")
        check_output_directory(out, list_input_paths(path, self._samples), [_OUTPUT_STEM])
        self._writer = make_subset_writer(path, self._samples, use_links=True)
        self.files = {_OUTPUT_STEM + self._writer.suffix: self._write_kept_items}
        self._comparison = build_comparison([self._samples, make_example(self._samples)], "auto", None, progress)
        settings, hashes = {"space": self._comparison.space.name}, {"data": self._comparison.hashes[0]}
        identity = RunIdentity(command="dedup", seed=seed, settings=settings, input_hashes=hashes)
        self.identity = mark_shareable(identity, shareable)

    def _write_kept_items(self, path: Path) -> None:
        self._writer.write(self._kept_rows, path)

    def run(self, context: RunContext) -> DedupResult:
        duplicates = find_duplicates(self._comparison, self.identity.seed, context)
        pairs = [
            replace(pair, kind=pair.kind or ("verbatim" if pair.verbatim else "near")) for pair in duplicates.pairs
        ]
        group_ids = pd.factorize(duplicates.labels)[0].tolist()
        members = [GroupMember(self._get_item_id(row), group_id) for row, group_id in enumerate(group_ids)]
        for pair in pairs:
            row, kept_item = int(pair.generated), self._get_item_id(pair.train)
            members[row] = replace(members[row], is_kept=False, kept_item=kept_item, kind=pair.kind, score=pair.score)
        self._kept_rows = np.flatnonzero([member.is_kept for member in members])
        notes = [*self._samples.notes, *self._comparison.notes]
        return DedupResult(
            **vars(self.identity),
            n_items=len(members),
            n_groups=len(self._kept_rows),
            n_removed=len(members) - len(self._kept_rows),
            deduplicated=next(iter(self.files)),
            members=members,
            notes=[Note(note.text, tuple(map(escape_surrogates, note.names))) for note in dict.fromkeys(notes)],
            exhibits=[] if self.identity.is_shareable or not pairs else self._make_previews(_select_pairs(pairs)),
        )

    def _get_item_id(self, row: Id) -> Id:
        return int(row) if self.identity.is_shareable else escape_id(self._samples.ids[int(row)])

    def _make_previews(self, pairs: list[Pair]) -> list[PairPreview]:
        comparison, local_pairs = self._comparison, pairs
        if isinstance(self._samples, Images) and comparison.replace_generated:  # its samples are only an example
            rows = [int(pair.generated) for pair in pairs]
            comparison = comparison.replace_generated(_select_images(self._samples, rows))
            local_pairs = [replace(pair, generated=index) for index, pair in enumerate(pairs)]
        return [
            replace(
                preview,
                pair=replace(pair, generated=self._get_item_id(pair.generated), train=self._get_item_id(pair.train)),
            )
            for pair, preview in zip(pairs, map_in_threads(comparison.make_preview, local_pairs), strict=True)
        ]


def _select_pairs(pairs: list[Pair]) -> list[Pair]:
    """Select pairs from the largest groups in turn. A group's least similar members, which need review, come first."""
    pairs_by_kept_row = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: -pair.score):
        pairs_by_kept_row[pair.train].append(pair)
    groups = sorted(pairs_by_kept_row.values(), key=len, reverse=True)[:_MAX_PREVIEWED_GROUP_COUNT]
    return list(
        islice(filter(lambda pair: pair is not None, chain.from_iterable(zip_longest(*groups))), _PREVIEW_COUNT)
    )


def _select_images(images: Images, rows: list[int]) -> Images:
    return Images(
        source=images.source,
        ids=[str(images.ids[row]) for row in rows],
        fields={name: [cells[row] for row in rows] for name, cells in images.fields.items()},
        open=lambda index: images.open(rows[index]),
        size=lambda index: images.size(rows[index]),
    )
