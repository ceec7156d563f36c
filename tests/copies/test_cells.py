"""Copied rare values of tables."""

import numpy as np
import pandas as pd
import pytest

import byrote

LETTERS = str.maketrans("0123456789", "abcdefghij")


@pytest.fixture
def tables(rng):
    """Train, samples and holdout, of 1,000 rows each."""
    count = 3_000
    table = pd.DataFrame({f"answer_{index}": rng.choice(list("abcdef"), count) for index in range(10)}).assign(
        email=["".join(letters) + "@example.org" for letters in rng.choice(list("abcdefghijklmnop"), (count, 9))],
        customer_id=rng.integers(10**10, 10**11, count),
        birth_day=rng.integers(3_000, size=count),
        postcode=rng.integers(400, size=count),
    )
    return [table[start : start + 1_000].reset_index(drop=True) for start in range(0, count, 1_000)]


@pytest.mark.parametrize("has_holdout", [True, False])
@pytest.mark.parametrize(("names", "count"), [(["email"], 10), (["customer_id"], 10), (["birth_day", "postcode"], 100)])
def test_rare_values_are_copying_and_their_columns_are_named(tables, names, count, has_holdout):
    train, samples, holdout = tables
    samples.loc[: count - 1, names] = train.loc[: count - 1, names]
    result = byrote.audit(train, samples, holdout if has_holdout else None)
    assert result.verdict == "copying" and all(result.samples.is_copy[:count]) and result.near_copies <= 1.1 * count
    assert np.mean(np.equal(result.samples.train_item[:count], range(count))) >= 0.98
    assert {name for name, _ in result.samples.count_copied_columns()[: len(names)]} == set(names)
    assert set(result.exhibits[0].columns[: len(names)]) == set(names)


def test_independent_rows_pass(tables):
    result = byrote.audit(*tables)
    assert (result.verdict, result.near_copies) == ("no_bias_detected", 0)


def test_one_identifier_prevents_a_pass(tables):
    tables[1].loc[0, "email"] = tables[0].email[5]
    result = byrote.audit(*tables)
    assert (result.verdict, result.near_copies) == ("inconclusive", 1)


@pytest.mark.parametrize("format_number", [int, "P{:05}".format, "user{}".format, lambda number: 3_600 * number])
def test_a_counter_that_the_generator_restarts_is_no_leak(tables, format_number):
    for table, start in zip(tables, (0, 0, 1_000), strict=True):
        table["record_id"] = [format_number(start + row) for row in range(1_000)]
    assert byrote.audit(*tables).near_copies == 0


def test_a_shareable_result_names_no_column(tables, tmp_path):
    tables[1].loc[:20, "email"] = tables[0].email[:21]
    assert byrote.audit(*tables, shareable=True, out=tmp_path).near_copies == 21
    assert not any(b"email" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize("format_value", [lambda value: f"SKU-{value}", lambda value: str(value).translate(LETTERS)])
def test_a_catalog_that_a_small_table_never_repeats_is_no_identifier(tables, rng, format_value):
    catalog = list(map(format_value, rng.integers(10**9, 10**10, 500)))
    train, samples = tables[0][:30].assign(product=catalog[:30]), tables[1].assign(product=rng.choice(catalog, 1_000))
    assert byrote.audit(train, samples).verdict == "inconclusive"
