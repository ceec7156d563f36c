"""Detection of copies that an edit, slight noise or another encoding would hide from a positional comparison."""

import string
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import byrote
from byrote.data.reading import read_samples
from byrote.features.minhash import SHINGLE_LENGTH, compute_signatures


def make_texts(rng, count, word_count=10, letters=string.ascii_lowercase):
    return [" ".join(map("".join, words)) for words in rng.choice(list(letters), (count, word_count, 5))]


def make_reviews(rng, count=400):
    return pd.DataFrame({"stars": rng.integers(1, 6, count), "review": make_texts(rng, count)})


def make_visits(rng, count=500):
    start = pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.choice(10**8, count, replace=False), unit="s")
    return pd.DataFrame({"start": start, "site": rng.choice(list("abcd"), count), "paid": rng.random(count) < 0.5})


def test_signatures_estimate_the_jaccard_similarity_of_shingles(rng):
    def compute_jaccard(*texts):
        first, second = (
            {f" {text} "[i : i + SHINGLE_LENGTH] for i in range(len(text) + 3 - SHINGLE_LENGTH)} for text in texts
        )
        return len(first & second) / len(first | second)

    originals = make_texts(rng, 300)
    edited = [
        text[offset:] + other[:offset]
        for text, other, offset in zip(originals, make_texts(rng, 300), range(300), strict=True)
    ]
    errors = (compute_signatures(originals) == compute_signatures(edited)).mean(axis=1) - [
        *map(compute_jaccard, originals, edited)
    ]
    assert (abs(errors.mean()) < 0.01, np.abs(errors).max() < 0.3) == (True, True)


@given(st.lists(st.text(max_size=20), min_size=1, max_size=5))
def test_signature_is_independent_of_other_texts(texts):
    assert (compute_signatures(texts) == [compute_signatures([text])[0] for text in texts]).all()


@pytest.mark.parametrize(
    "edit", [lambda text: text.split(" ", 1)[1], lambda text: f"Re: {text}!", lambda text: text[:20] + text[21:]]
)
@pytest.mark.parametrize("has_holdout", [False, True])
def test_edited_free_text_is_copying_and_its_column_is_named(rng, edit, has_holdout):
    train, samples, holdout = (make_reviews(rng) for _ in range(3))
    samples.loc[:19, "review"] = train.review[:20].map(edit)
    result = byrote.audit(train, samples, holdout if has_holdout else None)
    assert (result.verdict, result.notes[0].names) == ("copying", ("review",))
    assert {(pair.generated, pair.train) for pair in result.closest[:20]} == {(row, row) for row in range(20)}
    assert result.exhibits[0].cells[1][0] == train.review[result.exhibits[0].pair.train]
    assert result.samples.count_copied_columns() == [("review", 20)]


def test_one_edited_text_turns_negative_verdict_inconclusive(rng):
    train, samples, holdout = (make_reviews(rng) for _ in range(3))
    assert byrote.audit(train, samples, holdout).verdict == "no_bias_detected"
    samples.loc[0, "review"] = train.review[0] + " too"
    assert byrote.audit(train, samples, holdout).verdict == "inconclusive"


def test_new_text_does_not_hide_copies_of_the_other_columns(rng):
    train, samples, holdout = (
        pd.DataFrame(rng.integers(6, size=(400, 12))).assign(name=make_texts(rng, 400, 2)) for _ in range(3)
    )
    samples.iloc[:20, :12] = train.iloc[:20, :12]
    result = byrote.audit(train, samples, holdout)
    assert (result.verdict, result.verbatim_train) == ("copying", 20)


def test_lines_without_their_first_word_are_copying(rng):
    train, samples, holdout = (make_texts(rng, 300) for _ in range(3))
    assert byrote.audit(train, [line[6:] for line in train[:20]] + samples, holdout).verdict == "copying"


@pytest.mark.parametrize("transform", [str.upper, lambda text: unicodedata.normalize("NFD", text)])
@pytest.mark.parametrize("word_count", [1, 6])
def test_case_and_unicode_form_do_not_matter_in_lines(rng, transform, word_count):
    train, samples, holdout = (make_texts(rng, 100, word_count, "abcdefghéñöß한글") for _ in range(3))
    assert byrote.audit(train, [*map(transform, train[:30]), *samples], holdout).verbatim_train == 30


