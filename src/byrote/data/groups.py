"""Group assignment of items (a patient, a video), from a column, a file name pattern or explicit ids."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from byrote.data.samples import Samples, normalize_column_name
from byrote.data.tables import Table
from byrote.errors import InputError


def compute_group_codes(splits: Sequence[Samples], rule: str | Sequence[Sequence[object]]) -> np.ndarray:
    """Compute an integer group code for each row of the training set, followed by the holdout.

    Explicit ids are passed as one sequence per split, or as one flat sequence for all rows.
    """
    rules: Sequence[Any] = [rule] * len(splits) if isinstance(rule, str) else list(rule)
    if len(rules) == sum(map(len, splits)) and all(map(pd.api.types.is_scalar, rules)) and not isinstance(rule, str):
        rules = [rules[: len(splits[0])], rules[len(splits[0]) :]][: len(splits)]
    if len(rules) != len(splits):
        raise InputError("groups must be a column name, a regular expression, or ids as (train_ids, holdout_ids).")
    names = [_get_group_names(samples, split_rule) for samples, split_rule in zip(splits, rules, strict=True)]
    if len(splits) > 1 and (shared_names := set(names[0]) & set(names[1])):
        raise InputError(
            f"{splits[1].source}: the group {min(shared_names)!r} is also in {splits[0].source}. "
            "Keep each group in one split, or omit --groups if the items were split individually."
        )
    return pd.factorize(np.array([*chain(*names)], object))[0]


def _get_group_names(samples: Samples, rule: str | Sequence[object]) -> list[str]:
    """Return each item's group name.

    `rule` is a column name, a regular expression whose first capture group (or entire match) is the name, or the ids.
    """
    values = _extract_group_values(samples, rule) if isinstance(rule, str) else pd.Series(rule).tolist()
    if len(values) != len(samples):
        raise InputError(f"{samples.source}: got {len(values)} group ids for {len(samples)} items. Pass one per item.")
    names = [
        "" if pd.isna(value) else re.sub(r"(?<=\d)\.0+$", "", unicodedata.normalize("NFC", str(value).strip()))
        for value in values
    ]
    if "" in names:
        raise InputError(
            f"{samples.source}: item {samples.ids[names.index('')]} has no group. "
            "--groups must be a column without missing values, or a pattern that matches every file name."
        )
    return names


def _extract_group_values(samples: Samples, rule: str) -> Sequence[object]:
    columns = samples.fields
    if isinstance(samples, Table):
        columns = {normalize_column_name(name): cells for name, cells in samples.frame.items()}
    if normalize_column_name(rule) in columns:
        return list(columns[normalize_column_name(rule)])
    if not isinstance(samples.ids[0], str):
        hint = f"Choose one of: {', '.join(columns)}." if columns else "Pass the ids as groups=(train, holdout)."
        raise InputError(f"{samples.source}: there is no column {rule!r} to group by. {hint}")
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise InputError(f"--groups {rule!r} is neither a column nor a regular expression ({error}).") from error
    matches = (pattern.search(str(name)) for name in samples.ids)
    return [match and match[1 if pattern.groups else 0] for match in matches]
