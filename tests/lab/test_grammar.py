"""The grammar and its exact denoisers, against enumeration of every sequence."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import byrote
from byrote.diffusion import Schedule, sample
from byrote.lab import BeliefPropagation, Grammar, Memorizer, one_hot
from byrote.lab.curves import summarize_curves

SCHEDULE = Schedule.linear()
GRAMMARS = st.builds(Grammar.random, st.just(3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 999))
STEPS = st.sampled_from([1, 2, 10, 100, 500])


def enumerate_sequences(n_symbols, length):
    return np.array(list(product(range(n_symbols), repeat=length)))


def enumerate_derivations(grammar):
    """Compute each valid sequence's probability by applying every rule to every symbol."""
    sequences = {(root,): 1 / grammar.n_symbols for root in range(grammar.n_symbols)}
    for _ in range(grammar.depth):
        sequences = {
            tuple(grammar.pairs[parents, rules].ravel().tolist()): probability * grammar.weights[parents, rules].prod()
            for parents, probability in sequences.items()
            for rules in product(range(grammar.weights.shape[1]), repeat=len(parents))
        }
    return np.array(list(sequences)), np.array(list(sequences.values()))


def sample_noisy_inputs(rng, count, length, t):
    """Noise uniformly random sequences, most of which violate the rules, to step `t`."""
    x = one_hot(rng.integers(3, size=(count, length)), 3).double()
    z = SCHEDULE.alpha[t] * x + SCHEDULE.sigma[t] * torch.tensor(rng.standard_normal(x.shape))
    return z, torch.full((count,), t)


def compute_posterior_mean(sequences, log_priors, z, t):
    x, alpha, sigma = one_hot(sequences, 3).double(), SCHEDULE.alpha[t[0]], SCHEDULE.sigma[t[0]]
    log_weights = torch.tensor(log_priors) - (z[:, None] - alpha * x).square().sum((2, 3)) / (2 * sigma**2)
    return torch.einsum("bs,sia->bia", log_weights.softmax(1), x)


def compute_fit_p_value(sequences, allowed, probabilities):
    """Compute the p-value of a chi-squared goodness-of-fit test, with the rare sequences in one bin."""
    counts = (sequences[:, None] == allowed).all(axis=2).sum(axis=0)
    is_common = probabilities * len(sequences) >= 5
    expected = np.r_[probabilities[is_common], probabilities[~is_common].sum() + 1e-12] * len(sequences)
    return stats.chisquare(np.r_[counts[is_common], len(sequences) - counts[is_common].sum()], expected).pvalue


@given(GRAMMARS)
def test_likelihood_matches_enumerated_derivations(grammar):
    allowed, probabilities = enumerate_derivations(grammar)
    np.testing.assert_allclose(np.exp(grammar.log_likelihood(allowed)), probabilities)
    log_likelihoods = grammar.log_likelihood(enumerate_sequences(3, grammar.length))
    assert (np.isfinite(log_likelihoods).sum(), np.exp(log_likelihoods).sum()) == (len(allowed), pytest.approx(1))


def test_rule_violations_are_counted_at_their_lowest_level():
    grammar = Grammar(np.array([[[0, 1]], [[1, 1]]]), np.ones((2, 1)), depth=2)
    sequences = np.array([[0, 1, 1, 1], [1, 1, 0, 1], [0, 0, 1, 1], [1, 0, 1, 0]])
    assert grammar.broken_by_level(sequences).tolist() == [0.5, 0.25]


@given(GRAMMARS, STEPS, st.booleans())
def test_belief_propagation_equals_enumeration(grammar, step, differentiable):
    allowed, probabilities = enumerate_derivations(grammar)
    z, t = sample_noisy_inputs(np.random.default_rng(step), 35, grammar.length, step)
    predicted = BeliefPropagation(grammar)(z.clone().requires_grad_(differentiable), t).sample
    torch.testing.assert_close(
        predicted, compute_posterior_mean(allowed, np.log(probabilities), z, t), atol=1e-8, rtol=0
    )


@pytest.mark.parametrize("step", [1, 20, 100, 500])
def test_belief_propagation_is_stable_at_depth_ten(rng, step):
    exact = BeliefPropagation(Grammar.random(3, 2, depth=10))
    z, t = sample_noisy_inputs(rng, 3, 1024, step)
    with torch.inference_mode():
        fast = exact(z.float(), t).sample
    torch.testing.assert_close(fast, exact(z.float().requires_grad_(), t).sample, atol=1e-5, rtol=0)
    torch.testing.assert_close(fast.sum(-1), torch.ones(3, 1024))


