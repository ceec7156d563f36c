"""An audit of samples, and the selection of those that are not copies."""

from pathlib import Path
from typing import Any

import numpy as np

from byrote.data.reading import read_samples
from byrote.data.subsets import check_output_directory, list_input_paths, make_subset_writer
from byrote.features.reference import Groups, ReferenceSet
from byrote.runtime.atomic import Content
from byrote.runtime.context import RunContext
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity
from byrote.tasks.audit.auditor import Auditor
from byrote.tasks.filter.results import FilterResult

_OUTPUT_STEM = "kept"
_PREVIEW_COUNT = 24


class Filter:
    """A filter job. The constructor reads the data and sets `identity`; `run` decides which rows `files` writes."""

    def __init__(
        self,
        train: Any,
        generated: Any,
        holdout: Any,
        out: StrPath | None,
        groups: Groups,
        space: str,
        seed: int,
        shareable: bool,
        progress: Progress,
    ) -> None:
        reference_set = ReferenceSet(train, holdout, groups, space, seed)
        unsplit_samples = read_samples(generated, "generated", space)
        self._samples = reference_set.split_contact_sheets(unsplit_samples)
        self.files: dict[str, Content] = {}
        if out is not None:
            inputs = [*zip((train, holdout), reference_set.splits, strict=False), (generated, unsplit_samples)]
            input_paths = (path for data, samples in inputs for path in list_input_paths(data, samples))
            check_output_directory(out, input_paths, [_OUTPUT_STEM])
            # The kept samples are released, so they must not depend on the directory that contains the copies.
            self._writer = make_subset_writer(generated, unsplit_samples, use_links=False, tiles=self._samples)
            self.files[_OUTPUT_STEM + self._writer.suffix] = self._write_kept_samples
        self._auditor = Auditor(reference_set, self._samples, progress)
        comparison = self._auditor.example_comparison
        settings = {
            "space": comparison.space.name,
            "grouped": reference_set.group_codes is not None,
            "shareable": shareable,
        }
        hashes = reference_set.compute_hashes(comparison) | {"generated": comparison.hashes[-1]}
        self.identity = RunIdentity(command="filter", seed=reference_set.seed, settings=settings, input_hashes=hashes)

    def _write_kept_samples(self, path: Path) -> None:
        self._writer.write(self._kept_rows, path)

    def run(self, context: RunContext) -> FilterResult:
        comparison, is_shareable = self._auditor.example_comparison, self.identity.is_shareable
        audit = self._auditor.audit(self._samples, comparison, context, is_shareable, _PREVIEW_COUNT)
        self._kept_rows = np.flatnonzero(np.logical_not(audit.samples.is_copy))
        return FilterResult(
            **vars(self.identity),
            n_generated=audit.n_generated,
            n_removed=audit.n_generated - len(self._kept_rows),
            n_kept=len(self._kept_rows),
            kept=next(iter(self.files), ""),
            n_train=audit.n_train,
            n_holdout=audit.n_holdout,
            verdict=audit.verdict,
            reason=audit.reason,
            samples=audit.samples,
            notes=audit.notes,
            exhibits=audit.exhibits,
        )
