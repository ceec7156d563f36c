"""The exact denoiser of a grammar: belief propagation on its tree."""

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser, Schedule
from byrote.lab.hierarchy import Grammar
from byrote.models.symbols import compute_log_likelihoods, convert_to_logits
from byrote.runtime.jit import jit_kernel
from byrote.runtime.threads import map_in_threads

_LANE_COUNT = 32  # sequences with contiguous messages, so that each rule is one vector operation
_SYMBOLS_PER_JOB = 2**15
# Messages are floored, which keeps them out of the slow denormal range. Normalization in the upward pass amplifies
# that floor; where it would exceed 1e-20, the sequence is recomputed in log space.
_MESSAGE_FLOOR, _MIN_NORM = 1e-100, 1e-80


class BeliefPropagation(Denoiser):
    """The exact, differentiable denoiser of a grammar, at any noise level and depth.

    It has the `logits` objective, and denoises one-hot sequences of shape (length, n_symbols).

    Args:
        grammar: The grammar that defines the data distribution.
        schedule: The noise schedule. The default is `Schedule.linear()`.
        device: The device on which it runs.

    Example:
        >>> from byrote.lab import BeliefPropagation, Grammar, sample_sequences
        >>> sample_sequences(BeliefPropagation(Grammar.random()), 10, steps=24).shape
        (10, 16)
    """

    def __init__(self, grammar: Grammar, schedule: Schedule | None = None, device: torch.device | str = "cpu") -> None:
        super().__init__(schedule or Schedule.linear(), (grammar.length, grammar.n_symbols), "logits", device)
        self.grammar = grammar

    def output(self, z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
        """Return the logits of each symbol's posterior, shape (batch, length, q). `condition` is ignored."""
        return convert_to_logits(self.compute_marginals(compute_log_likelihoods(self.schedule, z, t)))

    def compute_marginals(self, fields: Tensor) -> Tensor:
        """Compute p(s_i = a) under p(s) ∝ grammar(s) exp(Σ_i fields[i, s_i]), for `fields` (batch, length, q)."""
        if fields.requires_grad or fields.device.type != "cpu":
            return self._compute_log_space_marginals(fields)
        values, grammar = fields.contiguous().numpy(), self.grammar
        marginals, is_accurate = np.empty_like(values), np.empty(len(values), bool)
        job_size = max(_SYMBOLS_PER_JOB // grammar.length, _LANE_COUNT)
        jobs = (slice(start, start + job_size) for start in range(0, len(values), job_size))
        list(
            map_in_threads(
                lambda job: _propagate_messages(
                    values[job], grammar.pairs, grammar.weights, marginals[job], is_accurate[job]
                ),
                jobs,
            )
        )
        if not is_accurate.all():
            marginals[~is_accurate] = self._compute_log_space_marginals(torch.from_numpy(values[~is_accurate])).numpy()
        return torch.from_numpy(marginals)

    def _compute_log_space_marginals(self, fields: Tensor) -> Tensor:
        """Differentiate the log-partition function: its gradient is the marginals, so autograd is the downward pass."""
        differentiable = fields.requires_grad
        with torch.inference_mode(False), torch.enable_grad():
            pairs = torch.tensor(self.grammar.pairs, device=fields.device)
            log_weights = torch.tensor(self.grammar.weights, device=fields.device).log()
            leaves = messages = fields.to(torch.float64, copy=True).requires_grad_()
            while messages.shape[1] > 1:
                left, right = messages[:, ::2, pairs[..., 0]], messages[:, 1::2, pairs[..., 1]]
                messages = (log_weights + left + right).logsumexp(-1)
            (marginals,) = torch.autograd.grad(messages.logsumexp(-1).sum(), leaves, create_graph=differentiable)
            return marginals.to(fields.dtype)


@jit_kernel(error_model="numpy")
def _propagate_messages(
    fields: np.ndarray, pairs: np.ndarray, weights: np.ndarray, out: np.ndarray, is_accurate: np.ndarray
) -> None:
    """Write the marginals to `out`, and to `is_accurate` whether the message floor stayed negligible.

    Node 1 is the root, and node k has the children 2k and 2k + 1. `norms` holds the minimum product of normalizers
    along a path from a leaf.
    """
    count, length, q = fields.shape
    up, down = np.ones((2 * length, q, _LANE_COUNT)), np.empty((2 * length, q, _LANE_COUNT))
    norms, total = np.ones((2 * length, _LANE_COUNT)), np.empty(_LANE_COUNT)
    for offset in range(0, count, _LANE_COUNT):
        active_lanes = min(_LANE_COUNT, count - offset)
        for lane in range(active_lanes):
            for leaf in range(length):
                max_field = fields[offset + lane, leaf, 0]
                for a in range(q):
                    max_field = max(max_field, fields[offset + lane, leaf, a])
                for a in range(q):
                    up[length + leaf, a, lane] = np.exp(
                        max(np.float64(fields[offset + lane, leaf, a]) - max_field, -230.0)
                    )
        for node in range(length - 1, 0, -1):
            up[node] = 0.0
            for a, rule in np.ndindex(weights.shape):
                left, right = up[2 * node, pairs[a, rule, 0]], up[2 * node + 1, pairs[a, rule, 1]]
                parent, weight = up[node, a], weights[a, rule]
                for lane in range(_LANE_COUNT):
                    parent[lane] += weight * left[lane] * right[lane]
            _normalize_message(up[node], total, _MESSAGE_FLOOR)
            for lane in range(_LANE_COUNT):
                norms[node, lane] = total[lane] * min(norms[2 * node, lane], norms[2 * node + 1, lane])
        down[1] = 1.0
        for node in range(1, length):
            _normalize_message(down[node], total, 0.0)
            down[2 * node : 2 * node + 2] = 0.0
            for a, rule in np.ndindex(weights.shape):
                parent, weight = down[node, a], weights[a, rule]
                for side in range(2):
                    child = down[2 * node + side, pairs[a, rule, side]]
                    sibling = up[2 * node + 1 - side, pairs[a, rule, 1 - side]]
                    for lane in range(_LANE_COUNT):
                        child[lane] += weight * parent[lane] * sibling[lane]
        for leaf in range(length):
            belief = down[length + leaf]
            for a, lane in np.ndindex(q, _LANE_COUNT):
                belief[a, lane] *= up[length + leaf, a, lane]
            _normalize_message(belief, total, 0.0)
            for lane, a in np.ndindex(active_lanes, q):
                out[offset + lane, leaf, a] = belief[a, lane]
        is_accurate[offset : offset + active_lanes] = norms[1, :active_lanes] > _MIN_NORM


@jit_kernel(error_model="numpy", inline="always")
def _normalize_message(message: np.ndarray, total: np.ndarray, floor: float) -> None:
    total[:] = 0.0
    for a in range(len(message)):
        for lane in range(_LANE_COUNT):
            total[lane] += message[a, lane]
    for a in range(len(message)):
        for lane in range(_LANE_COUNT):
            message[a, lane] = max(message[a, lane] / total[lane], floor)
