"""Leave-one-word-out ablations of a prompt."""

import numpy as np

_MAX_PART_COUNT = 40


def list_word_ablations(prompt: str) -> list[tuple[str, str]]:
    """List each word, or in a long prompt each run of words, with the prompt without it."""
    words = prompt.split() or [""]
    parts = [" ".join(run) for run in np.array_split(np.array(words, object), min(len(words), _MAX_PART_COUNT))]
    return [(part, " ".join(parts[:index] + parts[index + 1 :])) for index, part in enumerate(parts)]
