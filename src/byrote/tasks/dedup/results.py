"""The result of deduplicating a data set. Its attributes are the keys of result.json."""

import csv
import io
from dataclasses import dataclass, field

from byrote.data.samples import Note
from byrote.features.previews import CopyKind, Id, PairPreview
from byrote.runtime.atomic import Content
from byrote.runtime.results import KeyAccess, RunIdentity
from byrote.runtime.spreadsheets import escape_formula

GROUPS_NAME = "groups.csv"


@dataclass(frozen=True)
class GroupMember(KeyAccess):
    """One item, which is one row of groups.csv.

    Attributes:
        item: The item's relative path, or its 0-based row.
        group: Its group. Groups are numbered from 0, in the order of their first items.
        is_kept: Whether it is in the deduplicated set. Each group has one such item.
        kept_item: The kept item that it duplicates. None if it is kept itself.
        kind: "verbatim", "near" or "partial". Empty if it is kept.
        score: Its copy score against `kept_item`, which is 0 for an exact duplicate. None if it is kept.
    """

    item: Id
    group: int
    is_kept: bool = True
    kept_item: Id | None = None
    kind: CopyKind = ""
    score: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class DedupResult(RunIdentity):
    """The result of `byrote.dedup`.

    Attributes:
        command: Always "dedup".
        n_items: Number of input items.
        n_groups: Number of groups, which is `n_items - n_removed`. An item without a duplicate is its own group.
        n_removed: Number of items that duplicate a kept item.
        deduplicated: Name of the file or directory with the kept items, relative to the output directory.
        members: Every item in input order, with its group. This is also saved as groups.csv.
        notes: What was ignored or assumed when the data was read.
        exhibits: Previews of the largest groups, as pairs of a removed item (`generated`) and the kept one (`train`).
            They contain training data. Empty if shareable.

    Example:
        >>> import byrote, numpy as np
        >>> rows = np.random.default_rng(0).standard_normal((100, 32))
        >>> np.save("data.npy", np.concatenate([rows, rows[:1]]))
        >>> member = byrote.dedup("data.npy", "dedup").members[100]
        >>> member.is_kept, member.kept_item, member.kind
        (False, 0, 'verbatim')
    """

    command: str = "dedup"
    n_items: int
    n_groups: int
    n_removed: int
    deduplicated: str
    members: list[GroupMember]
    notes: list[Note] = field(default_factory=list)
    exhibits: list[PairPreview] = field(default_factory=list)

    def list_files(self) -> dict[str, Content]:
        """List groups.csv."""
        columns = list(GroupMember.__dataclass_fields__)
        writer = csv.writer(buffer := io.StringIO())
        writer.writerow(columns)
        for member in self.members:
            cells = (member[column] for column in columns)
            writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
        return {GROUPS_NAME: buffer.getvalue().encode()}

    def __repr__(self) -> str:
        return f"DedupResult(n_items={self.n_items}, n_groups={self.n_groups}, n_removed={self.n_removed})"
