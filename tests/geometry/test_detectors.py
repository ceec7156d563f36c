"""The detectors, compared with exact results and with a reference implementation that caches nothing."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

import byrote
from byrote.diffusion import Schedule
from byrote.geometry import Anisotropy, Curvature, Field, Magnitude, SharedProbeCache, Sharpness
from byrote.geometry.calibration import compute_p_values
from byrote.geometry.curvature import probe_sphere
from byrote.geometry.detectors import DEFAULT_DETECTOR, DETECTORS, run_detector
from byrote.geometry.scoring import score_prompts
from byrote.stats import roc
from tests import tiny_pipelines
from tests.mixtures import Mixture, make_prompts


def make_field(model, prompts, seed=0):
    return Field(SharedProbeCache(model, seed), model.encode_text(prompts)[0])


def compute_score_difference(model, z, t, prompt):
    """Differentiate the two log densities with autograd, independently of the denoiser's code."""
    steps, condition = torch.full((len(z),), t), model.encode_text([prompt])[0]
    log_ratio = model.compute_log_density(z, steps, condition) - model.compute_log_density(z, steps, None)
    return torch.autograd.grad(log_ratio.sum(), z, create_graph=True)[0]


@pytest.mark.parametrize("prompt", ["copy 0", "broad 1"])
def test_curvature_converges_to_negative_mean_divergence_over_the_ball(prompt):
    model, t = Mixture(), 30
    generator = torch.Generator().manual_seed(0)
    center = torch.full((6,), 0.3)
    radius = float(model.schedule.sigma[t]) * math.sqrt(6)
    directions = torch.nn.functional.normalize(torch.randn(100_000, 6, generator=generator))
    ball_points = (
        center + radius * directions * torch.rand(100_000, 1, generator=generator) ** (1 / 6)
    ).requires_grad_()
    unit_field = torch.nn.functional.normalize(compute_score_difference(model, ball_points, t, prompt))
    divergence = sum(
        torch.autograd.grad(unit_field[:, i].sum(), ball_points, retain_graph=True)[0][:, i] for i in range(6)
    )
    coarse, fine = (
        probe_sphere(make_field(model, [prompt]), center, t, pairs).estimate_curvature() for pairs in (40, 640)
    )
    assert abs(fine.value + divergence.mean()) < 3 * fine.error < 0.1
    assert 3 < coarse.error / fine.error < 5.5


def test_curvature_is_positive_at_a_maximum_and_negative_at_a_minimum():
    peak_model, minimum_model = (Mixture(difference_scale=sign) for sign in (1, -1))
    detector = Curvature(level=0.05, pairs=8, centre=peak_model.encode_text(["copy 0"])[0]["mean"][0])
    max_curvature = 6 / (float(peak_model.schedule.sigma[5]) * math.sqrt(6))
    assert 0.9 * max_curvature < detector(make_field(peak_model, ["copy 0"])).value <= max_curvature
    assert detector(make_field(minimum_model, ["copy 0"])).value < -0.9 * max_curvature


@pytest.mark.parametrize("scale", [0.01, 7.0])
def test_scaling_the_difference_scales_magnitude_but_not_curvature(scale):
    unscaled, scaled = (make_field(Mixture(difference_scale=factor), ["copy 0", "broad 0"]) for factor in (1, scale))
    assert torch.allclose(Curvature(centre="free")(scaled).value, Curvature(centre="free")(unscaled).value, atol=2e-3)
    assert torch.allclose(Magnitude()(scaled), scale * Magnitude()(unscaled), rtol=2e-3)


def test_baseline_detectors_match_their_definitions():
    model, t = Mixture(), 40
    field = make_field(model, ["copy 0"])
    sigma = float(model.schedule.sigma[40])
    z = field.start()[None].requires_grad_()
    difference = compute_score_difference(model, z, t, "copy 0")
    assert Magnitude(0.4)(field).item() == pytest.approx(sigma * difference.norm().item(), rel=1e-4)
    (hessian_product,) = torch.autograd.grad(difference, z, difference.detach())
    assert Sharpness(0.4, reach=1e-3)(field).item() == pytest.approx(hessian_product.square().sum().item(), rel=0.01)


