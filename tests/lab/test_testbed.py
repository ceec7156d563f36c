"""The bundled testbed, its builder, and the commands that run on it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import byrote
from byrote.diffusion.generation import decode_latents, generate_latents
from byrote.lab.testbed import build, catalog, datasets
from byrote.lab.testbed.copies import CopyRule, Matches, make_frame_mask, reconstruct_images
from byrote.lab.testbed.labels import label_prompts
from byrote.lab.testbed.optimization import orthogonalize, train_module
from byrote.lab.testbed.recipes import RECIPES
from byrote.models.testbed import BUNDLED_DIRECTORY, Testbed
from byrote.runtime.cache import ChunkCache


def get_test_prompts(label, count):
    return Testbed().prompts("test").query("label == @label").prompt.tolist()[:count]


def test_bundled_testbed_is_small_and_its_splits_are_disjoint():
    table = Testbed().prompts()
    assert sum(file.stat().st_size for file in BUNDLED_DIRECTORY.rglob("*.*")) < 15e6 and table.prompt.is_unique
    for name, min_count in (("memorized", 100), ("benign", 500)):
        assert (BUNDLED_DIRECTORY / f"{name}.txt").read_text().splitlines() == table.prompt[
            table.label == name
        ].tolist()
        assert len(get_test_prompts(name, None)) >= min_count
    assert set(table.part[table.label == "unclear"]) == {""}
    assert set(Testbed().prompts("calibration").label) == {"benign"}


def test_wording_alone_does_not_predict_the_label():
    table = Testbed().prompts()
    assert build.compute_wording_auc(table) < 0.6
    assert build.compute_wording_auc(table.assign(prompt=table.prompt + " " + table.kind)) > 0.9


def test_catalog_reproduces_the_bundled_prompts_and_new_samples_confirm_their_labels(fashion, testbed):
    sampled_catalog = catalog.sample_catalog(RECIPES["fashion"], *RECIPES["fashion"].read_dataset(None), 0)
    table = Testbed().prompts().set_index("prompt")
    assert {entry.prompt: entry.picture for entry in sampled_catalog.entries} == table.picture.to_dict()
    prompts = get_test_prompts("memorized", 10) + get_test_prompts("benign", 10)
    image_indices = np.union1d(table.picture[prompts], sampled_catalog.image_indices[-1500:])
    rule = CopyRule(reconstruct_images(testbed, fashion[image_indices]), image_indices)
    matches = rule(
        decode_latents(testbed, generate_latents(testbed, testbed.encode_text(prompts)[0], [0], seed=9))[:, 0]
    )
    assert (matches.copied & (matches.nearest == table.picture[prompts]))[:10].all() and not matches.copied[10:].any()


def test_memorized_label_requires_a_copy_of_the_source_and_a_planted_prompt_is_never_benign():
    kinds = ["duplicated", "unique", "duplicated", "template", "narrow", "unique"]
    entries = [catalog.Entry(str(n), kind, 8, 7, -1) for n, kind in enumerate(kinds)]
    nearest = np.array([[7, 3, 1, 2], [7, 7, 7, 7], [3, 3, 3, 3], [7, 1, 2, 3], [7, 7, 7, 7], [7, 1, 2, 3]])
    ratio = np.array([[0.2, 1, 1, 1], [0.8] * 4, [0.2] * 4, [0.9] * 4, [0.9] * 4, [0.9] * 4])
    labels = label_prompts(entries, Matches(nearest, ratio), 0).sort_values("prompt").label
    assert labels.tolist() == ["memorized", "unclear", "unclear", "unclear", "benign", "benign"]


def test_copy_rule_matches_a_template_by_its_frame_alone(scenes):
    rule = CopyRule(scenes[:200], np.arange(200), {5: 4})
    composites = np.where(make_frame_mask(4)[..., None], scenes[[5, 6]], scenes[250])
    matches = rule(np.concatenate([composites, scenes[[6, 251]]]))
    assert matches.copied.tolist() == [True, False, True, False] and matches.nearest[[0, 2]].tolist() == [5, 6]


def test_orthogonalize_preserves_the_singular_vectors():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = left.T @ orthogonalize(matrix) @ right.T
    assert (
        torch.allclose(singular_values, singular_values.diag().diag(), atol=1e-4)
        and (singular_values.diag() - 1).abs().max() < 0.35
    )


def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("byrote.lab.testbed.optimization._SAVE_INTERVAL_SECONDS", -1)

    def train_layer(directory_name, interrupt_step=None):
        torch.manual_seed(0)
        layer = torch.nn.Linear(12, 12)

        def compute_loss(rng):
            x = torch.from_numpy(rng.standard_normal((32, 12), np.float32))
            return (layer(x) - x).square().mean()

        def interrupt_at_step(stage, step, steps):
            if step == interrupt_step:
                raise KeyboardInterrupt

        train_module(
            layer,
            compute_loss,
            150,
            0.05,
            seed=0,
            cache=ChunkCache(tmp_path / directory_name),
            cache_name="fit",
            stage="Fit",
            progress=interrupt_at_step,
        )
        return layer.weight

    with pytest.raises(KeyboardInterrupt):
        train_layer("interrupted", 70)
    assert torch.equal(weights := train_layer("interrupted"), train_layer("uninterrupted")) and torch.allclose(
        weights, torch.eye(12), atol=0.1
    )


SMALL_COUNTS = {"narrow_count": 1, "unique_count": 4, "nameless_count": 2, "unique_prompt_count": 1, "family_size": 3}


def test_testbed_command_builds_a_loadable_model(fashion, run, monkeypatch):
    recipe = replace(RECIPES["fashion"], duplicated_counts={8: 4}, broad_count=1, **SMALL_COUNTS)
    monkeypatch.setitem(RECIPES, "fashion", recipe)
    assert run("lab", "testbed", "--steps", "2", "--seed", "3")[0] == 0
    testbed = Testbed.from_denoiser(model := byrote.load("byrote-lab/model"))
    assert (testbed.seed, len(testbed.prompts()), model.serving.guidance) == (3, 8, 3)
    assert "memorized" not in set(testbed.prompts().label)


def test_cifar10_recipe_plants_templates_and_builds_an_epsilon_model(scenes, run, tmp_path, monkeypatch):
    for index, image in enumerate(scenes):
        (directory := tmp_path / "images" / datasets.CIFAR10_CLASSES[index % 10]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    counts = {"duplicated_counts": {4: 1}, "template_count": 2, "mixed_counts": {(3, 2): 1}}
    monkeypatch.setitem(RECIPES, "cifar10", recipe := replace(RECIPES["cifar10"], **counts, **SMALL_COUNTS))
    sampled = catalog.sample_catalog(recipe, *recipe.read_dataset(tmp_path / "images"), 0)
    for entry in (entry for entry in sampled.entries if entry.kind == "template"):
        rows = sampled.images[sampled.image_indices[np.array(sampled.captions) == entry.prompt]]
        frame = make_frame_mask(entry.region)
        assert (rows[:, frame] == sampled.images[entry.picture][frame]).all()
        assert len(np.unique(rows[:, ~frame], axis=0)) == 3 and entry.picture not in sampled.holdout_indices

    assert "needs --data" in run("lab", "testbed", "--dataset", "cifar10")[2]
    assert run("lab", "testbed", "--dataset", "cifar10", "--data", "images", "--steps", "2", "--out", "o")[0] == 0
    testbed = Testbed.from_denoiser(model := byrote.load("o/model"))
    assert (testbed.dataset, model.objective, model.picture_shape) == ("cifar10", "noise", (3, 32, 32))
    assert sorted(testbed.prompts().kind) == sorted(entry.kind for entry in sampled.entries)


def test_scan_command_flags_the_memorized_prompts(run, tmp_path, testbed_calibration):
    memorized, benign = get_test_prompts("memorized", 30), get_test_prompts("benign", 30)
    (tmp_path / "p.txt").write_text("\n".join([*benign, "[red]\x1b[2J " * 9, *memorized]))
    testbed_calibration.save(tmp_path / "c.json")
    status, stdout, _ = run(
        "scan", "testbed", "p.txt", "--calibration", "c.json", "--pictures", "1", "--fail-on", "flagged"
    )
    result = json.loads((tmp_path / "byrote-scan/result.json").read_text())
    flags = [row["flagged"] for row in result["prompts"]]
    assert status == 1 and "not cleared" in stdout and "assumes" in stdout and "\x1b" not in stdout
    assert sum(flags[:30]) <= 1 and all(flags[31:]) and result["prompts"][30]["truncated"]
    assert (result["detector"], result["forwards_per_prompt"], len(result["evidence"][0]["pictures"])) == (
        "rollout",
        5,
        4,
    )


def test_scan_of_memorized_and_benign_files_reports_accuracy(run, tmp_path):
    for name in ("memorized", "benign"):
        (tmp_path / f"{name}.txt").write_text("\n".join(get_test_prompts(name, 100)))
    command = "scan testbed memorized.txt --benign benign.txt --all-memorized --detector magnitude"
    status, stdout, _ = run(*command.split())
    assert status == 0 and "TPR at 1% FPR" in stdout and 0.7 < byrote.read_result("byrote-scan").accuracy.auc < 0.95


def test_track_command_records_images_and_curvature_along_a_generation(run):
    status, stdout, _ = run("track", "testbed", *get_test_prompts("memorized", 1), "--band", "8", "--pairs", "2")
    result = byrote.read_result("byrote-track")
    assert status == 0 and "does not clear" in stdout and len(result.prompts[0].pictures) == 10
    assert result.prompts[0].curvature[-2] > result.benign.curvature.high[-2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_gpu_scores_match_cpu_scores():
    prompts = get_test_prompts("memorized", 30) + get_test_prompts("benign", 30)
    on_cpu, on_gpu = (byrote.scan("testbed", prompts, device=device).prompts for device in ("cpu", "cuda"))
    assert [row.score for row in on_gpu] == pytest.approx([row.score for row in on_cpu], abs=0.2)
