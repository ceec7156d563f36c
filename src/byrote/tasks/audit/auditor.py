"""Audits against a training set and a holdout that are read, embedded and indexed once."""

from collections import Counter
from dataclasses import replace
from operator import itemgetter

import numpy as np

from byrote.copies.finder import CopyFinder, list_comparisons
from byrote.copies.matches import Matches, escape_id
from byrote.copies.pairing import VerbatimMatch
from byrote.copies.rule import decide_copies
from byrote.data.samples import Note, Samples, escape_surrogates
from byrote.errors import InputError
from byrote.features.comparison import Comparison
from byrote.features.previews import Id, Pair
from byrote.features.reference import ReferenceSet
from byrote.runtime.context import RunContext
from byrote.runtime.progress import Progress
from byrote.runtime.threads import map_in_threads
from byrote.tasks.audit.assumptions import is_holdout_in_train
from byrote.tasks.audit.null_distribution import NullDistribution, build_null_distribution
from byrote.tasks.audit.results import AuditResult
from byrote.tasks.audit.verdict import should_supersede
from byrote.tasks.audit.workflow import compute_audit_result

_COPY_PREVIEW_FACTOR = 4  # copies may take this multiple of the preview count


class Auditor:
    """Audits any number of sample sets against one reference set.

    `example` has the format of later samples, which determines the space for images, such as the thumbnail size.
    """

    def __init__(self, reference_set: ReferenceSet, example: Samples, progress: Progress) -> None:
        self.reference_set, self._example = reference_set, example
        self.example_comparison = reference_set.encode_with(example, progress)
        self._finder = CopyFinder(reference_set.group_codes, reference_set.seed)
        self._null_distributions: dict[str, NullDistribution] = {}

    def encode(self, samples: Samples, progress: Progress) -> Comparison:
        if samples is self._example:
            return self.example_comparison
        return self.reference_set.encode_with(samples, progress, self.example_comparison)

    def get_null_distribution(
        self, comparison: Comparison, sample_count: int, context: RunContext, key: str = ""
    ) -> NullDistribution:
        """Get the null distribution of `comparison`'s real data. The first call's `sample_count` sets its size."""
        reference_set, cached = self.reference_set, self._null_distributions.get(key)
        chance = self._finder.get_chance_scores(comparison, sample_count, context, key)
        if cached and cached.pool is chance.pool:
            return cached
        rng = np.random.default_rng([reference_set.seed, 1])
        if not key and reference_set.holdout and is_holdout_in_train(chance.pool, rng):
            raise InputError(
                f"{reference_set.holdout.source}: every item of the holdout is also in {reference_set.train.source}. "
                "Pass real data that the model never saw as --holdout, or omit it."
            )
        self._null_distributions[key] = build_null_distribution(chance, reference_set.seed)
        return self._null_distributions[key]

    def match_samples(self, comparison: Comparison, context: RunContext, threshold: float) -> Matches:
        """Match the samples of `comparison` as `CopyIndex.match` does. Ids are row indices."""
        return decide_copies(self._finder.search(list_comparisons(comparison), context), threshold)

    def audit(
        self, samples: Samples, primary: Comparison, context: RunContext, shareable: bool, preview_count: int
    ) -> AuditResult:
        """Audit `samples`, which `primary` encodes. A secondary comparison with a stronger finding supersedes it."""
        reference_set, comparison, comparisons = self.reference_set, primary, list_comparisons(primary)
        null_distribution = self.get_null_distribution(primary, len(samples), context)
        search = self._finder.search(comparisons, context)
        result = compute_audit_result(null_distribution, search, reference_set.seed)
        for key in primary.secondary:
            if any(check.fired and check.kind == "copy" and check.name != "partial_copy" for check in result.checks):
                break
            secondary_null = self.get_null_distribution(comparisons[key], len(samples), context, key)
            secondary_result = compute_audit_result(secondary_null, search, reference_set.seed, key)
            if should_supersede(secondary_result, result, secondary_null.compute_isolation_threshold(len(samples))):
                comparison, null_distribution, result = comparisons[key], secondary_null, secondary_result
        samples_by_role = reference_set.samples_by_role | {"generated": samples}
        notes = [
            replace(note, text=f"{note.text} ({role})")
            for role, role_samples in samples_by_role.items()
            for note in role_samples.notes
        ]
        notes += comparison.notes
        if primary.image_format and not search.partial:
            notes.append(Note("Partial copies were not searched, because images this small or alike align by chance"))
        if reference_set.has_recorded_groups:
            notes.append(Note("Items were grouped by the group ids that byrote split recorded"))
        if null_distribution.pool.merged_duplicates:
            notes.append(
                Note("Duplicates cluster within one set, as after oversampling, so each was counted once in that set")
            )
        if shareable:
            return replace(result, shareable=True, notes=notes)
        notes = [replace(note, names=tuple(map(escape_surrogates, note.names))) for note in notes]
        pairs = _select_preview_pairs(result, search.whole[""].pairing.neighbor_scores.train_distances, preview_count)
        previews = map_in_threads(lambda pair: (primary if pair.overlap else comparison).make_preview(pair), pairs)
        return _attach_user_ids(replace(result, notes=notes, exhibits=list(previews)), samples_by_role)


