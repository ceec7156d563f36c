"""Discovery of the checkpoints in a training run's directory.

Accelerate's pickle files, which are stored beside the weights, are never opened.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import msgspec
import safetensors
import torch
import xxhash

from byrote.data.samples import escape_surrogates
from byrote.models.weights import iterate_weights, list_plain_tensors
from byrote.runtime.hashes import hash_files

LORA_FILES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")  # diffusers' name, and peft's
_COMPONENTS = ("unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3")


@dataclass(frozen=True)
class CheckpointFiles:
    step: int
    name: str
    path: Path
    parts: dict[str, Path]  # the directories that `save_pretrained` wrote, by pipeline component name
    files: list[Path]  # if `parts` is empty, a single file: a LoRA, or a network's state dict

    @cached_property
    def content_hash(self) -> str:
        return hash_files(self.files)

    def has_equal_weights(self, other: "CheckpointFiles") -> bool:
        """Compare the tensors. The metadata of a trainer's files differs even for equal weights."""
        return len(self.files) == len(other.files) and all(
            _hash_stored_tensors(first) == _hash_stored_tensors(second)
            for first, second in zip(self.files, other.files, strict=True)
        )


def _hash_stored_tensors(file: Path) -> str:
    with safetensors.safe_open(file, "pt") as tensors:
        return hash_tensors(map(tensors.get_tensor, sorted(tensors.keys())))


def find_checkpoints(
    run_directory: Path,
    paths_by_step: dict[int, list[Path]],
    final_file: Path | None,
    final_step: int | None,
    ema: bool,
) -> tuple[list[CheckpointFiles], dict[int, tuple[str, str]]]:
    """Find the complete checkpoints, and by step the name and defect of every other one.

    The run's final model comes last, unless its weights equal those of the checkpoint before it. Of the files of one
    step, only those with different weights are kept.
    """
    all_paths = [(step, path) for step, paths in paths_by_step.items() for path in paths]
    subdirectories = {
        name
        for _, path in all_paths
        for name in (*_COMPONENTS, *(f"{component}_ema" for component in _COMPONENTS))
        if (path / name).is_dir()
    }
    # A component of any checkpoint is required in all of them, because a script writes the components sequentially.
    layout = {name: f"{name}_ema" if ema and f"{name}_ema" in subdirectories else name for name in _COMPONENTS}
    layout = {name: subdirectory for name, subdirectory in layout.items() if subdirectory in subdirectories}
    checkpoints = [_list_checkpoint_files(step, path.name, path, layout) for step, path in all_paths]
    final_step = max(final_step or 0, max(paths_by_step, default=-1) + 1)
    if (run_directory / "model_index.json").is_file() and (layout or not paths_by_step):
        final_layout = {name: name for name in layout or _COMPONENTS if (run_directory / name).is_dir()}
        checkpoints.append(_list_checkpoint_files(final_step, "final", run_directory, final_layout))
    elif final_file:
        checkpoints.append(
            _list_checkpoint_files(final_step, "final", final_file, layout if final_file.is_dir() else {})
        )
    defects = [(checkpoint, _find_defect(checkpoint)) for checkpoint in checkpoints]
    complete: list[CheckpointFiles] = []
    for checkpoint in (checkpoint for checkpoint, defect in defects if not defect):
        may_repeat = complete and (checkpoint.name == "final" or checkpoint.step == complete[-1].step)
        if not (may_repeat and checkpoint.has_equal_weights(complete[-1])):
            complete.append(checkpoint)
    skipped = {
        checkpoint.step: (escape_surrogates(checkpoint.name), defect) for checkpoint, defect in defects if defect
    }
    return complete, skipped


def _list_checkpoint_files(step: int, name: str, path: Path, layout: dict[str, str]) -> CheckpointFiles:
    directories = {component: path / subdirectory for component, subdirectory in layout.items()}
    if directories:
        files = [file for directory in directories.values() for file in sorted(directory.glob("*.safetensors"))]
        return CheckpointFiles(step, name, path, directories, files)
    candidates = [path] if path.is_file() else [path / file for file in (*LORA_FILES, "model.safetensors")]
    return CheckpointFiles(step, name, path, {}, [file for file in candidates if file.is_file()][:1])


def _find_defect(checkpoint: CheckpointFiles) -> str:
    """Return the reason why `checkpoint` cannot be loaded, or an empty string if it is complete."""
    directories = checkpoint.parts.values()
    empty_directories = [directory for directory in directories if not any(directory.glob("*.safetensors"))]
    if empty_directories or not checkpoint.files:
        directory = (empty_directories or [checkpoint.path])[0]
        if any(directory.glob("*pytorch*.bin")):
            return "its weights are pickled, and byrote never unpickles. Save them as safetensors."
        return f"{directory.name} has no weight files. It may be partially written."
    for index_file in (file for directory in directories for file in directory.glob("*.safetensors.index.json")):
        try:
            shards = set(msgspec.json.decode(index_file.read_bytes())["weight_map"].values())
        except (msgspec.DecodeError, KeyError):
            return f"{index_file.name} is partially written."
        if not all((index_file.parent / shard).is_file() for shard in shards):
            return f"{index_file.parent.name} is missing a shard of its weights. It may be partially written."
    for file in checkpoint.files:
        try:
            with safetensors.safe_open(file, "pt"):
                continue
        except (OSError, safetensors.SafetensorError):
            return f"{file.name} is partially written or corrupt."
    return ""


def hash_weights(module: torch.nn.Module) -> str:
    return hash_tensors(weights for _, weights in iterate_weights(module))


def hash_tensors(tensors: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in chain.from_iterable(map(list_plain_tensors, tensors)):
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
