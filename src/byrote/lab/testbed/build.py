"""`byrote lab testbed`."""

import os
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from byrote.data.images import encode_array_uri
from byrote.diffusion import Denoiser, Serving
from byrote.diffusion.generation import decode_latents, generate_latents
from byrote.errors import InputError
from byrote.lab.results import TestbedKind, TestbedResult
from byrote.lab.testbed.catalog import sample_catalog
from byrote.lab.testbed.copies import CopyRule, reconstruct_images
from byrote.lab.testbed.labels import label_prompts
from byrote.lab.testbed.recipes import get_recipe
from byrote.lab.testbed.training import train_autoencoder, train_denoiser
from byrote.models.loading import suppress_library_output
from byrote.models.testbed import LABEL_SAMPLE_COUNT, METADATA_NAME, PROMPTS_NAME, TestbedMetadata
from byrote.runtime import process_group
from byrote.runtime.cache import CACHE_DIRECTORY_NAME, ChunkCache, concatenate_chunks
from byrote.runtime.hashes import hash_json
from byrote.runtime.ownership import OwnedFiles
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import RunIdentity, check_seed
from byrote.stats.roc import compute_auc

_SERVING = Serving(steps=10, guidance=3.0, stochastic=False)
_FOLD_COUNT = 5
_AUTOENCODER_STEPS = 1_500


def make_testbed_identity(seed: int, steps: int | None, dataset: str) -> RunIdentity:
    """Validate the arguments, and return the identity of the build."""
    process_group.require_single_process("The lab")
    default_steps = get_recipe(dataset).steps
    if (steps := default_steps if steps is None else steps) < 1:
        raise InputError(f"steps must be a positive number, got {steps}.")
    return RunIdentity(command="testbed", seed=check_seed(seed), settings={"steps": steps, "dataset": dataset})


def build_testbed(
    out: str | os.PathLike[str],
    *,
    dataset: str = "fashion",
    seed: int = 0,
    steps: int | None = None,
    data: str | os.PathLike[str] | None = None,
    cache_directory: Path | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> TestbedResult:
    """Train a testbed, label its prompts, and write both to `out`/model.

    Args:
        out: The output directory.
        dataset: "fashion" or "cifar10".
        seed: The seed of the captions, the duplicates and the weights.
        steps: The number of training steps of the denoiser. Defaults to that of the dataset's recipe.
        data: The dataset's directory. For Fashion-MNIST, None uses Debian's package or a download.
        cache_directory: The directory for intermediate results, from which an interrupted call resumes. The default
            is `out`.
        overwrite: Whether to replace an existing model in `out`.
        progress: Called as `progress(stage, done, total)`.

    Returns:
        The label counts of each kind of prompt, the AUC of wording alone, and the copy rate of real holdout images.

    Raises:
        InputError: If an argument is invalid, `out`/model cannot be replaced, the data cannot be read, or
            training diverges.
    """
    identity = make_testbed_identity(seed, steps, dataset)
    step_count: int = identity.settings["steps"]
    cache = ChunkCache(Path(cache_directory or out) / CACHE_DIRECTORY_NAME / hash_json(identity))
    (model_files := OwnedFiles(Path(out), "testbed model", ["model"])).check_replaceable(overwrite)
    recipe = get_recipe(dataset)
    images, traits = recipe.read_dataset(data)
    catalog = sample_catalog(recipe, images, traits, seed)
    vae = train_autoencoder(recipe, images, min(_AUTOENCODER_STEPS, step_count), cache, progress)
    model = train_denoiser(recipe, vae, catalog, step_count, seed, cache, progress)
    model.serving = _SERVING
    rule = CopyRule.from_catalog(model, catalog, cache)
    prompts = [entry.prompt for entry in catalog.entries]
    batches = cache.map_texts(
        prompts, 64, lambda batch: {"pictures": _generate_images(model, batch)}, "Labeling", progress
    )
    generated = concatenate_chunks(batches)["pictures"]
    table = label_prompts(catalog.entries, rule(generated), seed)

    def write_model(directory: Path) -> None:
        with suppress_library_output():
            model.pipeline.save_pretrained(directory)
        (directory / METADATA_NAME).write_bytes(msgspec.json.encode(TestbedMetadata(seed, _SERVING, dataset)) + b"\n")
        table.to_csv(directory / PROMPTS_NAME, index=False, lineterminator="\n")
        for name in ("memorized", "benign"):
            (directory / f"{name}.txt").write_text("".join(f"{text}\n" for text in table.prompt[table.label == name]))

    model_files.write({"model": write_model}, overwrite)
    holdout_images = images[catalog.holdout_indices[: len(prompts)]]
    kinds = []
    for kind in _summarize_kinds(table):
        row = prompts.index(kind.example)
        previews = [reconstruct_images(model, images[[catalog.entries[row].picture]])[0], *generated[row, :6]]
        kinds.append(replace(kind, pictures=[encode_array_uri(image) for image in previews]))
    chance_copy_rate = float(rule(reconstruct_images(model, holdout_images)).copied.mean())
    return TestbedResult(
        **vars(identity), kinds=kinds, wording_auc=compute_wording_auc(table), chance_copy_rate=chance_copy_rate
    )


def _generate_images(model: Denoiser, prompts: list[str]) -> np.ndarray:
    latents = generate_latents(model, model.encode_text(prompts)[0], range(LABEL_SAMPLE_COUNT), seed=2**32)
    return decode_latents(model, latents)


def _summarize_kinds(table: pd.DataFrame) -> list[TestbedKind]:
    # A family is smaller than its nominal size if its similar images were already used.
    rows = table.rows.where(table.kind.isin(["duplicated", "mixed"]), table.groupby("kind").rows.transform("max"))
    kinds = []
    for (kind, count), group in table.groupby(["kind", rows]):
        memorized, benign, unclear = (int((group.label == name).sum()) for name in ("memorized", "benign", "unclear"))
        kinds.append(TestbedKind(kind, int(count), memorized, benign, unclear, group.prompt.iloc[0]))
    return kinds


def compute_wording_auc(table: pd.DataFrame) -> float | None:
    """Compute the cross-validated AUC of a logistic regression that predicts the label from words and length alone."""
    table = table[table.label != "unclear"]
    memorized = (table.label == "memorized").to_numpy()
    if min(memorized.sum(), (~memorized).sum()) < _FOLD_COUNT:
        return None
    word_counts = CountVectorizer(token_pattern=r"\S+").fit_transform(table.prompt).toarray()
    features = np.column_stack([word_counts, word_counts.sum(1)])
    scores = cross_val_predict(
        LogisticRegression(max_iter=500), features, memorized, cv=_FOLD_COUNT, method="predict_proba"
    )
    return compute_auc(scores[memorized, 1], scores[~memorized, 1])
