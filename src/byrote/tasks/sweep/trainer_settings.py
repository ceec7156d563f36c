"""The settings that a trainer recorded. Only listed keys are read, since the same files can contain a Hub token."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from byrote.runtime.hub import is_hub_id
from byrote.tasks.sweep.trainer_files import read_metadata

_MAX_FILE_BYTES = 2**24
_MAX_VALUE_COUNT = 100_000  # YAML's aliases can expand a small file without limit
_KEYS = {
    "base": ("pretrained_model_name_or_path", "name_or_path", "base_model_name", "ss_sd_model_name"),
    "prompt": ("instance_prompt", "trigger_word", "modelspec.trigger_phrase", "placeholder_token"),
    "resolution": ("resolution",),
    "prediction_type": ("prediction_type",),
    "step_count": ("max_train_steps",),
    "final_model": ("output_model_destination",),
}


@dataclass(frozen=True)
class TrainerSettings:
    directory: Path
    base: str | None = None
    prompt: str | None = None  # the instance prompt, or the trigger word
    resolution: int | None = None
    prediction_type: str | None = None
    step_count: int | None = None
    final_model: str | None = None

    def find_path(self, name: str) -> Path | None:
        """Find a recorded path. It may be relative to any ancestor of the run, or to the working directory."""
        roots = [*self.directory.absolute().parents, Path()]
        with suppress(OSError, ValueError):
            return next((path for root in roots if (path := root / name).exists()), None)
        return None

    def find_base(self) -> str | None:
        """Resolve the base model to a path or a Hub ID. It is never a `module:function`, which would run code."""
        if not self.base:
            return None
        if path := self.find_path(self.base):
            is_model = path.suffix == ".safetensors" or (path / "model_index.json").is_file()
            return str(path.absolute()) if is_model else None
        is_on_hub = is_hub_id(self.base) and not self.base.endswith((".safetensors", ".ckpt"))
        return self.base if is_on_hub or self.base == "testbed" else None


def read_trainer_settings(directory: Path) -> TrainerSettings:
    """Read diffusers' latest hparams.yml, ai-toolkit's config.yaml, OneTrainer's configuration, or the metadata."""
    hparams = sorted(directory.glob("*/*/*/hparams.yml"))[-1:]
    files = [*hparams, *directory.glob("config.yaml"), *sorted(directory.glob("config/*.json"))[-1:]]
    metadata = next(filter(None, map(read_metadata, sorted(directory.glob("*.safetensors")))), {})
    values: dict[str, Any] = {}
    for key, value in (pair for document in [*map(_parse_file, files), metadata] for pair in _iterate_values(document)):
        values.setdefault(key, value)
    found: dict[str, Any] = {
        name: next((values[key] for key in keys if key in values), None) for name, keys in _KEYS.items()
    }
    if not hparams:  # the other trainers have buckets of resolutions, and their own names for prediction types
        found |= {"resolution": None, "prediction_type": None}
    found["prompt"] = found["prompt"] or _find_common_tag(metadata)
    types: dict[str, Any] = {"resolution": int, "step_count": int}
    return TrainerSettings(
        directory, **{name: value for name, value in found.items() if type(value) is types.get(name, str)}
    )


def _parse_file(file: Path) -> Any:
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        if file.stat().st_size <= _MAX_FILE_BYTES:
            return (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes())
    return None


def _iterate_values(document: Any) -> Iterator[tuple[str, str | int]]:
    """Yield the non-empty scalars of the listed keys, breadth first."""
    known_keys, queue = {key for keys in _KEYS.values() for key in keys}, [document]
    for node in queue:
        if len(queue) < _MAX_VALUE_COUNT and isinstance(node, dict | list):
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(value, dict | list):
                    queue.append(value)
                elif key in known_keys and value and value != "None":
                    yield key, value


def _find_common_tag(metadata: dict[str, str]) -> str | None:
    """Find the most frequent tag of the captions, which by convention is the trigger."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        tags = [pair for counts in json.loads(metadata["ss_tag_frequency"]).values() for pair in counts.items()]
        return max(tags, key=lambda pair: pair[1])[0].strip()
    return None
