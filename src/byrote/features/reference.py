"""The reference data for comparisons: a training set and an optional holdout, with their groups."""

from collections.abc import Sequence
from typing import Any

from byrote.data.contact_sheets import split_contact_sheets
from byrote.data.groups import compute_group_codes
from byrote.data.images import Images
from byrote.data.reading import read_samples
from byrote.data.samples import Samples
from byrote.data.split_record import find_group_column, get_recorded_groups, read_split_record
from byrote.errors import InputError
from byrote.features.comparison import Comparison
from byrote.features.names import SPACE_NAMES
from byrote.features.spaces import build_comparison
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.progress import Progress
from byrote.runtime.results import check_seed

type Groups = str | Sequence[Sequence[object]] | None
_MIN_TRAIN_COUNT_WITHOUT_HOLDOUT = 3


class ReferenceSet:
    """Reads the real data once, for any number of sample sets."""

    def __init__(
        self, train: Any, holdout: Any = None, groups: Groups = None, space: str = "auto", seed: int = 0
    ) -> None:
        if space not in SPACE_NAMES:
            raise InputError(f"space must be one of {', '.join(SPACE_NAMES)}, got {space!r}.")
        self.space_name = space
        self.seed = check_seed(seed)
        sources = {"train": train} | ({} if holdout is None else {"holdout": holdout})
        self.samples_by_role = {role: read_samples(source, role, space) for role, source in sources.items()}
        self.splits = list(self.samples_by_role.values())
        self.train = self.samples_by_role["train"]
        self.holdout = self.samples_by_role.get("holdout")
        if self.holdout is None and len(self.train) < _MIN_TRAIN_COUNT_WITHOUT_HOLDOUT:
            raise InputError(
                f"{self.train.source}: it has only {len(self.train)} items, but at least "
                f"{_MIN_TRAIN_COUNT_WITHOUT_HOLDOUT} are required without a holdout. Pass the entire training set."
            )
        record = read_split_record(list(sources.values())) if groups is None else None
        rule: Groups = get_recorded_groups(record, self.splits) if record else groups
        column = find_group_column(record, self.train) if record else groups
        self.group_codes = None if rule is None else compute_group_codes(self.splits, rule)
        self.has_recorded_groups = record is not None
        self.group_column = column if isinstance(column, str) else None

    def encode_with(self, samples: Samples, progress: Progress, previous: Comparison | None = None) -> Comparison:
        """Encode the real data and `samples` in one space, which depends on both.

        With a `previous` comparison of this set, images keep its thumbnail size and are not decoded again.
        """
        return build_comparison([*self.splits, samples], self.space_name, self.group_column, progress, previous)

    def split_contact_sheets(self, samples: Samples) -> Samples:
        are_images = isinstance(samples, Images) and isinstance(self.train, Images)
        return split_contact_sheets(samples, self.train) if are_images else samples  # type: ignore[arg-type]

    def compute_hashes(self, comparison: Comparison) -> dict[str, str]:
        """Hash each real set's compared content, and the groups."""
        group_hashes = {} if self.group_codes is None else {"groups": hash_bytes(self.group_codes.tobytes())}
        return dict(zip(self.samples_by_role, comparison.hashes, strict=False)) | group_hashes


def make_example(samples: Samples) -> Samples:
    """Subsample images as a substitute for the generated samples that choosing a space requires.

    With the full set, every image would be read twice.
    """
    if not isinstance(samples, Images):
        return samples
    rows = range(0, len(samples), len(samples) // 50 + 1)
    return Images(
        source=samples.source,
        ids=rows,
        open=lambda index: samples.open(rows[index]),
        size=lambda index: samples.size(rows[index]),
    )
