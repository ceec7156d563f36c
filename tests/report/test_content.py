"""The headlines and provenance of reports, and the consistency of their text with the result."""

import html
import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

import byrote
from byrote.cli.audit import print_audit_summary
from byrote.cli.sweep import print_sweep_summary
from byrote.report import render_report
from byrote.report.shareable import redact_result
from byrote.runtime.results import mark_shareable
from byrote.tasks.audit.results import Check
from tests.paths import STORED

COMMANDS = {
    "audit-v1-table.json": "audit",
    "demo-v1.json": "demo",
    "geometry-v1.json": "lab geometry",
    "lab-v1.json": "lab toy",
    "mitigate-v1": "mitigate",
    "scan-v1.json": "scan",
    "split-v1.json": "split",
    "sweep-v1.json": "sweep",
    "testbed-v1.json": "lab testbed",
    "track-v1.json": "track",
}


def read_stored(command):
    return byrote.read_result(STORED / next(name for name in COMMANDS if name.startswith(command)))


def extract_text(page, pattern="<main>(.*)</main>"):
    content = re.search(pattern, page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", content.replace("<td", " <td"))).split())


def extract_provenance(page):
    return extract_text(page, '<section id="provenance">(.*)</section>')


@pytest.fixture
def sample_files(tmp_path, rng):
    """Paths of a run of sample files, a training set and a holdout. Step 1 is unseen data and step 2 is copies."""
    (directory := tmp_path / "private/run").mkdir(parents=True)
    train, holdout, unseen = rng.standard_normal((3, 200, 8))
    for name, rows in {"../train": train, "../holdout": holdout, "step-1": unseen, "step-2": train}.items():
        np.save(directory / f"{name}.npy", rows)
    return directory, directory.with_name("train.npy"), directory.with_name("holdout.npy")


@pytest.mark.parametrize(
    ("verdict", "check_name", "expected"),
    [
        ("copying", "verbatim", "The model copies training data"),
        ("biased", "share", "Samples are closer to the training set than to the holdout"),
        ("biased", "tail", "Some samples are closer to the training set than chance explains"),
        ("inconclusive", "wide_interval", "This audit cannot rule out memorization"),
        ("no_bias_detected", None, "No memorization was detected in these samples"),
    ],
)
def test_headline_states_the_finding_on_the_page_and_in_the_terminal(capsys, verdict, check_name, expected):
    result = read_stored("audit")
    checks = [replace(check, fired=check.name == check_name) for check in result.checks]
    result = replace(result, verdict=verdict, checks=checks)
    print_audit_summary(result)
    assert capsys.readouterr().out.splitlines()[0] == f"Verdict: {verdict}. {expected}."
    assert extract_text(render_report(result), "<h1>(.*?)</h1>") == expected


def test_sweep_defines_the_biased_verdict_if_a_checkpoint_has_it(capsys):
    result = read_stored("sweep")
    for verdict in ("biased", "inconclusive"):
        result = replace(result, checkpoints=[replace(row, verdict=verdict) for row in result.checkpoints])
        print_sweep_summary(result)
        assert ("fairness" in capsys.readouterr().out) == ("fairness" in render_report(result)) == (verdict == "biased")


@pytest.mark.parametrize(("name", "command"), COMMANDS.items())
def test_every_report_has_its_provenance(tmp_path, name, command):
    result = replace(byrote.read_result(STORED / name), seed=7, byrote_version="0.0.1")
    dates = {datetime.now(UTC).date().isoformat()}
    byrote.save_result(result, tmp_path)
    dates.add(datetime.now(UTC).date().isoformat())  # the test may span midnight
    page = (tmp_path / "report.html").read_text()
    text = extract_provenance(page)
    expected = [
        f"byrote 0.0.1; page written by byrote {byrote.__version__}",
        f"Command byrote {command} Seed 7",
        *(f"{key}=" for key in result.settings),
        *(f"{key} {content_hash}" for key, content_hash in result.input_hashes.items()),
    ]
    assert [phrase for phrase in expected if phrase not in text] == []
    assert (date := extract_text(page, "<time>(.*?)</time>")) in dates
    assert date not in (tmp_path / "result.json").read_text()
    assert "bias" not in extract_text(page, "<h1>(.*?)</h1>").lower()


@pytest.mark.parametrize("shareable", [False, True])
@pytest.mark.parametrize("command", ["audit", "sweep"])
def test_provenance_has_input_paths_unless_shareable(sample_files, command, shareable):
    run_directory, train, holdout = sample_files
    arguments = (train, run_directory / "step-1.npy") if command == "audit" else (run_directory, train)
    result = getattr(byrote, command)(*arguments, holdout, shareable=shareable)
    text = extract_provenance(render_report(result))
    assert all(content_hash in text for content_hash in result.input_hashes.values())
    assert (f"holdout: {holdout} {result.input_hashes['holdout']}" in text) == ("private" in text) == (not shareable)


def test_provenance_lists_the_checks_of_a_monitor():
    result = read_stored("sweep")
    result = replace(result, settings=result.settings | {"monitor": True}, input_hashes={})
    text = extract_provenance(render_report(result))
    assert "byrote.Monitor" in text
    assert all(f"checkpoint:{row.name} {row.content_hash}" in text for row in result.checkpoints)


@pytest.mark.parametrize("name", COMMANDS)
def test_shareable_page_does_not_claim_to_contain_data(name):
    text = extract_text(render_report(redact_result(mark_shareable(byrote.read_result(STORED / name), True))))
    assert not re.search("contains training data|may be training data|The image that it describes", text)


def test_sweep_claims_common_noise_only_for_generated_samples(sample_files):
    assert "same noise" in render_report(read_stored("sweep"))
    assert "same noise" not in render_report(byrote.sweep(*sample_files))


@pytest.mark.parametrize(("copy_count", "phrase"), [(8, "exact tests need 8"), (None, "no number of copies")])
def test_limits_of_the_exact_tests_are_omitted_beside_a_copying_verdict(copy_count, phrase):
    result = replace(read_stored("audit"), fewest_provable_copies=copy_count)
    assert phrase in render_report(replace(result, verdict="inconclusive"))
    assert phrase not in render_report(replace(result, verdict="copying"))


@pytest.mark.parametrize("has_failed", [False, True])
def test_bounds_are_not_claimed_after_a_failed_assumption_check(has_failed):
    checks = [Check("well_mixed", "premise", has_failed, "")]
    assert ("are attributable" in render_report(replace(read_stored("audit"), reason="", checks=checks))) != has_failed
    assert ("The bounds hold" in render_report(replace(read_stored("sweep"), premises=checks))) != has_failed


def test_sweep_explains_a_recommendation_whose_verdict_is_not_negative():
    result = read_stored("sweep")
    for verdict in ("biased", "no_bias_detected"):
        checkpoint = replace(result.checkpoints[0], standing="recommended", verdict=verdict, excess_bound=0.08)
        assert ("recommended despite" in render_report(replace(result, checkpoints=[checkpoint]))) == (
            verdict == "biased"
        )


def test_mitigation_without_flags_describes_no_verification():
    result = read_stored("mitigate")
    assert "A verification generates" in render_report(result)
    prompts = [replace(prompt, status="unflagged", before=[], after=[]) for prompt in result.prompts]
    assert not re.search(
        "A verification generates|may be training data", render_report(replace(result, prompts=prompts))
    )


def test_geometry_page_names_the_flag_that_disabled_mitigation():
    result = replace(read_stored("geometry"), mitigation=None)
    assert "--no-mitigation" not in render_report(result)
    assert "--no-mitigation" in render_report(replace(result, settings=result.settings | {"mitigation": False}))