@pytest.mark.parametrize("encode", [lambda times: times, lambda times: times.astype("datetime64[s]").astype("int64")])
def test_timestamps_shifted_by_seconds_are_copying(rng, encode):
    train, unseen, holdout = (make_visits(rng) for _ in range(3))
    copies = train[:60].assign(start=train.start[:60] + pd.to_timedelta(rng.integers(1, 30, 60), unit="s"))
    verdicts = [
        byrote.audit(*(table.assign(start=encode(table.start)) for table in (train, samples, holdout))).verdict
        for samples in (pd.concat([copies, unseen]), unseen)
    ]
    assert verdicts == ["copying", "no_bias_detected"]


DATE_ENCODINGS = {
    "serial": lambda times: (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1),
    "seconds": lambda times: times.astype("datetime64[s]").astype("int64"),
    "milliseconds": lambda times: times.astype("datetime64[ms]").astype("int64"),
    "digits": lambda times: times.dt.strftime("%Y%m%d"),
}


@pytest.mark.parametrize("encoding", DATE_ENCODINGS)
@pytest.mark.parametrize("changed_index", range(3))
def test_dates_stored_as_numbers_in_one_table_give_same_result(rng, tmp_path, encoding, changed_index):
    train, unseen, holdout = (make_visits(rng, 200) for _ in range(3))
    tables = [train, pd.concat([train[:30], unseen]), holdout]
    if encoding == "digits":
        tables = [table.assign(start=table.start.dt.floor("D")) for table in tables]
    expected = byrote.audit(*tables)
    tables[changed_index].assign(start=DATE_ENCODINGS[encoding](tables[changed_index].start)).to_csv(
        tmp_path / "set.csv", index=False
    )
    tables[changed_index] = tmp_path / "set.csv"
    result = byrote.audit(*tables)
    assert (result.verbatim_train >= 30, result.checks) == (True, expected.checks)


@pytest.mark.parametrize("cells", [np.arange(200) * 7.5, [f"week {number}" for number in range(200)]])
def test_dates_that_cannot_be_aligned_are_an_error(rng, cells):
    train, samples, holdout = (make_visits(rng, 200) for _ in range(3))
    with pytest.raises(byrote.InputError, match=r"column 'start' has values such as .* where train has dates"):
        byrote.audit(train, samples.assign(start=cells), holdout)


@pytest.mark.parametrize(("is_smooth", "space"), [(True, "vectors"), (False, "symbols")])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_integers_with_noise_are_copying(rng, is_smooth, space, convert):
    values = rng.standard_normal((3, 400, 48))
    train, samples, holdout = (10 * (values.cumsum(axis=2) if is_smooth else 2 * values)).astype(np.int16)
    baseline = byrote.audit(*map(convert, (train, samples, holdout)))
    assert (baseline.verdict, baseline.space) == ("no_bias_detected", space if convert is np.asarray else "symbols")
    samples[:20] = train[:20] + rng.choice([-2, -1, 1, 2], (20, 48))
    result = byrote.audit(*map(convert, (train, samples, holdout)))
    assert (result.verdict, result.space) == ("copying", "vectors")


def test_padded_token_ids_are_symbols(rng):
    tokens = rng.integers(1, 5000, (3, 100, 40)) * (np.arange(40) < rng.integers(5, 20, (3, 100, 1)))
    assert byrote.audit(*tokens).space == "symbols"


@pytest.mark.parametrize(
    ("footer", "record_count"),
    [
        ("Total,{sum},\n", 30),
        ("GESAMT:,1234,7\n", 30),
        (",{sum},\n", 30),
        ("Everyone,{sum},90\n", 30),
        ("---,---,---\nAverage,25.5,3\nGrand Total,{sum},90\n", 30),
        ("Total Recall,12,3\n", 31),
        ("shop 99,5000,3\n", 31),
    ],
)
def test_summary_rows_are_not_records(tmp_path, footer, record_count):
    records = "".join(f"shop {row},{11 + row},3\n" for row in range(30))
    (tmp_path / "sales.csv").write_text("shop,sales,staff\n" + records + footer.format(sum=sum(range(11, 41))))
    table = read_samples(tmp_path / "sales.csv", "train")
    assert (len(table), len(table.frame), bool(table.notes)) == (record_count, record_count, record_count == 30)


def test_category_named_total_is_not_dropped():
    assert len(read_samples(pd.DataFrame({"sex": ["female", "male", "Total"] * 5, "rate": range(15)}), "train")) == 15
