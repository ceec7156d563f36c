"""Text normalization, and detection of free-text columns."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_MIN_MEAN_LENGTH = 10
_MAX_INSPECTED_TEXTS = 1_000
_DIGITS = re.compile(r"\d+")


def normalize_text(text: str) -> str:
    """Remove the differences of Unicode form and letter case."""
    return (
        text.lower()
        if text.isascii()
        else unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    )


def is_free_text(distinct_texts: Sequence[str], row_count: int) -> bool:
    """Check whether a column's values are long and varied, unlike categories and counters such as `user_0017`."""
    texts = distinct_texts[:: len(distinct_texts) // _MAX_INSPECTED_TEXTS + 1]
    mean_length = sum(map(len, texts)) / max(len(texts), 1)
    # With few rows, the values of a categorical column can all be distinct too.
    is_varied = len(distinct_texts) > np.clip(row_count / 2, 20, 100) or (
        len(distinct_texts) == row_count and mean_length >= 3 * _MIN_MEAN_LENGTH
    )
    return bool(is_varied) and mean_length >= _MIN_MEAN_LENGTH and len({_DIGITS.sub("", text) for text in texts}) > 3
