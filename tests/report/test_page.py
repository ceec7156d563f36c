"""Reports rendered in headless Chromium."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import byrote

HTML_INJECTION = "<img src=x onerror=\"document.title='run'\">secret"


@pytest.fixture
def images(scenes, tmp_path):
    directory = tmp_path / "secret-directory"
    directory.mkdir()
    names = [f"{HTML_INJECTION}{row}.png" for row in range(60)]
    for name, scene in zip(names, scenes, strict=False):
        Image.fromarray(scene).save(directory / name)
    (directory / "secret-ignored.txt").write_text("")
    (directory / "metadata.jsonl").write_text(
        "\n".join(json.dumps({"file_name": n, "text": HTML_INJECTION}) for n in names)
    )
    return directory, np.concatenate([scenes[:15], scenes[120:150]]), scenes[60:120]


@pytest.fixture
def tables(rng):
    words = [f"{HTML_INJECTION}{number}" for number in range(9)]
    train, holdout = (pd.DataFrame(rng.choice(words, (60, 8)), columns=words[:8]) for _ in range(2))
    return train.assign(secret_id=range(60)), train[:15].assign(**{words[0]: words[0]}), holdout


def test_image_audit_page_has_verdict_charts_and_previews(open_report, images):
    result = byrote.audit(*images)
    page = open_report(result)
    page.click(".show-all")
    text = page.inner_text("body")
    assert page.inner_text("h1") == "The model copies training data"
    expected = (
        result.reason.replace("`", ""),
        "contains training data",
        "95% interval",
        "Limitations",
        f"{HTML_INJECTION}3.png",
        "ignored.txt",
    )
    assert [phrase for phrase in expected if phrase not in text] == []
    assert page.locator("svg.share circle").count() == 1
    assert page.locator("svg.histogram polygon").count() == 2
    assert page.evaluate(
        "[...document.querySelectorAll('.panel:not(.aligned) img')].map(image => image.naturalWidth)"
    ) == [32] * 2 * len(result.exhibits)


def test_table_audit_page_marks_matching_cells(open_report, tables):
    result = byrote.audit(*tables)
    page = open_report(result)
    assert (
        page.locator(".cells > .same").count()
        == sum(preview.matching.count("same") for preview in result.exhibits)
        > 100
    )
    assert page.locator(".cells > .different").count() > 5
    assert (page.locator("img").count(), HTML_INJECTION in page.inner_text(".cells")) == (0, True)


def test_notebook_displays_the_report_in_an_isolated_iframe(browser, tables, testbed_calibration):
    result, page = byrote.audit(*tables), browser.new_page(offline=True)
    page.set_content(f"<h1>Mine</h1>{result._repr_html_()}")
    frame = page.frame_locator("iframe")
    assert frame.locator("h1").inner_text() == "The model copies training data"
    assert HTML_INJECTION in frame.locator(".cells").first.inner_text()
    frame.locator(".open-zoom").first.click()
    assert frame.locator("dialog .cells").is_visible()
    assert page.get_attribute("iframe", "sandbox") == "allow-scripts"
    assert (page.title(), page.locator("h1, img, style").count()) == ("", 1)
    assert testbed_calibration._repr_html_() is None


def test_audit_page_without_holdout_states_its_limitation(open_report, rng):
    text = open_report(byrote.audit(*rng.random((2, 30, 9)))).inner_text("body")
    assert "Without a holdout" in text
    assert "None" not in text


@pytest.mark.parametrize("data", ["images", "tables"])
def test_shareable_page_and_json_omit_the_data(open_report, request, tmp_path, data):
    sets = request.getfixturevalue(data)
    result = byrote.audit(*sets, shareable=True)
    assert result.checks == byrote.audit(*sets).checks
    assert "Shareable" in open_report(result).inner_text(".notice")
    for file in (tmp_path / "out").iterdir():
        assert [leak for leak in ("secret", "base64", str(tmp_path)) if leak in file.read_text()] == []


def test_lab_page_has_three_figures(open_report):
    page = open_report(byrote.lab.toy(runs=1, n_train=64, n_holdout=64, n_samples=100, points=4))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 3
    assert "of 1 runs" in page.inner_text("body")
