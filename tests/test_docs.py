"""The manual's examples run, its links resolve, and its reference covers the public API."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import byrote
from tests.paths import ROOT

PAGE_PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in PAGE_PATHS}
# These commands take many minutes or need an unavailable model. Other tests run them at a reduced size.
SKIPPED_COMMAND_MARKERS = ("byrote lab", "my-lora-run", "stable-diffusion")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def list_commands():
    lines = (line for page in PAGES for block in find_code_blocks(page, "sh") for line in block.splitlines())
    runnable_lines = (
        line
        for line in lines
        if line.startswith("byrote") and not any(marker in line for marker in SKIPPED_COMMAND_MARKERS)
    )
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in runnable_lines})


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def example_inputs(tmp_path, monkeypatch, scenes, rng):
    monkeypatch.chdir(tmp_path)
    for directory, images in zip(
        ("data/train", "data/holdout", "samples", "photos", "run/step-1"), np.split(scenes, 5), strict=True
    ):
        Path(directory).mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(f"{directory}/{index}.png")
    for name in ("train", "holdout", "samples"):
        pd.DataFrame(rng.integers(5, size=(50, 4)), columns=list("abcd")).to_csv(f"{name}.csv", index=False)
    prompts = byrote.Testbed().prompts("calibration").prompt
    Path("prompts.txt").write_text("\n".join(prompts[:5]))
    Path("usual.txt").write_text("\n".join(prompts[5:105]))


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples_run(page, example_inputs, testbed):
    for example in find_code_blocks(page, "python"):
        exec(example, {"byrote": byrote, "pipe": testbed.pipeline, "prompt": "a dark slim dress"})


@pytest.mark.parametrize("command", list_commands())
def test_commands_run(command, example_inputs, run, tmp_path):
    if "byrote split" in command:
        Path("data").rename("earlier")
    status, _, stderr = run(*shlex.split(command.replace("MODEL", "testbed"))[1:])
    assert status == 0, stderr
    assert list(tmp_path.glob("*/report.html"))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_a_file_and_heading(page):
    page_path = ROOT / page
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', PAGES[page]):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists()
        assert not anchor or anchor in list_anchors(target_path)


def test_reference_covers_the_top_level_exports():
    documented_names = set(re.findall(r"^::: byrote\.(\w+)", "\n".join(PAGES.values()), re.MULTILINE))
    # `byrote.Denoiser` is documented as `byrote.diffusion.Denoiser`.
    assert set(byrote.__all__) - documented_names == {"Denoiser", "__version__"}