@given(STEPS, st.sampled_from([0, 0.7, 3, 40, math.inf]))
def test_memorizer_equals_enumeration(step, epsilon):
    rng = np.random.default_rng(step)
    train, sequences = rng.integers(3, size=(6, 4)), enumerate_sequences(3, 4)
    mismatches = torch.tensor((sequences[:, None] != train).sum(axis=2)).double()
    log_priors = torch.where(mismatches > 0, -epsilon * mismatches, 0).logsumexp(1).numpy()
    z, t = sample_noisy_inputs(rng, 10, 4, step)
    predicted = Memorizer(train, 3, epsilon)(z, t).sample
    torch.testing.assert_close(predicted, compute_posterior_mean(sequences, log_priors, z, t), atol=1e-8, rtol=0)


@pytest.mark.parametrize("epsilon", [None, 0, 2, math.inf], ids=lambda e: "grammar" if e is None else f"epsilon {e}")
def test_exact_denoisers_are_differentiable(rng, epsilon):
    grammar = Grammar.random(3, 2, 2)
    denoiser = BeliefPropagation(grammar) if epsilon is None else Memorizer(grammar.sample(5, rng), 3, epsilon)
    z, t = sample_noisy_inputs(rng, 2, 4, 150)
    assert torch.autograd.gradcheck(lambda z: denoiser(z, t).sample, z.requires_grad_())


def test_grammar_and_reverse_process_samples_follow_the_likelihood(rng):
    grammar = Grammar.random(3, 2, 2)
    diffused = sample(BeliefPropagation(grammar), 4000, batch_size=4000).argmax(-1).numpy()
    assert all(
        compute_fit_p_value(samples, *enumerate_derivations(grammar)) > 0.01
        for samples in (grammar.sample(4000, rng), diffused)
    )
    assert compute_fit_p_value(diffused, *enumerate_derivations(replace(grammar, weights=np.full((3, 2), 0.5)))) < 1e-6


def test_reverse_process_is_unbiased_on_the_default_grammar(rng):
    grammar = Grammar.random()
    diffused = sample(BeliefPropagation(grammar), 2000, batch_size=2000).argmax(-1).numpy()
    assert grammar.broken_by_level(diffused).sum() == 0
    assert stats.ks_2samp(*map(grammar.log_likelihood, (diffused, grammar.sample(20_000, rng)))).pvalue > 0.01


def test_direct_and_reverse_process_samples_follow_equation_2(rng):
    train, sequences = rng.integers(3, size=(4, 3)), enumerate_sequences(3, 3)
    weights = np.exp(-1.5 * (sequences[:, None] != train).sum(axis=2)).sum(axis=1)
    model = Memorizer(train, 3, 1.5)
    for samples in (model.sample_directly(4000, rng), sample(model, 4000, batch_size=4000).argmax(-1).numpy()):
        assert compute_fit_p_value(samples, sequences, weights / weights.sum()) > 0.01


@pytest.fixture(scope="module")
def toy_result():
    return byrote.lab.toy(runs=3, n_train=512, n_holdout=512, n_samples=1000, points=11)


def test_toy_bias_onset_precedes_the_test_loss_minimum(toy_result, tmp_path):
    first_point, *_, last_point = toy_result.runs[0].points
    assert first_point.verdict not in ("biased", "copying")
    assert (last_point.verdict, np.argmax(last_point.overlaps)) == ("copying", 16)
    assert all(point.test_loss.at_100 > run.floor_loss.at_100 for run in toy_result.runs for point in run.points)
    assert 0 < toy_result.bias_onset_at < toy_result.test_loss_min_at < 5
    byrote.save_result(toy_result, tmp_path)
    assert byrote.read_result(tmp_path) == toy_result


def test_curve_summary_ignores_collapsed_points_and_transient_positive_verdicts(toy_result):
    verdicts = "biased", "no_bias_detected", "biased", "copying"
    points = [
        replace(toy_result.runs[0].points[0], at=at, overlap_kl=kl, collapsed=at == 0, verdict=verdict)
        for at, (kl, verdict) in enumerate(zip((0, 3, 2, 4), verdicts, strict=True))
    ]
    assert (summarize_curves([points]).overlap_kl_min_at, summarize_curves([points]).bias_onset_at) == (2, 2)
    assert summarize_curves([points[:2]]).bias_onset_at is None


@pytest.mark.parametrize("overrides", [{"n_rules": 7}, {"runs": 0}, {"preset": "huge"}])
def test_invalid_settings_are_rejected(overrides):
    with pytest.raises(byrote.InputError):
        byrote.lab.toy(**overrides)
