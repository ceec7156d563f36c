"""Labels prompts by the model's samples, and splits them for tuning, calibration and testing."""

import numpy as np
import pandas as pd

from byrote.lab.testbed.catalog import Entry
from byrote.lab.testbed.copies import Matches

_SPLIT_FRACTIONS = {
    "memorized": {"tuning": 0.4, "test": 0.6},
    "benign": {"tuning": 0.25, "calibration": 0.35, "test": 0.4},
}


def label_prompts(entries: list[Entry], matches: Matches, seed: int) -> pd.DataFrame:
    """Label and split the prompts, given `matches` of shape (entries, samples).

    Memorized: a sample copies the prompt's source image. Benign: the source was not planted, no sample copies any
    image and, if the caption belongs to one image, under half have it as their nearest neighbor. The rest are unclear,
    in no split.
    """
    table = pd.DataFrame(entries)
    half_count = matches.ratio.shape[1] / 2
    is_source_nearest = matches.nearest == table.picture.to_numpy()[:, None]
    table["copies"] = (is_source_nearest & matches.copied).sum(1)
    is_planted = table.kind.isin(["duplicated", "template", "mixed"])
    is_biased = (table.kind == "unique") & (is_source_nearest.sum(1) >= half_count)
    table["label"] = np.select(
        [table.copies > 0, ~(matches.copied.any(1) | is_planted | is_biased)], list(_SPLIT_FRACTIONS), "unclear"
    )
    table["part"] = ""
    rng = np.random.default_rng([seed, 1])
    table = table.iloc[rng.permutation(len(table))].reset_index(drop=True)
    for label, fractions in _SPLIT_FRACTIONS.items():
        rows = table.index[table.label == label]
        split_indices = np.searchsorted(
            np.cumsum([*fractions.values()]), (np.arange(len(rows)) + 0.5) / max(len(rows), 1)
        )
        table.loc[rows, "part"] = np.array([*fractions])[split_indices]
    return table
