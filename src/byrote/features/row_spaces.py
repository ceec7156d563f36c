"""Feature spaces for tables, symbol sequences and embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import xxhash

from byrote.data.samples import EncodedSamples, Lines, Matrix, Note, fingerprint_rows, normalize_column_name
from byrote.data.tables import Table
from byrote.data.text import normalize_text
from byrote.features.columns import BIN_COUNT, MatchedTables, TextColumn, match_tables
from byrote.features.comparison import Comparison, FeatureSpace
from byrote.features.measurements import convert_to_vectors, is_mostly_measurements, may_hide_noisy_copies
from byrote.features.minhash import SHINGLE_LENGTH, SIGNATURE_LENGTH, compute_signatures
from byrote.features.parts import Parts, Sequences
from byrote.features.previews import Overlap, Pair, PairPreview
from byrote.features.tokens import MAX_ALPHABET_SIZE, encode_sequences, encode_text_column, is_signal
from byrote.runtime.hashes import hash_bytes, hash_json
from byrote.runtime.spool import convert_dtype

_MAX_PREVIEW_CELLS = 400
_SPAN_MARGIN = 8  # tokens that a preview shows on each side of a copied span
_INSPECTED_ROWS = 100
_SHINGLE_SPACE = FeatureSpace(
    "symbols",
    f"mismatches between {SIGNATURE_LENGTH} MinHashes of the text's {SHINGLE_LENGTH}-character shingles",
    False,
)


def compare_vectors(sets: Sequence[Matrix]) -> Comparison:
    arrays = [samples.values for samples in sets]
    are_all_uint8 = all(values.dtype == np.uint8 for values in arrays)
    rows = [
        values if are_all_uint8 or values.dtype.kind == "f" else convert_dtype(values, np.float32) for values in arrays
    ]
    encoded = [EncodedSamples.from_rows(values) for values in rows]
    space = FeatureSpace("vectors", f"Euclidean distance between rows of {rows[0].shape[1]:,} numbers", True)
    return Comparison(space, encoded, [hash_bytes(samples.fingerprints.tobytes()) for samples in encoded])


def compare_sequences(sets: Sequence[Matrix | Lines]) -> Comparison:
    sequences = encode_sequences(sets)

    def make_preview(pair: Pair) -> PairPreview:
        generated_codes, train_codes = sequences.codes[-1][int(pair.generated)], sequences.codes[0][int(pair.train)]
        if pair.overlap and (span := pair.overlap.span) and (train_span := pair.overlap.train_span):
            margin = min(span[0], train_span[0], _SPAN_MARGIN)
            generated_codes = generated_codes[span[0] - margin : span[1] + _SPAN_MARGIN]
            train_codes = train_codes[train_span[0] - margin :]
        length = min(len(generated_codes), len(train_codes), _MAX_PREVIEW_CELLS)
        generated_codes, train_codes = generated_codes[:length], train_codes[:length]
        cells = [[str(sequences.symbols[code]) for code in codes.tolist()] for codes in (generated_codes, train_codes)]
        displayed = [index for index, symbols in enumerate(zip(*cells, strict=True)) if any(symbols)]  # skip padding
        cells = [[row[index] for index in displayed] for row in cells]
        return PairPreview(pair, cells=cells, matching=_classify_matches((generated_codes == train_codes)[displayed]))

    space = FeatureSpace("symbols", f"mismatches between sequences of {sequences.codes[0].shape[1]:,} symbols", False)
    hashes = [
        hash_json(samples.lines)
        if isinstance(samples, Lines)
        else hash_bytes(fingerprint_rows(samples.values).tobytes())
        for samples in sets
    ]
    encoded = [EncodedSamples.from_rows(codes) for codes in sequences.codes]
    parts = Parts(sequences={"": [Sequences.from_matrix(codes, sequences.is_padded) for codes in sequences.codes]})
    comparison = Comparison(space, encoded, hashes, make_preview, parts=parts)

    def compare_shingles() -> Comparison:
        texts = ([normalize_text(line) for line in samples.lines] for samples in sets if isinstance(samples, Lines))
        signatures = [
            EncodedSamples(compute_signatures(lines), encoded_set.fingerprints)
            for lines, encoded_set in zip(texts, encoded, strict=True)
        ]
        return replace(comparison, space=_SHINGLE_SPACE, sets=signatures)

    # Inserting or deleting a word shifts all later words, so a positional comparison cannot detect that copy.
    return replace(comparison, secondary={"text": compare_shingles}) if sequences.are_words else comparison


def compare_integers(sets: Sequence[Matrix]) -> Comparison:
    """Compare integer arrays, which may be symbols or magnitudes. The more likely interpretation is the primary one."""
    real_rows = np.concatenate([samples.values[:: len(samples) // _INSPECTED_ROWS + 1] for samples in sets[:-1]])
    if len(np.unique(real_rows)) <= MAX_ALPHABET_SIZE:
        return compare_sequences(sets)
    primary, secondary = (
        (compare_vectors, compare_sequences) if is_signal(real_rows) else (compare_sequences, compare_vectors)
    )
    return replace(primary(sets), secondary={"whole numbers": partial(secondary, sets)})


def compare_tables(sets: Sequence[Table], space_name: str, group_column: str | None) -> Comparison:
    matched = match_tables(sets, group_column)
    comparisons: dict[str, Callable[[], Comparison]] = {}
    is_continuous = space_name == "vectors"
    if matched.names[0]:
        is_continuous |= space_name == "auto" and is_mostly_measurements(matched)
        comparisons["rows"] = partial(_compare_rows, sets, matched, is_continuous)
    if matched.with_unique_numbers:
        comparisons["numbers"] = partial(_compare_rows, sets, matched.with_unique_numbers, True)
    elif matched.names[0] and space_name == "auto" and not is_continuous and may_hide_noisy_copies(matched):
        comparisons["numbers"] = partial(_compare_rows, sets, matched, True)
    for column in matched.text_columns:
        comparisons[f"text of {column.names[0]}"] = partial(_compare_text_column, sets, matched, column)
    primary = comparisons.pop(next(iter(comparisons)))()
    sequences = {column.names[0]: encode_text_column(column.columns) for column in matched.text_columns}

    def make_preview(pair: Pair) -> PairPreview:
        return _preview_copied_cells(sets, matched, pair) if pair.overlap else primary.make_preview(pair)

    parts = Parts(sequences=sequences, columns=matched.cell_columns)
    return replace(primary, secondary=comparisons, parts=parts, make_preview=make_preview)


def _preview_copied_cells(sets: Sequence[Table], matched: MatchedTables, pair: Pair) -> PairPreview:
    """Preview a partial copy with its copied columns first, even those that the row comparison excludes."""
    copied_names = pair.overlap.columns if pair.overlap else []
    columns = sorted(matched.cell_columns, key=lambda column: column.name not in copied_names)[:_MAX_PREVIEW_CELLS]
    cells = []
    spans = (pair.overlap.span, pair.overlap.train_span) if pair.overlap and len(copied_names) == 1 else (None, None)
    for table, row, span in ((sets[-1], int(pair.generated), spans[0]), (sets[0], int(pair.train), spans[1])):
        frame = table.frame.iloc[row : row + 1].rename(columns=normalize_column_name)
        values = [frame[normalize_column_name(column.name)].iloc[0] for column in columns]
        if span:  # it may lie beyond the start of the text, which is all that a preview has room for
            values[0] = " ".join(str(values[0]).split()[span[0] : span[1]])
        cells.append(list(map(_format_cell, values)))
    sample_row = int(pair.generated) - len(sets[-1])
    is_same = np.array([column.codes[sample_row] == column.codes[int(pair.train)] for column in columns])
    matching = _classify_matches(is_same, np.array([column.name in copied_names for column in columns]))
    return PairPreview(pair, columns=[column.name for column in columns], cells=cells, matching=matching)


def _compare_text_column(sets: Sequence[Table], matched: MatchedTables, text_column: TextColumn) -> Comparison:
    encoded = []
    for column in text_column.columns:
        words = [*column.words, ""]  # a cell without text has the id -1
        fingerprints = np.array(
            [xxhash.xxh3_64_intdigest(word.encode(errors="surrogatepass")) for word in words], np.uint64
        )
        encoded.append(EncodedSamples(compute_signatures(words)[column.word_ids], fingerprints[column.word_ids]))

    def make_preview(pair: Pair) -> PairPreview:
        rows = {-1: int(pair.generated), 0: int(pair.train)}
        cells = [
            [_format_cell(sets[set_index].frame[text_column.names[set_index]].iloc[row])]
            for set_index, row in rows.items()
        ]
        matching = _classify_matches(np.array([pair.verbatim]), np.array([pair.distance < SIGNATURE_LENGTH / 2]))
        return PairPreview(pair, columns=text_column.names[:1], cells=cells, matching=matching)

    overlap = Overlap(round(1 / len(matched.cell_columns), 3), columns=text_column.names[:1])
    note = Note("The statistics are those of one column of free text", (text_column.names[0],))
    return Comparison(_SHINGLE_SPACE, encoded, matched.hashes, make_preview, [note, *matched.notes], overlap=overlap)


def _compare_rows(sets: Sequence[Table], matched: MatchedTables, is_continuous: bool) -> Comparison:
    column_count = len(matched.names[0])
    if is_continuous:
        rows, is_scaled = convert_to_vectors(matched)
        scaling = ", each scaled by its standard deviation" if is_scaled else ""
        space = FeatureSpace("vectors", f"Euclidean distance over {column_count:,} columns{scaling}", True)
    else:
        rows = matched.symbols
        space = FeatureSpace(
            "symbols", f"mismatches over {column_count:,} columns, with numbers in {BIN_COUNT} quantile bins", False
        )
    encoded = [
        EncodedSamples(set_rows, fingerprint_rows(values), values=values)
        for set_rows, values in zip(rows, matched.values, strict=True)
    ]
    train_order = sorted(range(column_count), key=lambda index: sets[0].frame.columns.get_loc(matched.names[0][index]))
    displayed = train_order[:_MAX_PREVIEW_CELLS]
    columns = [
        [sets[set_index].frame[matched.names[set_index][index]].array for index in displayed] for set_index in (-1, 0)
    ]

    def make_preview(pair: Pair) -> PairPreview:
        pair_rows = int(pair.generated), int(pair.train)
        cells = [
            [_format_cell(column[row]) for column in set_columns]
            for set_columns, row in zip(columns, pair_rows, strict=True)
        ]
        is_same, is_close = (
            (codes[-1][pair_rows[0]] == codes[0][pair_rows[1]])[displayed]
            for codes in (matched.values, matched.symbols)
        )
        names = [matched.names[0][index] for index in displayed]
        return PairPreview(pair, columns=names, cells=cells, matching=_classify_matches(is_same, is_close))

    return Comparison(space, encoded, matched.hashes, make_preview, matched.notes)


def _format_cell(cell: object) -> str:
    return "" if pd.isna(cell) is True else str(cell).strip()[:200]


def _classify_matches(
    is_same: np.ndarray, is_close: np.ndarray | None = None
) -> list[Literal["same", "close", "different"]]:
    pairs = zip(is_same, is_same if is_close is None else is_close, strict=True)
    return ["same" if same else "close" if close else "different" for same, close in pairs]
