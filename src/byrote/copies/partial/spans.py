"""Copied spans of sequences: seeds by rolling hashes at every offset, extended to the longest shared span.

The queries' seeds are indexed and the pool is streamed past them, so memory grows with the queries alone.
"""

import math
from collections.abc import Sequence

import numpy as np

from byrote.copies.partial.contract import CANDIDATE_COUNT, Candidates
from byrote.features.parts import Parts, Sequences
from byrote.features.pool import Pool
from byrote.features.previews import Overlap
from byrote.runtime.context import RunContext
from byrote.runtime.jit import jit_kernel, make_read_only
from byrote.runtime.spool import concatenate_blocks, convert_dtype, iterate_blocks

_MIN_SPAN_LENGTH = 16
_CHANCE_RATE = 1e-4  # per query, of a span of the minimum length between independent tokens
_MIN_COMMON_COUNT, _COMMON_FRACTION = 8, 0.005  # a seed in more items than both is boilerplate
_BATCH_TOKENS = 2**22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class SpanMatcher:
    """Matches the sequences of a pool, or of its column `name`."""

    query_count, min_copy_strength, prior_query_count = 2_000, 1.0, 0

    def __init__(self, pool: Pool, real: Sequence[Sequences], name: str, test_count: int) -> None:
        self.subject, self.column_names, self.test_count = "a span of tokens", (name,) * bool(name), test_count
        self._name, self._order = name, pool.order
        lengths = np.concatenate([np.diff(split.offsets) for split in real])
        tokens = concatenate_blocks(block.astype(np.uint32) for split in real for block in iterate_blocks(split.tokens))
        self._sequences = Sequences(tokens, np.cumulative_sum(lengths, include_initial=True))
        hashes = _hash_sequences(*self._sequences)
        self._owners = pool.unit_of_row if pool.is_grouped else np.unique(hashes, return_inverse=True)[1]
        self._common_count = max(_MIN_COMMON_COUNT, int(_COMMON_FRACTION * (self._owners.max() + 1)))
        counts = np.unique(tokens[:: len(tokens) // 100_000 + 1], return_counts=True)[1]
        collision_rate = np.clip(np.square(counts / max(int(counts.sum()), 1)).sum(), 1e-9, 0.999)
        pair_count = max(len(tokens) * lengths.mean(), 1)
        self.min_length = max(_MIN_SPAN_LENGTH, math.ceil(math.log(_CHANCE_RATE / pair_count, collision_rate)))

    def match_samples(self, parts: Parts, context: RunContext) -> Candidates:
        samples = parts.sequences[self._name][-1]
        count = len(samples.offsets) - 1
        return self._match(samples, np.arange(count), np.full(count, -1))

    def match_pool_rows(self, rows: np.ndarray, context: RunContext) -> Candidates:
        return self._match(self._sequences, rows, self._owners[rows])

    def _match(self, sequences: Sequences, rows: np.ndarray, excluded: np.ndarray) -> Candidates:
        starts, lengths = sequences.offsets[rows], np.diff(sequences.offsets)[rows]
        # Columns: pool row, count of informative tokens, start in the query, start in the row, length.
        spans = np.zeros((len(rows), CANDIDATE_COUNT, 5), np.int64)
        spans[..., 0] = -1
        eligible = np.flatnonzero(lengths >= self.min_length)
        batch_ids = np.cumsum(lengths[eligible]) // _BATCH_TOKENS
        tokens = make_read_only(convert_dtype(sequences.tokens, np.uint32))
        for batch in np.split(eligible, np.flatnonzero(np.diff(batch_ids)) + 1) if len(eligible) else []:
            queries = tokens, starts[batch], lengths[batch], excluded[batch]
            pool = *self._sequences, self._order, self._owners
            spans[batch] = _find_spans(queries, pool, self.min_length, self._common_count)

        def describe(query: int, rank: int) -> Overlap:
            _, _, start, train_start, length = spans[query, rank].tolist()
            return Overlap(
                round(length / int(lengths[query]), 3),
                span=(start, start + length),
                train_span=(train_start, train_start + length),
                columns=list(self.column_names),
            )

        return Candidates(spans[..., 0], spans[..., 1] / self.min_length, describe)


@jit_kernel()
def _hash_seeds(tokens: np.ndarray, length: int) -> np.ndarray:
    """Hash every run of `length` tokens. No hash is 0."""
    hashes = np.empty(max(len(tokens) - length + 1, 0), np.uint64)
    value, power = np.uint64(0), np.uint64(1)
    for index in range(len(tokens)):
        value = value * _MULTIPLIER + np.uint64(tokens[index])
        if index < length:
            power *= _MULTIPLIER
        else:
            value -= power * np.uint64(tokens[index - length])
        if index >= length - 1:
            hashes[index - length + 1] = (value ^ value >> np.uint64(32)) * _MULTIPLIER | np.uint64(1)
    return hashes


@jit_kernel()
def _hash_sequences(tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        length = offsets[row + 1] - offsets[row]
        if length:
            hashes[row] = _hash_seeds(tokens[offsets[row] : offsets[row + 1]], length)[0]
    return hashes


@jit_kernel()
def _find_slot(table: np.ndarray, value: np.uint64) -> int:
    """Find the slot of `value` in an open-addressing table whose size is a power of 2, or else an empty slot."""
    slot = int(np.int64(value >> np.uint64(32))) & len(table) - 1
    while table[slot] and table[slot] != value:
        slot = slot + 1 & len(table) - 1
    return slot


@jit_kernel()
def _find_spans(queries: tuple, pool: tuple, seed_length: int, common_count: int) -> np.ndarray:
    query_tokens, starts, lengths, excluded = queries
    tokens, offsets, order, owners = pool
    table = np.zeros(2 ** int(np.log2(lengths.sum()) + 2), np.uint64)
    seed_ids, seed_count = np.empty(len(table), np.int32), 0
    for query in range(len(starts)):
        for value in _hash_seeds(query_tokens[starts[query] : starts[query] + lengths[query]], seed_length):
            slot = _find_slot(table, value)
            if not table[slot]:
                table[slot], seed_ids[slot], seed_count = value, seed_count, seed_count + 1

    # For each seed, count the owners that have it, and keep the first few in the pool's random order.
    owner_counts = np.zeros(seed_count, np.int32)
    occurrences = np.empty((seed_count, CANDIDATE_COUNT + 1, 2), np.int64)
    last_rows = np.full(seed_count, -1, np.int32)
    for row in order:
        for position, value in enumerate(_hash_seeds(tokens[offsets[row] : offsets[row + 1]], seed_length)):
            slot = _find_slot(table, value)
            if not table[slot] or last_rows[seed_ids[slot]] == row:
                continue
            seed = seed_ids[slot]
            last_rows[seed], is_new = row, True
            for index in range(min(owner_counts[seed], CANDIDATE_COUNT + 1)):
                is_new &= owners[occurrences[seed, index, 0]] != owners[row]
            if is_new and owner_counts[seed] <= CANDIDATE_COUNT:
                occurrences[seed, owner_counts[seed], 0], occurrences[seed, owner_counts[seed], 1] = row, position
            owner_counts[seed] += is_new

    spans = np.zeros((len(starts), CANDIDATE_COUNT, 5), np.int64)
    spans[:, :, 0] = -1
    for query in range(len(starts)):
        sequence = query_tokens[starts[query] : starts[query] + lengths[query]]
        seeds = np.array([seed_ids[_find_slot(table, value)] for value in _hash_seeds(sequence, seed_length)])
        # Boilerplate and repeats of the previous token, such as padding, are no evidence.
        is_informative = np.ones(len(sequence), np.bool_)
        is_informative[1:] = sequence[1:] != sequence[:-1]
        for common in np.flatnonzero(owner_counts[seeds] > common_count):
            is_informative[common : common + seed_length] = False
        ends = {(-1, 0): 0}  # of the last span with each row and offset
        for position in range(len(seeds)):
            if owner_counts[seeds[position]] > common_count:
                continue
            for index in range(min(owner_counts[seeds[position]], CANDIDATE_COUNT + 1)):
                row = occurrences[seeds[position], index, 0]
                shift = occurrences[seeds[position], index, 1] - position
                if owners[row] == excluded[query] or ((row, shift) in ends and position < ends[row, shift]):
                    continue
                start, end = _extend_span(sequence, tokens[offsets[row] : offsets[row + 1]], position, shift)
                ends[row, shift] = end
                _insert_span(spans[query], (row, is_informative[start:end].sum(), start, start + shift, end - start))
    return spans


@jit_kernel()
def _extend_span(sequence: np.ndarray, other: np.ndarray, position: int, shift: int) -> tuple[int, int]:
    start = end = position
    while min(start, start + shift) > 0 and sequence[start - 1] == other[start - 1 + shift]:
        start -= 1
    while end < min(len(sequence), len(other) - shift) and sequence[end] == other[end + shift]:
        end += 1
    return start, end


@jit_kernel()
def _insert_span(spans: np.ndarray, span: tuple) -> None:
    """Keep `spans` sorted by their count of informative tokens, with one for each row."""
    rank = len(spans) - 1
    for index in range(len(spans)):
        rank = index if spans[index, 0] == span[0] else rank
    if span[1] > spans[rank, 1]:
        while rank and span[1] > spans[rank - 1, 1]:
            spans[rank] = spans[rank - 1]
            rank -= 1
        for field in range(5):
            spans[rank, field] = span[field]
