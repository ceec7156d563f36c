"""Soft prompts and their verification."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

import byrote
from byrote.copies.repeats import RepeatedImages
from byrote.diffusion.generation import decode_latents
from byrote.geometry import Curvature, Field, Magnitude, Rollout, SharedProbeCache
from byrote.geometry.detectors import DETECTORS, run_detector
from byrote.lab import mitigation_experiment
from byrote.lab.mitigation_experiment import MitigationExperiment
from byrote.lab.testbed import catalog, evaluation
from byrote.lab.testbed.catalog import NAME_WORDS
from byrote.lab.testbed.recipes import RECIPES
from byrote.lab.testbed.training import convert_to_tensor
from byrote.models.testbed import Testbed
from byrote.models.weight_hashes import hash_model
from byrote.runtime.cache import ChunkCache
from byrote.runtime.progress import ignore_progress
from byrote.tasks.mitigate.attribution import compute_word_attributions
from byrote.tasks.mitigate.optimizer import MitigationOptimizer
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig, SoftPrompts, compute_score_gradient
from byrote.tasks.scan.sampler import PromptSampler
from tests import tiny_pipelines
from tests.mixtures import Mixture
from tests.tasks.mitigate.conftest import MEMORIZED, SERVED, TUNING, make_generator
from tests.tiny_pipelines import SHORT_PROMPTS


@pytest.mark.parametrize("name", DETECTORS)
def test_each_detector_is_optimized_through_the_code_that_scores_it(name):
    probes, detector = SharedProbeCache(Mixture(16)), DETECTORS[name](level=0.4)
    soft_prompts = SoftPrompts(probes, detector, ["copy 0", "copy 1"], OptimizerConfig(first_stride=0.01, steering=0))
    soft_prompts.step([1])
    before, after = (
        run_detector(detector, Field(probes, each)).value for each in (soft_prompts.original, soft_prompts.condition)
    )
    assert (
        after[0] == before[0]
        and after[1] < before[1]
        and soft_prompts.compute_change_norms() == pytest.approx([0, 0.01])
    )


def test_the_change_converges_where_fidelity_and_score_balance():
    def linear(field):
        return 40 * field.condition["mean"].sum(1)

    soft_prompts = SoftPrompts(
        SharedProbeCache(Mixture()), linear, ["copy 0"], OptimizerConfig(strength=0.6, steering=0)
    )
    for _ in range(30):
        soft_prompts.step([0])
    change = soft_prompts.condition["mean"] - (start := soft_prompts.original["mean"])
    assert torch.allclose(change, -0.3 * start.norm() / 6**0.5, atol=1e-4)


def test_memory_does_not_grow_with_the_directions_and_the_gradient_is_the_same(monkeypatch):
    model = byrote.load(tiny_pipelines.build_pipeline("sd"), batch_size=1)
    condition = model.encode_text(["a fox"])[0]

    def measure_saved_tensors(pairs):
        sizes = []
        monkeypatch.setattr(
            "byrote.tasks.mitigate.soft_prompts._make_alias", lambda x: sizes.append(x.numel()) or x.detach()
        )
        gradient = compute_score_gradient(SharedProbeCache(model), Curvature(0.5, pairs, "noise"), condition)
        return sum(sizes), gradient["encoder_hidden_states"]

    (few, _), (many, recomputed) = measure_saved_tensors(1), measure_saved_tensors(6)
    model.batch_size = 100
    unbatched, direct = measure_saved_tensors(6)
    assert many < 1.2 * few and unbatched > 5 * few and torch.allclose(recomputed, direct, atol=1e-5)
    assert not direct[:, 0].any() and direct[:, 1].any()


@pytest.mark.parametrize("family", ["sd", "sd_v", "sdxl", "sd3", "flux", "pixart", "pixart_sigma"])
def test_each_family_takes_the_result_and_keeps_its_weights(family):
    pipeline = tiny_pipelines.build_pipeline(family)
    model, scanner = byrote.load(pipeline), byrote.Scanner(pipeline, SHORT_PROMPTS, rate=0.5, detector="magnitude")
    weights, top, low = (
        hash_model(model),
        scanner.calibration.highest[0],
        min(SHORT_PROMPTS, key=lambda p: scanner.score(p).score),
    )
    result = byrote.mitigate(pipeline, [top, low], calibration=scanner.calibration, rate=0.5, verify=False)
    assert [each.status for each in result.prompts] == ["unverified", "unflagged"] and not result.verified
    original = model.convert_for_pipeline(model.encode_text([top, low])[0])
    for name, value in result.pipeline_kwargs.items():
        assert torch.allclose(value[1], original[name][1], atol=1e-5)
        assert not (value.is_floating_point() and torch.equal(value[0], original[name][0]))
    gradients = compute_score_gradient(SharedProbeCache(model), Magnitude(), model.encode_text([top])[0])
    assert all(gradient.any() for gradient in gradients.values())
    options = {"num_inference_steps": 2, "output_type": "np", "height": 16, "width": 16}
    options |= {"use_resolution_binning": False} if "pixart" in family else {}
    new, old = (
        pipeline(**arguments, **options, generator=make_generator()).images
        for arguments in (result.pipeline_kwargs, {"prompt": [top, low]})
    )
    assert np.allclose(new[1], old[1], atol=1e-4) and not np.allclose(new[0], old[0], atol=1e-5)
    assert hash_model(model) == weights and all(each.grad is None for each in model.network.parameters())


def test_the_trigger_word_is_deleted_within_the_strength_and_before_any_gradient_step():
    probes, prompts = SharedProbeCache(model := Mixture(32)), ["copy my bag"]
    soft_prompts = SoftPrompts(probes, Rollout(), prompts, OptimizerConfig(strength=1e3, max_deletions=1))
    assert soft_prompts.delete_word(0, Rollout()) is not None and soft_prompts.deleted_words == [["copy"]]
    expected = model.encode_text(["my bag"])[0]
    assert all(torch.equal(value, expected[name]) for name, value in soft_prompts.condition.items())
    assert soft_prompts.delete_word(0, Rollout()) is None
    assert SoftPrompts(probes, Rollout(), prompts, OptimizerConfig(strength=0.1)).delete_word(0, Rollout()) is None
    (descended := SoftPrompts(probes, Rollout(), prompts, OptimizerConfig(strength=1e3))).step([0])
    assert descended.delete_word(0, Rollout()) is None


def test_a_class_has_no_embedding_to_change():
    with pytest.raises(byrote.MissingCapabilityError, match="no embedding"):
        byrote.mitigate(tiny_pipelines.build_pipeline("dit"), list("0123"), list("0123"), rate=0.5, verify=False)


def test_the_copy_is_gone_from_the_pipelines_own_images(pipe, testbed, testbed_calibration, fashion, tmp_path):
    result = byrote.mitigate(pipe, MEMORIZED[:3], calibration=testbed_calibration, out=tmp_path)
    assert result.verified and all(each.p_value_before <= 0.01 < each.p_value_after for each in result.prompts)
    source = decode_latents(
        testbed, testbed.encode(convert_to_tensor(fashion[TUNING.set_index("prompt").picture[MEMORIZED[:3]]]))
    )
    old, new = (
        np.linalg.norm(
            (255 * pipe(**arguments, **SERVED, generator=make_generator(5)).images - source).reshape(3, -1), axis=1
        )
        for arguments in ({"prompt": MEMORIZED[:3]}, result.pipeline_kwargs)
    )
    assert (new > 2 * old).all()
    stored, first = byrote.read_result(tmp_path), safetensors.torch.load_file(tmp_path / result.prompts[0].file)
    assert stored == result and torch.equal(stored.pipeline_kwargs["prompt_embeds"][:1], first["prompt_embeds"])
    alone = byrote.mitigate(pipe, MEMORIZED[0], calibration=testbed_calibration, verify=False, explain=False)
    batched = byrote.mitigate(pipe, MEMORIZED[:3], calibration=testbed_calibration, verify=False, explain=False)
    assert torch.allclose(
        alone.pipeline_kwargs["prompt_embeds"], batched.pipeline_kwargs["prompt_embeds"][:1], atol=1e-2
    )


def test_a_score_that_was_only_gamed_is_a_failure(testbed, testbed_calibration, tmp_path):
    def gamed(field):
        """Decrease at the slightest change of the memorized prompt's embedding."""
        gap = (field.condition["encoder_hidden_states"] - 1e-3 - target).flatten(1).norm(dim=1)
        return -gap.log()

    target = testbed.encode_text(MEMORIZED[:1])[0]["encoder_hidden_states"]
    optimizer = MitigationOptimizer(
        SharedProbeCache(testbed), gamed, [1.0], 1.0, testbed.serving, 4, OptimizerConfig(0.1, most_steps=2)
    )
    optimized = optimizer(MEMORIZED[:1])
    assert (
        optimized.scores[0] < 1 and optimized.verdicts[0][0] == "failed" and "still match" in optimized.verdicts[0][1]
    )


