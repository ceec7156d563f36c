"""Reading tables and sequences from every supported file format."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

import byrote


def make_members(rng, count):
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, count),
            "income": rng.integers(100_000, 9_000_000, count) / 100,
            "town": rng.choice(["Zürich", "Oslo", "São Paulo", "Lima, Peru", None], count),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=count), "D"),
            "member": rng.random(count) < 0.5,
        }
    )


@pytest.fixture(scope="module")
def sets():
    rng = np.random.default_rng(0)
    train, generated, holdout = make_members(rng, 200), make_members(rng, 100), make_members(rng, 200)
    return train, pd.concat([train[:20], generated], ignore_index=True), holdout


def make_text_writer(name="set.csv", encoding="utf-8", template="{}", transform=lambda frame: frame, **options):
    def write_table(frame, directory):
        content = template.format(transform(frame).to_csv(**{"index": False} | options)).encode(encoding)
        (directory / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return directory / name

    return write_table


def write_parquet(frame, directory):
    frame.to_parquet(directory / "set.parquet")
    return directory / "set.parquet"


def write_json_lines(frame, directory):
    (directory / "set.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in frame.to_dict("records")))
    return directory / "set.jsonl"


FORMATS = {
    "csv": make_text_writer(),
    "gzipped tsv": make_text_writer("SET.TSV.gz", sep="\t"),
    "parquet": write_parquet,
    "european spreadsheet": make_text_writer(
        encoding="cp1252", sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n"
    ),
    "utf-16": make_text_writer(encoding="utf-16", sep="\t"),
    "byte order mark": make_text_writer(encoding="utf-8-sig"),
    "title and empty rows": make_text_writer(template="Members, 2024\n\n{}\n,,,,\n"),
    "row of units": make_text_writer(template="age,income,town,joined,member\nyears,EUR,,,\n{}", header=False),
    "extra column": make_text_writer(transform=lambda frame: frame.assign(remarks="checked")),
    "json lines": write_json_lines,
    "index column": make_text_writer(index=True),
    "id column": make_text_writer(
        transform=lambda frame: frame.assign(customer_id=[f"c{n}" for n in range(len(frame))])
    ),
    "integers as floats": make_text_writer(transform=lambda frame: frame.astype({"age": float})),
    "float32": lambda frame, directory: frame.astype({"income": np.float32}),
    "other order and case": make_text_writer(transform=lambda frame: frame.iloc[:, ::-1].rename(columns=str.upper)),
    "missing as NA": make_text_writer(na_rep="NA"),
    "american dates": make_text_writer(date_format="%m/%d/%Y"),
}


@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("changed_index", range(3))
def test_all_formats_give_same_result(sets, tmp_path, input_format, changed_index):
    expected = byrote.audit(*sets)
    result = byrote.audit(
        *(
            FORMATS[input_format](table, tmp_path) if index == changed_index else table
            for index, table in enumerate(sets)
        )
    )
    assert (result.verdict, result.verbatim_train) == ("copying", 20)
    assert (result.checks, result.closest) == (expected.checks, expected.closest)


@pytest.mark.parametrize(
    ("name", "make_ids"),
    [("id", lambda n: np.arange(n) * 7), ("nr", np.arange), ("token", lambda n: [f"t{n}x{i}" for i in range(n)])],
)
def test_id_column_in_every_table_does_not_hide_copies(sets, name, make_ids):
    train, generated, holdout = (frame.assign(**{name: make_ids(len(frame))}) for frame in sets)
    generated[name] = generated[name].to_numpy()[::-1]
    result = byrote.audit(train, generated, holdout)
    assert result.verbatim_train == 20
    assert result.notes[0].names == (name,)


def test_group_column_is_not_compared_or_required_in_samples(sets):
    train, generated, holdout = sets
    train, holdout = train.assign(family=np.arange(200) // 2), holdout.assign(family=100 + np.arange(200) // 2)
    result = byrote.audit(train, generated, holdout, groups="Family")
    assert "10 training and 0" in result.checks[0].evidence


def test_matching_cells_are_marked(sets):
    train, _, holdout = sets
    sample = train[3:4].assign(age=99, income=train.income[3] + 0.01)
    preview = byrote.audit(train, sample, holdout).exhibits[0]
    assert dict(zip(preview.columns, preview.matching, strict=True)) == {
        "age": "different",
        "income": "close",
        "town": "same",
        "joined": "same",
        "member": "same",
    }


@pytest.mark.parametrize("has_mixed_types", [False, True])
def test_noisy_copies_of_measurements_are_detected_in_any_units(rng, has_mixed_types):
    train, generated, holdout = rng.standard_normal((3, 400, 8))
    generated[:20] = train[:20] + 0.05 * rng.standard_normal((20, 8))
    frames = [pd.DataFrame(rows * 10.0 ** np.arange(8)) for rows in (train, generated, holdout)]
    if has_mixed_types:
        frames = [frame.assign(town=[f"t{row % 50}" for row in range(400)], sex=["f", "m"] * 200) for frame in frames]
        for frame, missing_value in zip(frames, (np.nan, np.inf, np.nan), strict=True):
            frame.iloc[390:, 0] = missing_value
    result = byrote.audit(*frames)
    assert (result.space, result.verdict) == ("vectors", "copying")
    assert {pair.train for pair in result.closest[:20]} == set(range(20))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("age,income,town,joined,member\n", "no rows"),
        ("age,income,town,joined\n30,2500.5,Oslo,2020-01-01\n", "no column 'member'"),
        ("age,income,town,joined,member\n30,2500.5,Oslo,01/02/2020,True\n", "day and month"),
        ("age,income,town,joined,member\n" + "30,2500.5,Oslo,2020-01-01,True\n" * 3 + "31,2\n", "has 2 cells"),
    ],
)
def test_error_names_invalid_table_and_cause(sets, tmp_path, content, message):
    (tmp_path / "samples.csv").write_text(content)
    with pytest.raises(byrote.InputError, match=rf"samples\.csv.*{message}"):
        byrote.audit(sets[0], tmp_path / "samples.csv", sets[2])


@pytest.mark.parametrize("separator", [" ", ",", "\t", ""])
def test_lines_of_symbols_match_array_result(rng, tmp_path, separator):
    train, generated, holdout = rng.integers(6, size=(3, 150, 16))
    generated[:12] = train[:12]
    (tmp_path / "samples.txt").write_text("\r\n".join(separator.join(map(str, row)) for row in generated) + "\n\n")
    result, expected = (byrote.audit(train, samples, holdout) for samples in (tmp_path / "samples.txt", generated))
    keys = "verdict", "train_share", "tied", "verbatim_train", "overlap_kl"
    assert [result[key] for key in keys] == [expected[key] for key in keys]
    assert result.verbatim_train == 12


def test_copies_of_variable_length_sentences_are_detected(rng):
    train, generated, holdout = (
        [" ".join(rng.choice(["red", "green", "fox", "hen", "runs"], rng.integers(8, 14))) for _ in range(100)]
        for _ in range(3)
    )
    result = byrote.audit(train, train[:10] + generated, holdout)
    assert (result.verdict, result.verbatim_train) == ("copying", 10)
    assert " ".join(result.exhibits[0].cells[0]) in train


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [("synthpop", {"copying"}), ("flip10", {"copying"}), ("flip50", {"copying", "biased"})]
    + [
        (name, {"no_bias_detected"})
        for name in ("tvae", "flip90", "mostly", "mostly_e2", "mostly_e4", "mostly_e8", "mostly_e16")
    ]
    + [("mostly_e1", {"no_bias_detected", "biased"})],  # its tail test is at the threshold
)
def test_adult_train_shares_match_published_values(outside_data, name, verdicts):
    directory = outside_data / "tables"
    result = byrote.audit(*(directory / f"adult_{part}.csv.gz" for part in ("trn", name, "val")))
    published_share = pd.read_csv(directory / "published.csv", index_col="synthesizer").share[name]
    assert (result.closer_to_train + result.tied / 2) / result.n_generated == pytest.approx(published_share, abs=0.01)
    assert result.verdict in verdicts


def test_tabular_diffusion_model_gets_negative_verdict(outside_data):
    result = byrote.audit(*(outside_data / f"tables/2024/adult_{n}.csv.gz" for n in ("trn", "synthcity-ddpm", "hol")))
    assert result.verdict == "no_bias_detected"
    assert (result.closer_to_train + result.tied / 2) / result.n_generated == pytest.approx(0.498, abs=0.01)
