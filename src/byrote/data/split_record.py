"""The group assignment that `byrote split` stores next to its two sets, and that audits read automatically."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byrote.data.samples import Samples, escape_surrogates, normalize_column_name
from byrote.data.tables import Table
from byrote.errors import InputError
from byrote.runtime.hashes import hash_text
from byrote.runtime.results import RESULT_NAME, RunIdentity, read_result_as


@dataclass(frozen=True, kw_only=True)
class SplitRecord(RunIdentity):
    """The part of a split's result.json that maps each item to its group."""

    train: str  # the file or directory names of the two sets, next to result.json
    holdout: str
    n_train: int
    n_holdout: int
    n_groups: int
    train_groups: dict[str, int]  # keyed by relative path; for a single file or a shareable split, by row index
    holdout_groups: dict[str, int]

    @property
    def is_grouped(self) -> bool:
        return self.n_groups < self.n_train + self.n_holdout


def read_split_record(sources: Sequence[Any]) -> SplitRecord | None:
    """Read the split's record if `sources` are the paths of its sets and it has groups. Otherwise return None."""
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        return None
    paths = [Path(source).expanduser().resolve() for source in sources]
    result_path = paths[0].parent / RESULT_NAME
    try:
        if read_result_as(RunIdentity, result_path).command != "split":
            return None
    except InputError:
        return None
    split = read_result_as(SplitRecord, result_path)
    paths_match = paths == [result_path.with_name(name) for name in (split.train, split.holdout)][: len(paths)]
    return split if paths_match and (split.is_grouped or split.settings["groups"]) else None


def find_group_column(split: SplitRecord, train: Samples) -> str | None:
    """Find the column that the split was grouped by. A shareable split stores only the hash of its name."""
    recorded_name = split.settings["groups"]
    columns = train.frame.columns if isinstance(train, Table) and split.is_shareable else ()
    return next((name for name in columns if hash_text(normalize_column_name(name)) == recorded_name), recorded_name)


def get_recorded_groups(split: SplitRecord, sets: Sequence[Samples]) -> list[list[int]]:
    groups = []
    for samples, group_by_name in zip(sets, (split.train_groups, split.holdout_groups), strict=False):
        is_keyed_by_path = isinstance(samples.ids[0], str) and not split.is_shareable
        names = [escape_surrogates(str(name)) if is_keyed_by_path else str(row) for row, name in enumerate(samples.ids)]
        if split.is_shareable and len(names) != len(group_by_name):
            raise InputError(
                f"{samples.source}: it has {len(names):,} items, but had {len(group_by_name):,} when it was split. "
                "Pass --groups."
            )
        if unknown_names := [name for name in names if name not in group_by_name]:
            raise InputError(
                f"{samples.source}: {unknown_names[0]} was added after the split. Remove it, or pass --groups."
            )
        groups.append([group_by_name[name] for name in names])
    return groups
