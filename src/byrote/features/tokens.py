"""A shared encoding of text lines and integer arrays as sequences of symbols."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from byrote.data.cells import Column
from byrote.data.samples import Lines, Matrix
from byrote.data.sequences import SEPARATOR
from byrote.data.text import normalize_text
from byrote.errors import InputError
from byrote.features.parts import Sequences
from byrote.runtime.spool import map_blocks

MAX_CELLS = 2**31  # total for all sequences, padded to the longest
MAX_ALPHABET_SIZE = 10  # integers with more distinct values may be magnitudes rather than symbols
_INTEGER_AS_FLOAT = re.compile(r"([-+]?\d+)\.0*")


@dataclass(frozen=True)
class EncodedSequences:
    codes: list[np.ndarray]  # one array (n, length) per set
    symbols: Sequence[object]  # the symbol of each code
    are_words: bool = False
    is_padded: bool = False  # with code 0


def is_signal(rows: np.ndarray) -> bool:
    """Check whether integers change in small steps along a row, as measurements do and token ids do not."""
    values = rows.astype(np.float64)
    shuffled = np.random.default_rng(0).permutation(values.ravel())
    # Padding and runs of one symbol repeat a value, which says nothing about an order among the values.
    steps, random_steps = (
        np.abs(differences[differences != 0]) for differences in (np.diff(values), np.diff(shuffled))
    )
    return bool(len(steps) and 2 * steps.mean() < random_steps.mean())


def encode_sequences(sets: Sequence[Matrix | Lines]) -> EncodedSequences:
    matrices = [samples.values for samples in sets if isinstance(samples, Matrix)]
    if len(matrices) == len(sets) and len({values.shape[1] for values in matrices}) == 1:
        low, high = (min(int(values.min()) for values in matrices), max(int(values.max()) for values in matrices))
        if all(values.dtype == np.uint8 for values in matrices):
            return EncodedSequences(matrices, range(256))  # already valid codes, and possibly too large to copy
        if high - low < 2**31 - 1:
            dtype = np.min_scalar_type(high - low)
            codes = [
                map_blocks(values, lambda rows: (rows.astype(np.int64) - low).astype(dtype)) for values in matrices
            ]
            return EncodedSequences(codes, range(low, high + 1))
    return _encode_tokens(sets)


def _encode_tokens(sets: Sequence[Matrix | Lines]) -> EncodedSequences:
    """Encode words if most lines contain separators, and otherwise characters. Code 0 pads the shorter lines."""
    lines = [line for samples in sets if isinstance(samples, Lines) for line in samples.lines]
    has_matrix = any(isinstance(samples, Matrix) for samples in sets)
    separated_count = sum(bool(SEPARATOR.search(line)) for line in lines)
    use_separators = separated_count > (0 if has_matrix else len(lines) / 2)
    rows = [_tokenize_samples(samples, use_separators) for samples in sets]
    lengths = np.array([len(row) for row in chain(*rows)])
    if len(lengths) * lengths.max() > MAX_CELLS:
        longest_set = max(zip(sets, rows, strict=True), key=lambda pair: max(map(len, pair[1])))[0]
        raise InputError(
            f"{longest_set.source}: a line of {lengths.max():,} symbols is too long to compare. "
            "Split it into shorter lines."
        )
    tokens = set(chain.from_iterable(chain(*rows)))
    canonical = {token: match[1] if (match := _INTEGER_AS_FLOAT.fullmatch(token)) else token for token in tokens}
    code_by_symbol = {symbol: code for code, symbol in enumerate(sorted(set(canonical.values())), 1)}
    codes = np.zeros((len(lengths), lengths.max()), np.min_scalar_type(len(code_by_symbol)))
    codes[np.arange(lengths.max()) < lengths[:, None]] = [
        code_by_symbol[canonical[token]] for row in chain(*rows) for token in row
    ]
    end_rows = np.cumsum([len(samples) for samples in sets])
    return EncodedSequences(
        np.split(codes, end_rows[:-1]), ["", *code_by_symbol], use_separators and not has_matrix, True
    )


def encode_text_column(columns: Sequence[Column]) -> list[Sequences]:
    """Encode each cell of one column of several tables as a sequence of words."""
    code_by_word: dict[str, int] = {}
    sets = []
    for column in columns:
        texts = [[code_by_word.setdefault(word, len(code_by_word)) for word in text.split()] for text in column.words]
        cells = [texts[text_id] if text_id >= 0 else [] for text_id in column.word_ids.tolist()]
        sets.append(Sequences(np.fromiter(chain(*cells), np.uint32), np.cumsum([0, *map(len, cells)])))
    return sets


def _tokenize_samples(samples: Matrix | Lines, use_separators: bool) -> Sequence[Sequence[str]]:
    if isinstance(samples, Matrix):
        return [[str(int(value)) for value in row] for row in samples.values.tolist()]
    lines = map(normalize_text, samples.lines)
    return list(map(SEPARATOR.split, lines) if use_separators else lines)
