"""Parsing of text lines as symbol sequences or numeric arrays."""

import re
from collections.abc import Sequence

import numpy as np

from byrote.data.arrays import convert_array
from byrote.data.samples import Lines, Samples
from byrote.errors import InputError
from byrote.runtime.spool import iterate_blocks

SEPARATOR = re.compile(r"[\s,;]+")


def parse_lines(text_lines: Sequence[str], source: str, space: str) -> Samples:
    """Parse lines as an array if all have the same count of numbers, and otherwise as `Lines`.

    Ids are 0-based line numbers. Blank lines are skipped.
    """
    ids = [index for index, line in enumerate(text_lines) if line.strip()]
    lines = [text_lines[index].strip() for index in ids]
    if not lines:
        raise InputError(f"{source}: the text is empty. Pass at least one item.")
    try:
        values = np.loadtxt([SEPARATOR.sub(" ", line) for line in lines], ndmin=2, comments=None)
    except ValueError:
        values = np.empty((0, 0))
    if values.shape[1] < 2:
        return Lines(source=source, ids=ids, lines=lines)
    samples = convert_array(values.astype(np.int64) if is_integer_valued(values) else values, source, space)
    samples.ids = ids
    return samples


def is_integer_valued(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or all(
        bool(((np.abs(rows) < np.float32(2**62)) & (rows == np.floor(rows))).all()) for rows in iterate_blocks(values)
    )