def _select_preview_pairs(result: AuditResult, distances: np.ndarray, count: int) -> list[Pair]:
    """Select copies, taking the copied items in turn, and then the closest pair of each other training item."""
    matches, copy_counts = result.samples, Counter[Id]()
    ranks_and_samples = []
    for sample in sorted(np.flatnonzero(matches.is_copy).tolist(), key=matches.score.__getitem__):
        ranks_and_samples.append((copy_counts[matches.train_item[sample]], sample))
        copy_counts[matches.train_item[sample]] += 1
    copies = [
        Pair(
            sample,
            matches.train_item[sample],
            float(distances[sample]),
            matches.score[sample],
            matches.kind[sample] == "verbatim",
            matches.kind[sample],
            matches.overlap[sample],
        )
        for _, sample in sorted(ranks_and_samples, key=itemgetter(0))[: _COPY_PREVIEW_FACTOR * count]
    ]
    best_pair_by_item: dict[Id, Pair] = {}
    for pair in sorted(result.closest, key=lambda pair: pair.score):
        if pair.train not in copy_counts and not matches.is_copy[int(pair.generated)]:
            best_pair_by_item.setdefault(pair.train, pair)
    return copies + [*best_pair_by_item.values()][: max(count - len(copies), 0)]


def _attach_user_ids(result: AuditResult, samples_by_role: dict[str, Samples]) -> AuditResult:
    def get_item_id(samples: Samples, row: Id) -> Id:
        return escape_id(samples.ids[int(row)])

    def replace_ids(pair: Pair) -> Pair:
        return replace(
            pair,
            generated=get_item_id(samples_by_role["generated"], pair.generated),
            train=get_item_id(samples_by_role["train"], pair.train),
        )

    return replace(
        result,
        sources=[escape_surrogates(samples.source) for samples in samples_by_role.values()],
        closest=[replace_ids(pair) for pair in result.closest],
        leaks=[replace_ids(pair) for pair in result.leaks],
        verbatim=[
            VerbatimMatch(
                get_item_id(samples_by_role["generated"], match.generated),
                None if match.train is None else get_item_id(samples_by_role["train"], match.train),
                None if match.holdout is None else get_item_id(samples_by_role["holdout"], match.holdout),
            )
            for match in result.verbatim
        ],
        exhibits=[replace(preview, pair=replace_ids(preview.pair)) for preview in result.exhibits],
        samples=result.samples.with_ids(samples_by_role["generated"].ids, samples_by_role["train"].ids),
    )
