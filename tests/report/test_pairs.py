"""The pairs of a report in Chromium: grouping, sorting, filtering, zoom, outlines and alignment."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import byrote
from byrote.cli.audit import print_audit_summary
from byrote.copies.matches import Matches
from byrote.features.previews import Overlap, Pair, PairPreview
from byrote.report import render_report
from byrote.report.pair_layout import group_pairs
from tests.paths import STORED

HOSTILE_NAME = '"></script><img src=x onerror="document.title=\'run\'">\x1b[2J{{ 7 * 7 }}'
TRAIN_PIXELS = np.random.default_rng(0).integers(256, size=(4, 8, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
# The top right 8 x 12 pixels of the 16 x 32 training image, turned counterclockwise, are at the bottom left of a
# 24 x 16 sample.
SAMPLE_PIXELS = np.pad(np.rot90(TRAIN_PIXELS[:8, 20:]), ((12, 0), (0, 8), (0, 0)))
OVERLAP = Overlap(0.25, (0, 0.5, 0.5, 1), [[0, 0.5, 0.5, 0.5, 0.5, 1, 0, 1]], [0, -0.75, 1.375, 1, 0, 0])


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def make_preview(sample, train, score, kind, overlap=None, **content):
    content = content or {"pictures": [encode_png(SAMPLE_PIXELS), encode_png(TRAIN_PIXELS)], "captions": ["", ""]}
    return PairPreview(Pair(sample, train, 1.0, score, kind == "verbatim", kind, overlap), **content)


def make_result(previews, exhibit_count=None, **changes):
    """An audit result whose samples are those of `previews`, in that input order."""
    pairs = [preview.pair for preview in previews]
    matches = Matches(
        sample=[pair.generated for pair in pairs],
        is_copy=[bool(pair.kind) for pair in pairs],
        train_item=[pair.train for pair in pairs],
        score=[pair.score for pair in pairs],
        kind=[pair.kind for pair in pairs],
        copied_fraction=[pair.overlap.fraction if pair.overlap else float(bool(pair.kind)) for pair in pairs],
        overlap=[pair.overlap for pair in pairs],
    )
    stored = byrote.read_result(STORED / "audit-v1-table.json")
    return replace(
        stored, exhibits=previews[:exhibit_count], samples=matches, near_copies=sum(matches.is_copy), **changes
    )


@pytest.fixture
def result():
    previews = [
        make_preview("z", "cat", 0.9, ""),
        make_preview("y", "dog", 0.3, "partial", replace(OVERLAP, fraction=0.6)),
        make_preview("x", "fox", 0.0, "verbatim"),
        make_preview("w", "dog", 0.2, "partial", OVERLAP),
        make_preview("v", "owl", 0.25, "near", replace(OVERLAP, fraction=0.9)),
        make_preview("u", "dog", 0.31, "partial", OVERLAP),
    ]
    return make_result(previews, exhibit_count=5)


def list_sample_names(page, root=".pair-list"):
    return "".join(page.locator(f"{root} .pair:visible .name").all_inner_texts())


def measure_outline(panel):
    """Measure the outline's left, top, right and bottom on the screen, as fractions of the displayed image."""
    outline, image = (
        panel.locator(selector).evaluate("element => element.getBoundingClientRect().toJSON()")
        for selector in (".edge", "img")
    )
    edges = [("left", "x", "width"), ("top", "y", "height"), ("right", "x", "width"), ("bottom", "y", "height")]
    return [(outline[edge] - image[origin]) / image[size] for edge, origin, size in edges]


def capture_pixels(locator, expected):
    """Take a screenshot, and sample it at the pixel centers of the image `expected`."""
    screenshot = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
    return np.asarray(screenshot.resize(expected.shape[1::-1], Image.Resampling.NEAREST))


def test_groups_count_the_copies_that_are_not_displayed(open_report, result):
    page = open_report(result)
    assert page.locator(".group h3").all_inner_texts() == [
        "Train dog · copied by 3 samples, 2 displayed",
        "Train fox · copied by 1 sample",
        "Train owl · copied by 1 sample",
        "Train cat",
    ]
    assert "not a copy" in page.locator(".pair").last.inner_text()
    assert "4 of the 5 copies" in page.inner_text("main")


def test_sorting_orders_groups_and_their_pairs(open_report, result):
    page = open_report(result)
    for key, expected in {"score": "xwyvz", "fraction": "xvywz", "index": "zywxv", "copies": "wyxvz"}.items():
        page.select_option("[name=sort]", key)
        assert list_sample_names(page) == expected


