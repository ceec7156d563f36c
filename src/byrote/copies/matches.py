"""The match of every sample, as stored in a result and written to samples.csv."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from byrote.data.samples import escape_surrogates
from byrote.features.previews import CopyKind, Id, Overlap
from byrote.runtime.results import KeyAccess
from byrote.runtime.spreadsheets import escape_formula

SAMPLES_NAME = "samples.csv"


@dataclass(frozen=True)
class Matches(KeyAccess):
    """Columns with one value for each sample, in input order."""

    sample: list[Id] = field(default_factory=list)
    is_copy: list[bool] = field(default_factory=list)
    train_item: list[Id] = field(default_factory=list)  # the best match, even if it is no copy
    score: list[float] = field(default_factory=list)  # 0 for an exact copy, and near 1 for an unrelated item
    kind: list[CopyKind] = field(default_factory=list)
    copied_fraction: list[float] = field(default_factory=list)
    overlap: list[Overlap | None] = field(default_factory=list)  # of a copy that a partial matcher found

    def with_ids(self, sample_ids: Sequence[Id], train_ids: Sequence[Id]) -> "Matches":
        """Replace row indices with the user's ids."""
        return replace(
            self,
            sample=[escape_id(sample_ids[int(row)]) for row in self.sample],
            train_item=[escape_id(train_ids[int(row)]) for row in self.train_item],
        )

    def count_copied_columns(self) -> list[tuple[str, int]]:
        """Count, for each column of a table, the samples that copy a rare value or a span from it."""
        return Counter(name for overlap in self.overlap if overlap for name in overlap.columns).most_common()

    def to_frame(self) -> pd.DataFrame:
        """Convert to the columns of samples.csv."""
        count = len(self.is_copy)
        # Redaction removes ids that are file names.
        frame = pd.DataFrame({name: self[name] for name in ("is_copy", "score", "kind", "copied_fraction")})
        frame.insert(0, "sample", self.sample or range(count))
        frame.insert(2, "train_item", self.train_item or None)
        for name in ("region", "span", "train_span", "columns"):
            frame[name] = pd.Series([(overlap and overlap[name]) or None for overlap in self.overlap], dtype=object)
        return frame

    def encode_csv(self) -> bytes:
        def format_cell(cell: object) -> object:
            if isinstance(cell, list | tuple):
                cell = ("; " if isinstance(cell[0], str) else " ").join(map(str, cell))
            return escape_formula(cell) if isinstance(cell, str) else cell

        frame = self.to_frame()
        text_columns = frame.select_dtypes(exclude=["number", "bool"]).columns
        frame[text_columns] = frame[text_columns].map(format_cell)
        return frame.to_csv(index=False).encode()


def escape_id(item_id: Id) -> Id:
    return escape_surrogates(item_id) if isinstance(item_id, str) else item_id