@pytest.mark.parametrize(("family", "weight"), [("sd", 2), ("sd_v", 0.1)])
def test_published_detectors_equal_their_definitions_on_the_raw_network(family, weight):
    pipeline = tiny_pipelines.build_pipeline(family)
    field = make_field(byrote.load(pipeline), ["a fox"])
    states = torch.cat(pipeline.encode_prompt("a fox", "cpu", 1, True))
    alpha, sigma = field.scales(982)

    def predict(z, timestep):
        return pipeline.unet(z.expand(2, *z.shape), timestep, states).sample

    def compute_noise_difference(z):
        conditional, unconditional = predict(z, 981)
        return (conditional - unconditional) * (alpha if family == "sd_v" else 1)

    norms, cosines, product_norms = [], [], []
    for z in map(field.start, range(2)):
        conditional, unconditional = predict(z, 41).flatten(2).detach().numpy()
        pixels = zip(unconditional.T, (conditional - unconditional).T, strict=True)
        cosines.append(np.mean([u @ v / np.linalg.norm(u) / np.linalg.norm(v) for u, v in pixels]))
        difference = compute_noise_difference(z).detach()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            product = torch.autograd.functional.jvp(compute_noise_difference, z, difference)[1]
        norms.append(difference.norm().item())
        product_norms.append(product.norm().item() / sigma**2)
    assert Magnitude(0.982, 2)(field).item() == pytest.approx(np.mean(norms), rel=1e-3)
    assert (Anisotropy(draws=2)(field).item() - np.mean(norms)) / weight == pytest.approx(np.mean(cosines), abs=2e-3)
    assert Sharpness(0.982, 2)(field).item() ** 0.5 == pytest.approx(np.mean(product_norms), rel=0.03)


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_separates_memorized_from_benign_prompts(name):
    detector = DETECTORS[name](level=0.3)
    memorized_scores, benign_scores = (
        score_prompts(SharedProbeCache(Mixture(32)), detector, make_prompts(prefix, 50))["score"]
        for prefix in ("copy", "wide")
    )
    assert roc.compute_auc(memorized_scores, benign_scores) > 0.95


@pytest.mark.parametrize("name", sorted(DETECTORS.keys() - {"anisotropy"}))  # which is defined on raw outputs
def test_scores_are_independent_of_the_training_objective(name):
    expected, *other_scores = (
        run_detector(DETECTORS[name](), make_field(Mixture(objective=objective), ["copy 0", "wide 0"])).value
        for objective in ("noise", "sample", "velocity", "flow")
    )
    assert all(torch.allclose(actual, expected, rtol=0.02, atol=1e-3) for actual in other_scores)


@pytest.mark.parametrize("objective", ["sample", "velocity", "flow"])
def test_difference_is_unscaled_where_alpha_is_zero(objective):
    sigma = torch.linspace(0, 1, 11, dtype=torch.float64)
    model = Mixture(objective=objective, schedule=Schedule(1 - sigma, sigma))
    field = make_field(model, ["copy 0"])
    expected = model.means.mean(0) - field.condition["mean"]
    assert torch.allclose(field.difference(field.start(), 10), expected, atol=1e-5)


@pytest.mark.parametrize("name", DETECTORS)
def test_zero_difference_gives_finite_score_and_gradient(name):
    field = make_field(Mixture(), ["", "copy 0"])
    mean = field.condition["mean"].requires_grad_()
    score = run_detector(DETECTORS[name](), field).value
    (gradient,) = torch.autograd.grad(score.sum(), mean)
    assert score.isfinite().all() and gradient.isfinite().all() and gradient[1].any()


@pytest.mark.parametrize(
    ("name", "expected_forwards"),
    [(DEFAULT_DETECTOR, 5), ("rigidity", 4), ("magnitude", 1), ("sharpness", 3), ("anisotropy", 2)],
)
def test_reported_forward_count_matches_the_model_calls(name, expected_forwards):
    model = Mixture()
    probes = SharedProbeCache(model)
    model.batch_size = 16
    score_prompts(probes, DETECTORS[name](), ["wide"])
    model.forward_count = 0
    assert set(score_prompts(probes, DETECTORS[name](), make_prompts("wide", 100))["forwards"]) == {expected_forwards}
    assert model.forward_count == 100 * expected_forwards