def test_filters_combine_and_hide_empty_groups(open_report, result):
    page = open_report(result)
    for kind, name, expected, group_count in [
        ("copies", "", "wyxv", 3),
        ("partial", "", "wy", 1),
        ("all", "DOG", "wy", 1),
        ("all", "w", "wv", 2),
        ("near", "dog", "", 0),
    ]:
        page.select_option("[name=kind]", kind)
        page.fill("[name=name]", name)
        assert (list_sample_names(page), page.locator(".group:visible").count()) == (expected, group_count)
        assert page.inner_text(".pair-list output") == f"{len(expected)} of 5 pairs"


def test_zoom_opens_by_click_and_keyboard_and_steps_through_filtered_pairs(open_report, result):
    page = open_report(result)
    page.select_option("[name=kind]", "copies")
    (stage := page.locator(".stage").first).click()
    assert page.locator("dialog .stage").first.bounding_box()["width"] > 2 * stage.bounding_box()["width"]
    for key, expected in [("ArrowRight", "y"), ("ArrowLeft", "w"), ("ArrowLeft", "v"), ("ArrowRight", "w")]:
        page.keyboard.press(key)
        assert list_sample_names(page, "dialog") == expected
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")
    page.locator(".open-zoom").nth(2).press("Enter")
    assert (list_sample_names(page, "dialog"), page.inner_text("dialog output")) == ("x", "3 of 4")
    page.click("dialog .close-zoom")
    assert page.locator(".open-zoom").nth(2).evaluate("button => button === document.activeElement")


def test_outline_is_on_the_copied_region_of_both_images(open_report, result):
    sample, train, _ = open_report(result).locator(".pair").first.locator(".panel").all()
    assert measure_outline(sample) == pytest.approx([0, 0.5, 0.5, 1], abs=0.01)
    assert measure_outline(train) == pytest.approx([0.625, 0, 1, 0.5], abs=0.01)
    boxes = [panel.locator("img").bounding_box() for panel in (sample, train)]
    assert [box["width"] / box["height"] for box in boxes] == pytest.approx([16 / 24, 2], abs=0.01)


def test_hole_in_the_copied_region_is_dimmed(open_report):
    overlap = replace(OVERLAP, outlines=[[0.1, 0.1, 0.9, 0.1, 0.9, 0.9, 0.1, 0.9], [0.4, 0.4, 0.6, 0.4, 0.5, 0.6]])
    mask = open_report(make_result([make_preview(0, 0, 0.1, "partial", overlap)])).locator(".mask").first
    is_dimmed = [mask.evaluate(f"path => path.isPointInFill(new DOMPoint({x}, 0.5))") for x in (0.05, 0.2, 0.5)]
    assert is_dimmed == [True, False, True]


def test_aligned_view_warps_the_training_image_and_flips_to_the_sample(open_report, result):
    page = open_report(result)
    page.locator(".stage").first.click()
    page.uncheck("[name=outlines]")
    frame = page.locator("dialog .aligned .frame")
    # The sample's columns 8 to 15 are black, but the training image continues there.
    assert (capture_pixels(frame, SAMPLE_PIXELS)[12:] == np.rot90(TRAIN_PIXELS[:, 20:])).all()
    page.keyboard.press("f")
    assert (capture_pixels(frame, SAMPLE_PIXELS) == SAMPLE_PIXELS).all()
    assert page.inner_text("dialog .flip").startswith("Sample")


def test_long_list_is_complete_in_print_without_javascript_and_on_request(open_report):
    result = make_result([make_preview(row, row, 0.1, "partial", OVERLAP) for row in range(15)])
    page = open_report(result, java_script_enabled=False)
    assert [page.locator(f"{name}:visible").count() for name in (".pair", ".outline", ":is(select, button)")] == [
        15,
        30,
        0,
    ]
    page = open_report(result, color_scheme="dark")
    get_colors = "[getComputedStyle(document.body).color, getComputedStyle(document.body).backgroundColor]"
    assert page.evaluate(get_colors) == ["rgb(228, 232, 238)", "rgb(20, 24, 31)"]
    assert page.locator(".pair:visible").count() == page.locator(".group:visible").count() == 12
    page.emulate_media(media="print")
    assert page.evaluate(get_colors) == ["rgb(28, 36, 48)", "rgb(255, 255, 255)"]
    assert page.locator(".pair:visible").count() == 15
    page.emulate_media(media="screen")
    page.click(".show-all")
    assert page.locator(".pair:visible").count() == 15


