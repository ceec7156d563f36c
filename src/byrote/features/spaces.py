"""Selection of the feature space for sets in the order: training set, holdout (if any), generated samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from byrote.data.arrays import convert_array
from byrote.data.images import Images
from byrote.data.samples import Lines, Matrix, Note, Samples
from byrote.data.sequences import is_integer_valued
from byrote.data.tables import Table, make_table
from byrote.data.volumes import Volumes, resample_to_common_grid
from byrote.errors import InputError
from byrote.features.comparison import Comparison
from byrote.features.image_spaces import compare_images
from byrote.features.row_spaces import compare_integers, compare_sequences, compare_tables, compare_vectors
from byrote.runtime.progress import Progress


def build_comparison(
    input_sets: Sequence[Samples],
    space: str,
    group_column: str | None,
    progress: Progress,
    previous: Comparison | None = None,
) -> Comparison:
    """Choose a feature space and encode all sets in it.

    `previous` is a comparison of the same real sets, whose images are then not decoded again.
    """
    sets: list[Any] = [_coerce_matrix(samples, input_sets, space) for samples in input_sets]
    types = {type(samples) for samples in sets}
    if types == {Images} and space in ("auto", "pixels", "dinov2"):
        if previous and previous.replace_generated:
            return previous.replace_generated(sets[-1])
        return compare_images(sets, space == "dinov2", progress)
    if types == {Volumes} and space in ("auto", "vectors"):
        return compare_vectors(resample_to_common_grid(sets))
    if types == {Table} and space in ("auto", "symbols", "vectors"):
        return compare_tables(sets, space, group_column)
    if types <= {Matrix, Lines} and space in ("auto", "symbols", "vectors"):
        non_integer_sets = [
            samples for samples in sets if isinstance(samples, Matrix) and not is_integer_valued(samples.values)
        ]
        if non_integer_sets and (space == "symbols" or Lines in types):
            raise InputError(
                f"{non_integer_sets[0].source}: it contains non-integer values, which cannot be symbols. Round them."
            )
        if types == {Matrix}:
            _check_widths(sets)
            if non_integer_sets or space == "vectors":
                return compare_vectors(sets)
            if space == "auto":
                return compare_integers(sets)
        if space != "vectors":
            return compare_sequences(sets)
    mismatched = next((samples for samples in sets if samples.kind != sets[0].kind), None)
    if mismatched is not None:
        raise InputError(
            f"{mismatched.source} contains {mismatched.kind}, but {sets[0].source} contains {sets[0].kind}. "
            "Pass the same type of data for every set."
        )
    raise InputError(f"{sets[0].source} contains {sets[0].kind}, which --space {space} cannot compare. Omit --space.")


def _check_widths(sets: Sequence[Matrix]) -> None:
    for samples in sets:
        if (width := samples.values.shape[1]) != (expected := sets[0].values.shape[1]):
            raise InputError(
                f"{samples.source}: its shape is ({len(samples)}, {width}), but rows of {sets[0].source} have "
                f"{expected} values. Pass rows of equal length."
            )


def _coerce_matrix(samples: Samples, sets: Sequence[Samples], space: str) -> Samples:
    """Convert a `Matrix` to a table or images to match another set, or to images if it is evidently flattened ones."""
    if not isinstance(samples, Matrix) or isinstance(samples, Volumes):
        return samples
    for table in sets:
        if isinstance(table, Table) and table.frame.shape[1] == samples.values.shape[1]:
            converted = make_table(pd.DataFrame(samples.values, columns=table.frame.columns), samples.source)
            notes = [*samples.notes, Note("An array has no header, so its columns were matched by position")]
            return replace(converted, ids=samples.ids, notes=notes)
    if space == "auto" and (any(isinstance(other, Images) for other in sets) or _is_flattened_images(sets[0])):
        images = convert_array(samples.values, samples.source, "pixels")
        return replace(images, ids=samples.ids, fields=samples.fields, notes=samples.notes)
    return samples


def _is_flattened_images(samples: Samples) -> bool:
    """Detect flattened 8-bit grayscale images by the correlation of vertically adjacent pixels.

    Gray levels must not be compared as symbols: a copy with the slightest noise would share none with its source.
    """
    if not isinstance(samples, Matrix) or samples.values.dtype.kind not in "iu":
        return False
    rows = samples.values[:: len(samples) // 200 + 1]
    image_size = int(np.sqrt(samples.values.shape[1]))
    if image_size < 8 or image_size**2 != rows.shape[1]:
        return False
    if rows.min() < 0 or rows.max() > 255 or len(np.unique(rows)) <= 32:
        return False
    centered = rows - rows.mean(axis=1, keepdims=True)
    return bool((centered[:, image_size:] * centered[:, :-image_size]).mean() > 0.5 * (centered**2).mean())
