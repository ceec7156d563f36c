"""The paper's toy model: a denoiser defined by its training sequences alone."""

import math

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser, Schedule
from byrote.errors import InputError
from byrote.models.symbols import compute_log_likelihoods, convert_to_logits, one_hot


class Memorizer(Denoiser):
    """The exact denoiser of p(s) ∝ Σ_μ exp(-epsilon * mismatches(s, train[μ])), the paper's equation 2.

    The distribution is uniform at epsilon = 0. At infinity the denoiser is the empirical one of equation 1. It has the
    `logits` objective, and denoises one-hot sequences of shape (length, n_symbols).

    Args:
        train: The training sequences as integer symbols, shape (count, length).
        n_symbols: The number of symbols, q.
        epsilon: The penalty per mismatched symbol, from 0 to infinity.
        schedule: The noise schedule. The default is `Schedule.linear()`.
        device: The device on which it runs.

    Raises:
        InputError: If `epsilon` is negative or NaN.

    Example:
        >>> import numpy as np
        >>> from byrote.lab import Memorizer, sample_sequences
        >>> sample_sequences(Memorizer(np.array([[0, 1, 2, 1]]), n_symbols=3), 2).tolist()
        [[0, 1, 2, 1], [0, 1, 2, 1]]
    """

    def __init__(
        self,
        train: np.ndarray,
        n_symbols: int,
        epsilon: float = math.inf,
        schedule: Schedule | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not epsilon >= 0:
            raise InputError(f"epsilon must be at least 0, got {epsilon}.")
        super().__init__(schedule or Schedule.linear(), (train.shape[1], n_symbols), "logits", device)
        self.train, self.epsilon = train, epsilon
        self._one_hot = one_hot(train, n_symbols).flatten(1).to(device)

    def output(self, z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
        """Return the logits of each symbol's posterior, shape (batch, length, q). `condition` is ignored.

        At each position a training sequence keeps its symbol, with weight 1 - e^-epsilon, or takes any symbol, with
        weight e^-epsilon.
        """
        fields = compute_log_likelihoods(self.schedule, z, t).log_softmax(-1)
        train = self._one_hot.to(z.dtype)
        log_unchanged = fields + fields.new_tensor(-math.expm1(-self.epsilon)).log()
        log_total = torch.logaddexp(log_unchanged, fields.new_tensor(-self.epsilon))
        # The posterior of the source sequence's symbol.
        source = ((log_total.flatten(1) @ train.T).softmax(-1) @ train).view_as(z)
        resample_probability = (source * (-self.epsilon - log_total).exp()).sum(-1, keepdim=True)
        return convert_to_logits(source * (log_unchanged - log_total).exp() + resample_probability * fields.exp())

    def sample_directly(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample from the distribution of the reverse process, at a small fraction of its cost.

        Args:
            count: The number of sequences.
            rng: The source of randomness.

        Returns:
            Symbols in the dtype of `train`, shape (count, length).

        Example:
            >>> import numpy as np
            >>> from byrote.lab import Memorizer
            >>> model = Memorizer(np.array([[0, 1, 2, 1]]), n_symbols=3, epsilon=2.0)
            >>> model.sample_directly(5, np.random.default_rng(0)).shape
            (5, 4)
        """
        length, q = self.shape
        mismatch_weight = math.exp(-self.epsilon)
        sources = self.train[rng.integers(len(self.train), size=count)]
        is_resampled = rng.random((count, length)) < q * mismatch_weight / (1 + (q - 1) * mismatch_weight)
        return np.where(is_resampled, rng.integers(q, size=sources.shape, dtype=sources.dtype), sources)