def test_shared_span_is_marked_but_not_a_chance_match_beside_it(open_report, rng):
    train, generated, holdout = rng.integers(5000, size=(3, 60, 64))
    generated[0, 20:50], generated[0, 15] = train[7, 10:40], train[7, 5]
    card = open_report(byrote.audit(train, generated, holdout)).locator(".pair").first
    assert card.locator(".copied span:first-child").all_inner_texts() == list(map(str, train[7, 10:40]))
    assert "30 tokens from index 20 (index 10 in the training item)" in card.inner_text()


def test_hostile_names_stay_text_and_copied_columns_are_counted(open_report, capsys):
    content = {
        "columns": [HOSTILE_NAME, "age"],
        "cells": [["a <b> c d e", "3"], ["x y <b> c d", "3"]],
        "matching": ["close", "same"],
    }
    overlap = Overlap(0.5, span=(1, 4), train_span=(2, 5), columns=[HOSTILE_NAME])
    previews = [make_preview(f"{HOSTILE_NAME}{row}", HOSTILE_NAME, 0.1, "partial", overlap, **content) for row in "01"]
    page = open_report(result := make_result(previews))
    assert page.locator(".copied-columns td").all_inner_texts() == [HOSTILE_NAME, "2"]
    page.fill("[name=name]", f"{HOSTILE_NAME}1")
    page.click(".open-zoom:visible")
    assert list_sample_names(page, "dialog") == f"{HOSTILE_NAME}1"
    page.click("dialog .cells > .close")  # a cell whose match is "close" is not the Close button
    assert page.is_visible("dialog")
    assert page.locator("dialog .copied small").all_inner_texts() == [HOSTILE_NAME]
    assert page.locator("dialog .copied mark").all_inner_texts() == ["<b> c d"] * 2
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    print_audit_summary(result)
    assert HOSTILE_NAME.replace("\x1b", "\\x1b") + " (2)" in capsys.readouterr().out


@pytest.mark.parametrize("verdict", ["copying", "inconclusive", "no_bias_detected"])
def test_copies_are_counted_by_kind_and_reconciled_with_the_verdict(result, capsys, verdict):
    result = replace(result, verdict=verdict)
    print_audit_summary(result)
    page, output = render_report(result), capsys.readouterr().out
    assert all("1 exact copy, 1 near-copy, 3 partial copies" in text for text in (page, output))
    assert all(f"<code>{name}</code>" in page for name in ("samples.csv", "byrote filter", "byrote dedup"))
    assert ("passes despite" in page) == (verdict == "no_bias_detected")
    assert ("do not prove" in page) == ("do not prove" in output) == (verdict == "inconclusive")


def test_statistics_of_whole_items_do_not_contradict_the_copy_counts(result):
    result = replace(result, verdict="copying", reason="", checks=[], n_generated=10)
    for bound, verbatim_count, is_consistent in [(0.6, 1, True), (0.4, 2, False)]:
        page = render_report(replace(result, excess_upper_bound=bound, verbatim_train=verbatim_count))
        assert ("are attributable" in page) == ("in the compared columns" not in page) == is_consistent


def test_near_copy_with_a_deleted_token_is_aligned():
    content = {"cells": [list("acdef"), list("abcde")], "matching": ["same", *["different"] * 4]}
    preview = group_pairs([make_preview(0, 0, 0.1, "near", **content)])[0].cards[0].preview
    assert preview.cells == [["a", "", "c", "d", "e", "f"], ["a", "b", "c", "d", "e", ""]]
    assert preview.matching == ["same", "different", "same", "same", "same", "different"]


def test_result_without_previews_lists_its_partial_copies(result):
    assert render_report(replace(result, exhibits=[])).count("partial copy</span>") == 3


def test_result_of_an_earlier_release_claims_nothing_that_it_did_not_record(open_report):
    page = open_report(byrote.read_result(STORED / "audit-v1-table.json"))
    text = page.inner_text("main")
    assert page.locator(".pair").count() > 0
    assert [phrase for phrase in ("samples.csv", "not a copy", "copied by", "None") if phrase in text] == []


def test_lists_of_a_sweep_are_filtered_independently(open_report, result):
    sweep = byrote.read_result(STORED / "sweep-v1.json")
    checkpoints = [replace(row, audit=result, standing="not_confirmed") for row in sweep.checkpoints[:2]]
    page = open_report(replace(sweep, checkpoints=checkpoints, base=None))
    page.locator("[name=kind]").first.select_option("near")
    assert list_sample_names(page) == "v" + "wyxvz"
    assert "samples.csv" not in page.inner_text("main")
