"""Exclusion of memorized prompts from the benign ones. A few would otherwise set the threshold above most others."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

_FENCE_QUANTILE, _FENCE_FACTOR = 0.8, 5  # the quantile hardly moves with 5% of outliers
_MAX_EXCLUDED_FRACTION = 0.1  # limits the cost, and the false-positive rate of a model whose images always look alike


def find_memorized_prompts(
    ranked_scores: Mapping[str, float], confirm: Callable[[Sequence[str]], list[str]]
) -> list[str]:
    """List the prompts whose score is an outlier and whose images repeat. `ranked_scores` is in descending order.

    Each condition alone also holds for some benign prompts, whose exclusion would raise the false-positive rate.
    """
    median, upper = np.quantile([*ranked_scores.values()], [0.5, _FENCE_QUANTILE])
    outliers = [prompt for prompt, score in ranked_scores.items() if score > median + _FENCE_FACTOR * (upper - median)]
    outliers = outliers[: int(_MAX_EXCLUDED_FRACTION * len(ranked_scores))]
    return [prompt for prompt, kind in zip(outliers, confirm(outliers), strict=True) if kind != "not confirmed"]