def test_a_failure_is_neither_served_nor_saved(run, testbed_calibration, tmp_path):
    testbed_calibration.save(tmp_path / "c.json")
    command = "mitigate", "testbed", MEMORIZED[0], "--calibration", "c.json", "--fail-on", "failed", "--out", "o"
    status, output, _ = run(*command, "--samples", "4")
    assert (status, "verified" in output, len([*tmp_path.glob("o/embeddings/*")])) == (0, True, 1)
    status, output, _ = run(*command, "--no-verify", "--strength", "0.02", "--overwrite")
    assert (status, "still flagged" in output, len([*tmp_path.glob("o/embeddings/*")])) == (1, True, 0)
    for serve in (lambda result: result.pipeline_kwargs, lambda result: result.save("e.safetensors")):
        with pytest.raises(byrote.MitigationError):
            serve(byrote.read_result("o"))


def test_an_image_in_train_fails_verification(testbed, testbed_calibration, fashion):
    options = {"calibration": testbed_calibration, "samples": 4, "explain": False}
    train = np.pad(fashion[:300], ((0, 0), (2, 2), (2, 2)))
    first = byrote.mitigate(testbed, MEMORIZED[0], train=train, **options)
    assert first.verified and "training image" in first.prompts[0].reason
    served = {"encoder_hidden_states": first.pipeline_kwargs["prompt_embeds"]}
    sampler = PromptSampler(testbed, testbed.serving, 0)
    extended_train = np.concatenate([train, sampler.generate_images(served, range(4, 20))[0, ..., 0]])
    second = byrote.mitigate(testbed, MEMORIZED[0], train=extended_train, **options).prompts[0]
    assert second.steps > first.prompts[0].steps


