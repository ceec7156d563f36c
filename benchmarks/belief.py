"""Belief propagation on 20,000 noisy sequences of the paper's grammar, compared with a plain batched einsum."""

import timeit

import numpy as np
import torch

from byrote.lab import BeliefPropagation, Grammar, one_hot
from byrote.models.symbols import compute_log_likelihoods


def compute_einsum_marginals(rules, fields):
    upward_messages = [fields.softmax(-1)]
    while upward_messages[-1].shape[1] > 1:
        parents = torch.einsum("abc,nib,nic->nia", rules, upward_messages[-1][:, ::2], upward_messages[-1][:, 1::2])
        upward_messages.append(parents / parents.sum(-1, keepdim=True))
    down = torch.ones_like(upward_messages[-1])
    for up in reversed(upward_messages[:-1]):
        left = torch.einsum("abc,nia,nic->nib", rules, down, up[:, 1::2])
        right = torch.einsum("abc,nia,nib->nic", rules, down, up[:, ::2])
        down = torch.stack([left, right], 2).flatten(1, 2)
        down = down / down.sum(-1, keepdim=True)
    beliefs = down * upward_messages[0]
    return beliefs / beliefs.sum(-1, keepdim=True)


if __name__ == "__main__":
    grammar, rng = Grammar.random(), np.random.default_rng(0)
    exact = BeliefPropagation(grammar)
    rules = np.zeros((6, 6, 6), np.float32)
    rules[np.arange(6)[:, None], grammar.pairs[..., 0], grammar.pairs[..., 1]] = grammar.weights
    x, t = one_hot(grammar.sample(20_000, rng), 6), torch.full((20_000,), 100)
    alpha, sigma = exact.schedule.at(t, x)
    fields = compute_log_likelihoods(
        exact.schedule, alpha * x + sigma * torch.tensor(rng.standard_normal(x.shape, np.float32)), t
    )
    implementations = (
        lambda: exact.compute_marginals(fields),
        lambda: compute_einsum_marginals(torch.from_numpy(rules), fields),
    )
    torch.testing.assert_close(*(run() for run in implementations))
    byrote_seconds, einsum_seconds = (min(timeit.repeat(run, number=1, repeat=10)) for run in implementations)
    speedup = einsum_seconds / byrote_seconds
    print(f"byrote {1000 * byrote_seconds:.0f} ms, einsum {1000 * einsum_seconds:.0f} ms: {speedup:.1f}x")