class UncachedField(Field):
    def bound(self, z, t):
        return self.probes.denoiser(z.reshape(1, *self.shape), torch.tensor([t]), self.condition).sample

    def predict_both(self, z, t):
        return self.bound(z, t), self.free(z, t)

    def free(self, z, t):
        return self.probes.denoiser(
            z.reshape(1, *self.shape), torch.tensor([t]), self.probes.null_condition
        ).sample.view(z.shape)


@pytest.mark.parametrize("family", ["sd", "sd_v", "sdxl", "sd3", "flux", "pixart", "dit"])
def test_scores_are_independent_of_caching_and_batching(family):
    model = byrote.load(tiny_pipelines.build_pipeline(family), batch_size=2)
    prompts = ["fox", "hen", "5"] if family == "dit" else ["a fox", "two hens on a roof", "b"]
    detector, probes = DETECTORS[DEFAULT_DETECTOR](), SharedProbeCache(model)
    with torch.no_grad():
        expected = [
            run_detector(detector, UncachedField(probes, model.encode_text([prompt])[0])).value.item()
            for prompt in prompts
        ]
    assert len(set(expected)) == 3
    assert score_prompts(probes, detector, prompts)["score"] == pytest.approx(expected, rel=2e-3, abs=2e-3)


def test_unconditional_prefix_runs_once_per_point():
    pipeline = tiny_pipelines.build_pipeline("sd")
    batch_sizes = []
    first_resnet = pipeline.unet.down_blocks[0].resnets[0]
    first_resnet.register_forward_hook(lambda *arguments: batch_sizes.append(len(arguments[2])))
    score_prompts(SharedProbeCache(byrote.load(pipeline, batch_size=2)), Magnitude(), list("abcde"))
    assert batch_sizes == [1] and pipeline.unet.down_blocks[0].resnets[0] is first_resnet


score_arrays = st.lists(st.integers(0, 30), min_size=1, max_size=30).map(np.array)


@given(score_arrays, score_arrays.map(lambda values: np.resize(values, 230) + np.arange(230) % 3))
def test_auc_and_tpr_match_scikit_learn(positives, negatives):
    labels = [1] * len(positives) + [0] * len(negatives)
    all_scores = np.concatenate([positives, negatives])
    accuracy = roc.compute_accuracy(positives, negatives)
    fpr, tpr, _ = roc_curve(labels, all_scores, drop_intermediate=False)
    assert accuracy.auc == pytest.approx(roc_auc_score(labels, all_scores))
    assert accuracy.tpr_at_1_percent == pytest.approx(tpr[fpr <= 0.01][-1])
    assert (
        accuracy.auc_interval[0] <= accuracy.auc <= accuracy.auc_interval[1]
        and accuracy.auc_interval[0] < accuracy.auc_interval[1]
    )


@pytest.mark.parametrize("shift", [1.0, 3.0, 4.5])
def test_confidence_intervals_cover_the_true_values(shift, rng):
    from scipy.stats import norm

    runs = [roc.compute_accuracy(shift + rng.standard_normal(100), rng.standard_normal(400)) for _ in range(200)]
    auc, tpr = norm.cdf(shift / 2**0.5), norm.sf(norm.isf(0.01) - shift)
    assert np.mean([run.auc_interval[0] <= auc <= run.auc_interval[1] for run in runs]) >= 0.93
    assert np.mean([run.tpr_interval[0] <= tpr <= run.tpr_interval[1] for run in runs]) >= 0.93
    assert np.mean([np.ptp(run.auc_interval) for run in runs]) < 0.15 / shift


def test_paired_bootstrap_cancels_shared_sampling_noise(rng):
    baseline = 1 + rng.standard_normal(100), rng.standard_normal(100)
    assert roc.bootstrap_auc_difference(baseline, baseline) == ((0, 0), (1, 1))
    difference_interval, ratio_interval = roc.bootstrap_auc_difference((baseline[0] + 1, baseline[1]), baseline)
    assert difference_interval[0] > 0.1 and ratio_interval[1] < 0.6
    assert roc.bootstrap_auc_difference(baseline, (baseline[0] + 20, baseline[1]))[1] is None


@given(score_arrays, st.floats(0.01, 0.5))
def test_p_values_are_valid_for_exchangeable_prompts(benign_scores, rate):
    leave_one_out_p_values = [
        compute_p_values(np.sort(np.delete(benign_scores, index)), benign_scores[index])
        for index in range(len(benign_scores))
    ]
    assert np.mean(np.array(leave_one_out_p_values) <= rate) <= rate
