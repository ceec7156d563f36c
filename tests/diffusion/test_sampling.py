"""Tests of the Denoiser interface, the sampler and the loss, on models with closed-form solutions."""

import math

import pytest
import torch

import byrote
from byrote.diffusion import NetworkDenoiser, Schedule, denoising_loss, item_losses, sample

SCHEDULE = Schedule.linear()
MEAN, DEVIATION = 0.5, 0.7


def make_gaussian_denoiser(objective):
    """Make the exact denoiser of N(MEAN, DEVIATION²), shifted by a condition, for one of four objectives."""

    def network(z, t, shift=0):
        alpha, sigma = SCHEDULE.at(t, z)
        mean = MEAN + shift
        x = mean + alpha * DEVIATION**2 * (z - alpha * mean) / (alpha**2 * DEVIATION**2 + sigma**2)
        noise = (z - alpha * x) / sigma
        return {"sample": x, "noise": noise, "velocity": alpha * noise - sigma * x, "flow": noise - x}[objective]

    return NetworkDenoiser(network, SCHEDULE, (4,), objective)


@pytest.mark.parametrize("objective", ["noise", "velocity", "flow"])
def test_every_objective_gives_the_same_prediction(objective):
    z, t = torch.linspace(-2, 2, 12, dtype=torch.float64).reshape(3, 4), torch.tensor([1, 100, 500])
    torch.testing.assert_close(make_gaussian_denoiser(objective)(z, t)[:2], make_gaussian_denoiser("sample")(z, t)[:2])


@pytest.mark.parametrize("objective", ["sample", "noise", "velocity", "flow"])
def test_the_loss_of_an_exact_denoiser_is_the_posterior_variance(objective):
    x = MEAN + DEVIATION * torch.randn(5000, 4, generator=torch.Generator().manual_seed(0))
    alpha, sigma = float(SCHEDULE.alpha[100]), float(SCHEDULE.sigma[100])
    gain = {"sample": 1, "noise": alpha / sigma, "velocity": 1 / sigma, "flow": 1 + alpha / sigma}[objective]
    expected = gain**2 / (1 / DEVIATION**2 + alpha**2 / sigma**2)
    assert float(item_losses(make_gaussian_denoiser(objective), x, [100]).mean()) == pytest.approx(expected, rel=0.03)


def test_logits_give_cross_entropy_even_with_forbidden_symbols():
    logits = torch.tensor([0, 0, -math.inf]).expand(2, 5, 3)
    denoiser = NetworkDenoiser(lambda z, t: logits, SCHEDULE, (5, 3), "logits")
    x, t = torch.tensor([1.0, 0, 0]).expand(2, 5, 3), torch.tensor([3, 400])
    assert denoising_loss(denoiser, x, t, torch.zeros_like(x)).tolist() == pytest.approx([math.log(2)] * 2)
    assert denoiser(x, t).sample[0, 0].tolist() == [0.5, 0.5, 0]


def test_samples_follow_the_model_distribution():
    samples = sample(make_gaussian_denoiser("noise"), 3000, condition={"shift": torch.arange(3000.0)[:, None] % 2 * 3})
    assert [float(samples[parity::2].mean()) for parity in (0, 1)] == pytest.approx([MEAN, MEAN + 3], abs=0.03)
    assert float(samples[::2].std()) == pytest.approx(DEVIATION, rel=0.03)


def test_the_second_order_sampler_needs_fewer_steps():
    first, second = (
        float(sample(make_gaussian_denoiser("noise"), 20_000, steps=40, second_order=order, batch_size=20_000).std())
        for order in (False, True)
    )
    assert abs(second - DEVIATION) < abs(first - DEVIATION) / 2


def test_results_are_independent_of_batch_size():
    denoiser = make_gaussian_denoiser("velocity")
    samples = sample(denoiser, 10, steps=20, seed=4)
    torch.testing.assert_close(sample(denoiser, 7, steps=20, seed=4, batch_size=3), samples[:7])
    torch.testing.assert_close(
        item_losses(denoiser, samples, [5, 50], batch_size=3), item_losses(denoiser, samples, [5, 50])
    )
    assert not torch.allclose(sample(denoiser, 10, steps=20, seed=5), samples)


def test_predictions_are_differentiable_in_z_and_the_condition():
    z, shift = (torch.full((2, 4), 0.3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(
        lambda z, s: make_gaussian_denoiser("flow")(z, torch.tensor([9, 90]), {"shift": s}).noise, (z, shift)
    )


def test_a_missing_capability_raises_an_error_that_names_it():
    with pytest.raises(byrote.MissingCapabilityError, match="a text encoder"):
        make_gaussian_denoiser("noise").encode_text(["a fox"])


def test_the_demo_trains_audits_and_reuses_its_checkpoints(tmp_path, monkeypatch):
    state = torch.get_rng_state()
    result = byrote.demo(tmp_path, steps=(20, 1200))
    early, late = result.checkpoints
    assert torch.equal(torch.get_rng_state(), state)
    assert late.train_loss < min(late.test_loss, early.train_loss)
    assert late.audit.train_share > 0.65
    assert byrote.read_result(tmp_path) == result
    assert byrote.read_result(tmp_path / "sweep") == result.sweep
    # Its excess is too near the tolerance for 250 samples to prove a failure on every machine.
    assert result.sweep.checkpoints[-1].standing in ("fails", "unproven")
    assert result.sweep.checkpoints[-1].verdict in ("biased", "copying")
    assert byrote.audit(*(tmp_path / f"data/{name}.npy" for name in ("train", "late", "holdout"))) == late.audit
    monkeypatch.delattr("byrote.lab.digits.denoising_loss")
    assert byrote.demo(tmp_path, steps=(20, 1200)) == result
