"""Reading prompts from every supported file format."""

import gzip
import json

import pandas as pd
import pytest

import byrote
from byrote.data.prompts import read_prompts

PROMPTS = ['a cat, "sitting"; on a mat', "null", "=1+1", "café <i>au</i> lait", "42"]
FRAME = pd.DataFrame({"id": range(5), "Caption": PROMPTS, "Memorized": ["yes", "No", "", "1", "FALSE"]})
LINES = "\n".join(PROMPTS)
FORMATS = {
    "plain.txt": LINES.encode(),
    "windows.TXT": f"\ufeff\n{LINES} \n\n".replace("\n", "\r\n").encode(),
    "utf16.txt": LINES.encode("utf-16"),
    "unnamed": LINES.encode(),
    "compressed.txt.gz": gzip.compress(LINES.encode()),
    "commas.csv": FRAME.to_csv().encode(),
    "semicolons.csv": ("My prompts;;\n" + FRAME.to_csv(sep=";", index=False)).encode("cp1252"),
    "tabs.tsv": FRAME.to_csv(sep="\t", index=False).encode(),
    "quoted.csv": FRAME.Caption.to_csv(index=False).encode(),
    "typed.csv": f"Prompt\n{LINES}".encode(),
    "list.json": json.dumps(PROMPTS).encode(),
    "keyed.json": json.dumps({"version": 2, "prompts": PROMPTS}).encode(),
    "records.json": FRAME.to_json(orient="records").encode(),
    "wrapped.json": json.dumps({"annotations": FRAME.to_dict("records")}).encode(),
    "columns.json": FRAME.to_json().encode(),
    "several.jsonl": f"{json.dumps({'text': PROMPTS[:2]})}\n{json.dumps({'text': PROMPTS[2:]})}".encode(),
    "records.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)).encode(),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_all_formats_give_same_prompts(name, tmp_path):
    (tmp_path / name).write_bytes(FORMATS[name])
    prompts = read_prompts(tmp_path / name, "prompts")
    assert prompts.texts == PROMPTS
    assert prompts.labels in (None, [True, False, None, True, False])
    assert (prompts.labels is None) == (b"Memorized" not in FORMATS[name])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", "\n \n", "no prompt"),
        ("header_only.csv", "prompt\n", "no prompt"),
        ("no_header.csv", "a cat\na dog\n", "without a header"),
        ("other.csv", "title,body\na,b\n", "'title', 'body'"),
        ("labels.csv", "prompt,memorized\na,1\nb,maybe\n", "'maybe'"),
        ("broken.json", '["a", ', "cannot be read"),
        ("nested.json", '[{"prompt": {"a": 1}}]', "not text"),
        ("long.txt", "a" * 200_000, "100,000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_error_names_invalid_file_and_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(byrote.InputError, match=f"{name}.*{cause}"):
        read_prompts(tmp_path / name, "prompts")


def test_columns_can_be_selected_and_labels_stay_aligned_after_empty_rows():
    frame = pd.DataFrame({"Title": ["a", None, "b"], "text": ["x", "y", "z"], "copied": [0, 0, 1]})
    prompts = read_prompts(frame, "prompts", column="title", labels="Copied")
    assert (prompts.texts, prompts.labels, "(1)" in prompts.notes[0].text) == (["a", "b"], [False, True], True)


def test_public_benchmark_files_are_read_completely(outside_data):
    for file in (outside_data / "prompts").glob("*.csv"):
        expected = pd.read_csv(file, sep=";").Caption.str.strip().tolist()
        assert read_prompts(file, "prompts").texts == expected and len(expected) == 500


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("first.csv", "prompt,memorized\na fox,#REF!\nan owl,0\na hen,1\n", "the label '#ref!' is not recognized"),
        ("third.jsonl", '{"text": "a fox"}\r\r{"text": "an owl",}\r', "line 3 is not JSON"),
    ],
)
def test_invalid_row_is_reported_and_not_dropped(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(byrote.InputError, match=cause):
        read_prompts(tmp_path / name, "prompts")
