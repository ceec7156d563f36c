"""The checkpoints and the sample images in the output of kohya's sd-scripts, ai-toolkit, OneTrainer and diffusers."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors

from byrote.data.image_files import has_image_suffix
from byrote.errors import InputError

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl"}
# OneTrainer's names end in the step, the epoch and the step within the epoch.
_STEP_PATTERN = re.compile(
    r".*(?:-save-(?=\d+-\d+-\d)|(?:step|checkpoint|ckpt|iter(?:ation)?)s?[-_= ]?)(\d+)", re.IGNORECASE
)
_LAST_NUMBER_PATTERN = re.compile(r"(\d+)\D*$")
_FINAL_NAMES = ("pytorch_lora_weights", "learned_embeds", "last")
_SAMPLE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"\d{10,}__(?P<step>\d{9})_\d+",  # ai-toolkit
        r".*-training-sample-(?P<step>\d+)-\d+-\d+.*",  # OneTrainer
        r"(.*_)?(?P<epoch>e)?(?P<step>\d{6})_\d\d+_\d{14}(_\d+)?",  # kohya
        r"(.*_)?\d{14}_(?P<epoch>e)?(?P<step>\d{6})_\d\d+(_\d+)?",  # kohya, before 2024
    )
]
_STATE_REASON = "Training states were ignored"
type Ignored = dict[str, list[str]]  # file names by the reason


class SavedModels(NamedTuple):
    paths_by_step: dict[int, list[Path]]  # several paths of one step must have equal weights
    final: Path | None
    final_step: int | None  # if it is recorded
    ignored: Ignored


def list_entries(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))


def number_entries(entries: Iterable[Path]) -> dict[Path, int]:
    """Number `entries` by the digits after a word such as `step`, or if none has one, by the name's last number."""
    stems = {entry: entry.stem if entry.suffix.lower() in WEIGHT_SUFFIXES else entry.name for entry in entries}
    by_word = {entry: int(match[1]) for entry, stem in stems.items() if (match := _STEP_PATTERN.match(stem))}
    return by_word or {
        entry: int(match[1]) for entry, stem in stems.items() if (match := _LAST_NUMBER_PATTERN.search(stem))
    }


def make_duplicate_error(first: Path, second: Path, step: int) -> InputError:
    return InputError(f"{first} and {second.name} both have step {step}. Keep only one of them in this directory.")


def read_metadata(file: Path) -> dict[str, str]:
    """Read a safetensors file's metadata. It is empty for any other path."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "np") as tensors:
        return tensors.metadata() or {}
    return {}


def _read_recorded_step(file: Path) -> int | None:
    metadata = read_metadata(file) if file.suffix.lower() == ".safetensors" else {}
    with suppress(KeyError, ValueError, TypeError):
        return int(metadata["ss_steps"] if "ss_steps" in metadata else json.loads(metadata["training_info"])["step"])
    return None


def find_saved_models(directory: Path) -> SavedModels:
    """Find the step of each saved model: from its metadata, or else from its name."""
    entries = list_entries(directory / "save" if (directory / "save").is_dir() else directory)
    has_embeddings = any(entry.name.startswith("learned_embeds") for entry in entries)
    ignored: Ignored = defaultdict(list)
    models = []
    for entry in [*entries, *directory.glob("backup")]:
        is_state = entry.name.endswith("-state") or entry.stem in ("backup", "optimizer")
        if is_state or (has_embeddings and entry.name.startswith("checkpoint-")):
            ignored[_STATE_REASON].append(entry.name)
        elif entry.is_dir() or entry.suffix.lower() == ".safetensors":
            models.append(entry)
        elif entry.suffix.lower() in WEIGHT_SUFFIXES:
            ignored["Pickled files were ignored, since byrote never unpickles"].append(entry.name)
    finals = [entry for entry in models if entry.is_file() and _is_final(entry, models)]
    final = max(finals, key=lambda entry: _read_recorded_step(entry) or 0, default=None)
    models = [entry for entry in models if entry != final]
    recorded = {entry: step for entry in models if (step := _read_recorded_step(entry)) is not None}
    steps = number_entries(entry for entry in models if entry not in finals) | recorded
    paths_by_step = defaultdict(list)
    for entry in models:
        if entry in steps:
            paths_by_step[steps[entry]].append(entry)
        elif entry.is_file() or _LAST_NUMBER_PATTERN.search(entry.name):
            ignored["Files whose step is in neither their name nor their metadata were ignored"].append(entry.name)
    return SavedModels(
        dict(sorted(paths_by_step.items())), final, _read_recorded_step(final) if final else None, ignored
    )


def _is_final(file: Path, entries: list[Path]) -> bool:
    """Test whether `file` has the name of the intermediate checkpoints without their number, or is the only model."""
    numbered = re.compile(rf"{re.escape(file.stem)}[-_](steps?-?)?\d+")
    is_alone = not any(
        entry != file and (entry.is_file() or _LAST_NUMBER_PATTERN.search(entry.name)) for entry in entries
    )
    is_only_model = is_alone and not _STEP_PATTERN.match(file.stem)
    return file.stem in _FINAL_NAMES or is_only_model or any(numbered.fullmatch(entry.stem) for entry in entries)


def find_sample_images(directory: Path) -> tuple[dict[str, tuple[int, list[Path]]], Ignored]:
    """Find the images that a trainer sampled, in `directory` or its `sample(s)`. Map a name to its step and files."""
    root = next((path for name in ("sample", "samples") if (path := directory / name).is_dir()), directory)
    files_by_unit: dict[str, dict[int, list[Path]]] = {"step": defaultdict(list), "epoch": defaultdict(list)}
    other_names = []
    for file in sorted(file for pattern in ("*", "*/*") for file in root.glob(pattern) if has_image_suffix(file)):
        if match := next(filter(None, (pattern.fullmatch(file.stem) for pattern in _SAMPLE_PATTERNS)), None):
            files_by_unit["epoch" if match.groupdict().get("epoch") else "step"][int(match["step"])].append(file)
        else:
            other_names.append(file.name)
    unit = "step" if files_by_unit["step"] else "epoch"
    groups = {f"{unit} {step}": (step, files) for step, files in sorted(files_by_unit.pop(unit).items())}
    other_names += [file.name for by_step in files_by_unit.values() for files in by_step.values() for file in files]
    return groups, {"Images without a step in their name were ignored": other_names}
