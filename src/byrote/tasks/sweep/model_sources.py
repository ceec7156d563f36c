"""Runs whose checkpoints are models: lab transformers, diffusers pipelines and user-defined networks."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any

import safetensors.torch
import torch

from byrote.data.samples import Note, escape_surrogates
from byrote.diffusion import Denoiser
from byrote.errors import InputError
from byrote.models.checkpoints import CheckpointFiles, find_checkpoints, hash_weights
from byrote.models.load import load
from byrote.models.transformer import Transformer
from byrote.runtime.hashes import hash_json
from byrote.tasks.sweep.candidates import LazyCheckpoint, translate_checkpoint_errors
from byrote.tasks.sweep.model_evaluation import ModelEvaluator
from byrote.tasks.sweep.options import LoadOptions
from byrote.tasks.sweep.sources import CheckpointSource, describe_skipped, make_ignored_notes
from byrote.tasks.sweep.trainer_files import find_saved_models, make_duplicate_error
from byrote.tasks.sweep.trainer_settings import TrainerSettings


def open_denoisers(run: Mapping[int, Any]) -> CheckpointSource:
    """Open a dict of Denoisers. They have no files, so they are identified by their predictions."""
    if not run or not all(isinstance(step, Integral) and isinstance(model, Denoiser) for step, model in run.items()):
        raise InputError("A dict passed as run must be non-empty and map integer steps to Denoisers.")
    models = {int(step): run[step] for step in sorted(run)}
    skipped: dict[int, tuple[str, str]] = {}

    def list_candidates(model_evaluator: ModelEvaluator | None) -> list[LazyCheckpoint]:
        assert model_evaluator is not None
        candidates = []
        for step, model in models.items():
            try:
                candidates.append(
                    LazyCheckpoint(
                        step,
                        f"step {step}",
                        model_evaluator.compute_fingerprint(model),
                        partial(models.get, step),
                        True,
                    )
                )
            except RuntimeError as error:  # torch's error for a shape or dtype mismatch
                skipped[step] = f"step {step}", f"it cannot be run ({' '.join(str(error).split())[:160]})."
        return candidates

    return CheckpointSource([lambda: models[min(models)]], list_candidates, skipped=skipped)


def open_saved_models(settings: TrainerSettings, load_options: LoadOptions) -> CheckpointSource:
    directory, base, deployment = settings.directory, load_options.base, load_options.deployment
    # A LoRA's scale applies to the checkpoints.
    load_kwargs = {
        name: value for name, value in vars(load_options).items() if name not in ("base", "ema", "deployment")
    }
    load_kwargs |= deployment._replace(lora_scale=None)._asdict()
    load_kwargs |= {name: load_kwargs[name] or getattr(settings, name) for name in ("resolution", "prediction_type")}
    saved = find_saved_models(directory)
    final_file = saved.final or (settings.find_path(settings.final_model) if settings.final_model else None)
    final_step = saved.final_step or settings.step_count
    checkpoint_files, skipped = find_checkpoints(
        directory, saved.paths_by_step, final_file, final_step, load_options.ema
    )
    if not checkpoint_files:
        raise InputError(
            f"{directory} has no complete safetensors checkpoint, and byrote never unpickles. "
            + " ".join(describe_skipped(skipped)[:3])
        )
    for first, second in pairwise(checkpoint_files):
        if first.step == second.step:
            raise make_duplicate_error(first.path, second.path, first.step)
    notes = make_ignored_notes(saved.ignored)
    if Transformer.is_checkpoint(checkpoint_files[0].path):
        candidates = [
            _make_lazy_checkpoint(checkpoint, "", lambda checkpoint: load(checkpoint.path, **load_kwargs))
            for checkpoint in checkpoint_files
        ]
        train, holdout = [
            file if file.exists() else None for file in (directory / "train.npy", directory / "holdout.npy")
        ]
        return CheckpointSource(
            [candidate.open for candidate in candidates], lambda _: candidates, None, skipped, notes, train, holdout
        )
    if base is None and not (directory / "model_index.json").is_file():
        cause = f", and its base model {settings.base[:200]!r} was not found" if settings.base else ""
        raise InputError(f"{directory} contains only the trained weights{cause}. Pass the base model as --base.")
    if hasattr(base, "scheduler"):
        raise InputError(
            "base is a loaded pipeline, which a sweep would overwrite with each checkpoint. Pass its path or hub id."
        )
    model = load(directory if base is None else base, **load_kwargs)
    if not hasattr(model, "pipeline"):
        return _open_custom_network(model, checkpoint_files, skipped)
    from byrote.models.adapters import AdapterLoader
    from byrote.models.embeddings import is_embedding, list_tokens
    from byrote.models.loading import load_component, suspend_offloading
    from byrote.models.lora import merge_lora  # diffusers takes seconds to import

    pipeline: Any = model.pipeline
    # Convolutions take 10% less time in this layout. The pipeline is private to the sweep, so no caller is affected.
    if model.network_name == "unet" and not deployment.offload:  # type: ignore[attr-defined]
        pipeline.unet.to(memory_format=torch.channels_last)
    if load_options.lora:  # it is part of the run's initial weights, so checkpoints add to it or replace it
        with suspend_offloading(pipeline, model.device, deployment.offload):
            merge_lora(pipeline)
    trigger, last_file = settings.prompt, checkpoint_files[-1].files[0]
    if not checkpoint_files[-1].parts and is_embedding(last_file):
        trigger = " ".join(list_tokens(last_file, trigger or last_file.stem))
    adapters = AdapterLoader(pipeline, deployment.lora_scale, trigger)
    model.lora_scale = deployment.lora_scale  # type: ignore[attr-defined]

    def load_weights(checkpoint: CheckpointFiles) -> Denoiser:
        with suspend_offloading(pipeline, model.device, deployment.offload):
            for name, weights in checkpoint.parts.items():
                if getattr(pipeline, name, None) is None:
                    raise InputError(f"The base model has no {name}. Check that the run started from it.")
                load_component(getattr(pipeline, name), weights)
            if not checkpoint.parts:
                adapters.apply(checkpoint.files[0])
        return model

    component_hashes = {
        name: hash_weights(component)
        for name, component in pipeline.components.items()
        if isinstance(component, torch.nn.Module)
    }
    # A training script overwrites the run's pipeline, so the hash excludes the components that checkpoints replace.
    fixed_components_hash = hash_json(
        {name: digest for name, digest in component_hashes.items() if name not in checkpoint_files[0].parts}
    )
    candidates = [
        replace(
            _make_lazy_checkpoint(checkpoint, fixed_components_hash, load_weights), has_user_code=bool(model.code_hash)
        )
        for checkpoint in checkpoint_files
    ]
    base_checkpoint = (
        None
        if base is None
        else LazyCheckpoint(0, "the base model", hash_json(component_hashes), lambda: model, bool(model.code_hash))
    )
    if any("_ema" in path.name for path in checkpoint_files[0].parts.values()):
        notes.append(Note("The checkpoints' EMA weights were evaluated"))
    if checkpoint_files[-1].name == "final" and checkpoint_files[-1].step != final_step:
        notes.append(Note("The final model's step is not recorded, so it is plotted after the last checkpoint"))
    return CheckpointSource([lambda: model], lambda _: candidates, base_checkpoint, skipped, notes, trigger=trigger)


def _open_custom_network(
    model: Denoiser, checkpoint_files: list[CheckpointFiles], skipped: dict[int, tuple[str, str]]
) -> CheckpointSource:
    network = getattr(model, "network", None)
    if not isinstance(network, torch.nn.Module) or checkpoint_files[0].parts:
        raise InputError(
            "base must be a pipeline, or a NetworkDenoiser of the nn.Module whose state dict the run saved."
        )
    model = copy.deepcopy(model)

    def load_weights(checkpoint: CheckpointFiles) -> Denoiser:
        try:
            safetensors.torch.load_model(model.network, checkpoint.files[0])  # type: ignore[attr-defined]
        except (RuntimeError, OSError) as error:
            raise InputError(
                f"Its weights do not match the base model ({' '.join(str(error).split())[:160]})."
            ) from error
        return model

    candidates = [
        replace(_make_lazy_checkpoint(checkpoint, "", load_weights), has_user_code=True)
        for checkpoint in checkpoint_files
    ]
    return CheckpointSource([lambda: model], lambda _: candidates, None, skipped)


def _make_lazy_checkpoint(
    checkpoint: CheckpointFiles, base_hash: str, load_weights: Callable[[CheckpointFiles], Denoiser]
) -> LazyCheckpoint:
    def open_model() -> Denoiser:
        with translate_checkpoint_errors():
            return load_weights(checkpoint)

    return LazyCheckpoint(
        checkpoint.step, escape_surrogates(checkpoint.name), hash_json([checkpoint.content_hash, base_hash]), open_model
    )
