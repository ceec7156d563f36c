"""Readers for the bundled prompt lists and for user-supplied benign prompts."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from byrote.data.prompts import Prompts, read_prompts
from byrote.diffusion import Denoiser
from byrote.errors import InputError
from byrote.models.testbed import Testbed

_EVERYDAY_PROMPTS_PATH = Path(__file__).parents[1] / "assets/everyday-prompts.txt"


def is_testbed_name(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source) == "testbed" and not Path(source).is_file()


def read_testbed_prompts(testbed: Testbed, part: str) -> Prompts:
    table = testbed.prompts(part)
    labels = [label == "memorized" for label in table.label]
    return Prompts(f"the testbed's {part} prompts", table.prompt.tolist(), list(labels))


def read_benign_prompts(source: Any, column: str | None = None) -> Prompts:
    """Read benign prompts, dropping those labeled as memorized and duplicates, which add no evidence."""
    prompts = read_prompts(source, "the benign prompts", column)
    labels = prompts.labels or [None] * len(prompts.texts)
    unique_texts = dict.fromkeys(text for text, label in zip(prompts.texts, labels, strict=True) if not label)
    return replace(prompts, texts=list(unique_texts), labels=None)


def read_bundled_prompts(denoiser: Denoiser) -> Prompts:
    if testbed := Testbed.from_denoiser(denoiser):
        return replace(read_testbed_prompts(testbed, "calibration"), labels=None)
    prompts = replace(read_benign_prompts(_EVERYDAY_PROMPTS_PATH), source="byrote's everyday prompts")
    try:
        denoiser.encode_text(prompts.texts[:1])
    except InputError as error:
        raise InputError(
            "This model does not accept free text, so the bundled prompts do not apply. Pass --benign."
        ) from error
    return prompts