def test_repeats_are_matched_with_noise_or_mirrored_and_unrelated_images_are_not(scenes, rng):
    def add_noise(image, count):
        return (image + rng.normal(0, 6, (count, *image.shape))).clip(0, 255).astype(np.uint8)

    repeats = RepeatedImages(
        np.concatenate([add_noise(scenes[0], 3), add_noise(scenes[1], 2), scenes[2:5]]), scenes[100:116]
    )
    assert repeats.has_repeats and repeats.match_images(add_noise(scenes[1, :, ::-1], 4)).all()
    assert not repeats.match_images(scenes[5:100]).any() and not RepeatedImages(scenes[:8], scenes[100:116]).has_repeats


def test_the_explanation_finds_the_name_tokens(testbed):
    top_words = [
        max(compute_word_attributions(SharedProbeCache(testbed), Rollout(), p), key=lambda w: w[1])
        for p in MEMORIZED[:20]
    ]
    assert sum(word in NAME_WORDS for word, _ in top_words) >= 12  # chance gives 7


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_half_precision_on_a_gpu_mitigates_too():
    assert byrote.mitigate("testbed", MEMORIZED[:3], device="cuda").verified


def test_the_lab_compares_mitigations_by_evaluating_their_images(
    testbed, testbed_calibration, fashion, tmp_path, monkeypatch
):
    full_catalog = catalog.sample_catalog(RECIPES["fashion"], *RECIPES["fashion"].read_dataset(None), 0)
    memorized_images = TUNING.set_index("prompt").picture[MEMORIZED[:4]]
    small_catalog = replace(
        full_catalog, image_indices=np.concatenate([memorized_images, full_catalog.image_indices[-2000:]])
    )
    for name, value in {
        "sample_catalog": lambda *_: small_catalog,
        "_CLASSIFIER_STEPS": 100,
        "_HOLDOUT_IMAGE_COUNT": 100,
    }.items():
        monkeypatch.setattr(evaluation, name, value)
    monkeypatch.setattr(mitigation_experiment, "_SAMPLE_INDICES", range(1_000, 1_001))
    monkeypatch.setattr(mitigation_experiment, "_STRENGTHS", (1.2,))
    chunks, scores = ChunkCache(tmp_path), testbed_calibration.scores
    optimizer = MitigationOptimizer(
        SharedProbeCache(testbed), Rollout(), scores, testbed_calibration.compute_threshold(0.01), testbed.serving, 4
    )
    experiment = MitigationExperiment(
        optimizer,
        evaluation.MitigationEvaluator(testbed, Testbed(), None, chunks, ignore_progress),
        chunks,
        ignore_progress,
    )
    benign = TUNING.prompt[TUNING.label == "benign"].tolist()
    comparison = experiment.run(MEMORIZED[:4], benign, 2, {"rollout": Rollout(steps=2)})
    assert (
        comparison.memorized.copy_rate == 1
        and comparison.default.copy_rate <= 0.25
        and comparison.benign.copy_rate == 0
    )
    assert (
        comparison.classifier_accuracy > 0.5
        and comparison.benign.fidelity > 0.6 > comparison.curves["Wen et al."][-1].copy_rate
    )
    assert {"lower guidance", "random tokens", "embedding noise", "rollout"} < comparison.curves.keys()
