"""Group detection in a data set, and assignment of the groups to the training set and the holdout."""

from functools import partial
from pathlib import Path

import numpy as np

from byrote.copies.clusters import label_duplicates, merge_labels
from byrote.data.groups import compute_group_codes
from byrote.data.reading import read_samples
from byrote.data.samples import Note, escape_surrogates, normalize_column_name
from byrote.data.subsets import check_output_directory, list_input_paths, make_subset_writer
from byrote.errors import InputError
from byrote.features.pool import Pool
from byrote.features.reference import make_example
from byrote.features.spaces import build_comparison
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity, check_seed, mark_shareable
from byrote.tasks.audit.bias_tests import compute_min_provable_copies
from byrote.tasks.split import assignment
from byrote.tasks.split.results import SplitResult

_MIN_GROUP_COUNT = 4
_OUTPUT_STEMS = ("train", "holdout")


class Split:
    """A split job. The constructor reads the data and sets `identity`; `run` finds duplicates and assigns the rows."""

    def __init__(
        self,
        path: StrPath,
        out: StrPath,
        groups: str | None,
        holdout_share: float | None,
        seed: int,
        shareable: bool,
        progress: Progress,
    ) -> None:
        if holdout_share is not None and not 0 < holdout_share < 1:
            raise InputError(f"holdout_share must be between 0 and 1, such as 0.2, got {holdout_share}.")
        self._samples = read_samples(path, "the data")
        check_output_directory(out, list_input_paths(path, self._samples), _OUTPUT_STEMS)
        self._writer = make_subset_writer(path, self._samples, use_links=True)
        self._rows_by_split: list[np.ndarray] = []
        self.files = {
            stem + self._writer.suffix: partial(self._write_subset, split_index)
            for split_index, stem in enumerate(_OUTPUT_STEMS)
        }
        self._comparison = build_comparison([self._samples, make_example(self._samples)], "auto", groups, progress)
        self._declared_groups = (
            np.arange(len(self._samples)) if groups is None else compute_group_codes([self._samples], groups)
        )
        settings = {
            "holdout_share": holdout_share,
            "groups": normalize_column_name(groups) if groups and shareable else groups,
        }
        hashes = {"data": self._comparison.hashes[0], "groups": hash_bytes(self._declared_groups.tobytes())}
        self.identity = mark_shareable(
            RunIdentity(command="split", seed=check_seed(seed), settings=settings, input_hashes=hashes), shareable
        )

    def _write_subset(self, split_index: int, path: Path) -> None:
        self._writer.write(self._rows_by_split[split_index], path)

    def _map_items_to_groups(self, rows: np.ndarray, group_ids: np.ndarray) -> dict[str, int]:
        """Key the group ids by what identifies the items when the new set is read: their paths or their indices."""
        names = self._writer.names
        ordered_rows = sorted(rows.tolist(), key=names.__getitem__) if names else rows.tolist()
        is_keyed_by_index = not names or self.identity.is_shareable
        return {
            str(index) if is_keyed_by_index else escape_surrogates(names[row]): int(group_ids[row])
            for index, row in enumerate(ordered_rows)
        }

    def run(self, context: RunContext) -> SplitResult:
        samples, identity = self._samples, self.identity
        pool = Pool(self._comparison.sets[:1], self._comparison.space, None, identity.seed)
        duplicate_labels = label_duplicates(pool, context)
        group_ids = merge_labels(
            [self._declared_groups] if duplicate_labels is None else [self._declared_groups, duplicate_labels]
        )
        if (group_count := int(group_ids.max()) + 1) < _MIN_GROUP_COUNT:
            raise InputError(
                f"{samples.source}: a split requires at least {_MIN_GROUP_COUNT} distinct items or groups, "
                f"got {group_count}."
            )
        holdout_fraction = identity.settings["holdout_share"] or assignment.choose_holdout_fraction(group_count)
        in_holdout = assignment.sample_holdout_mask(
            group_ids, holdout_fraction, np.random.default_rng([identity.seed, 5])
        )
        self._rows_by_split = [np.flatnonzero(~in_holdout), np.flatnonzero(in_holdout)]
        in_train = np.bincount(group_ids, ~in_holdout) > 0
        smallest_excess, sample_count = assignment.estimate_min_excess(group_count, 1 - float(in_train.mean()))
        train_groups, holdout_groups = (self._map_items_to_groups(rows, group_ids) for rows in self._rows_by_split)
        notes = [Note(note.text, tuple(map(escape_surrogates, note.names))) for note in samples.notes]
        notes += [Note("Many rows are duplicates, so they were assigned independently")] * (duplicate_labels is None)
        train, holdout = self.files
        return SplitResult(
            **vars(identity),
            train=train,
            holdout=holdout,
            holdout_share=holdout_fraction,
            n_train=len(self._rows_by_split[0]),
            n_holdout=len(self._rows_by_split[1]),
            n_groups=group_count,
            n_duplicates=len(np.unique(self._declared_groups)) - group_count,
            smallest_excess=smallest_excess,
            samples=sample_count,
            fewest_provable_copies=compute_min_provable_copies(in_train),
            train_groups=train_groups,
            holdout_groups=holdout_groups,
            notes=notes,
        )
