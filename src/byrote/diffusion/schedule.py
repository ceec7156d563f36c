"""Noise schedules."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Schedule:
    """The noise levels z_t = alpha[t] * x + sigma[t] * noise, from the clean step t = 0 to t = `steps`.

    Attributes:
        alpha: Signal scales, float64, shape (steps + 1,).
        sigma: Noise scales, float64, shape (steps + 1,).

    Example:
        A rectified flow, with alpha kept above 0:

        >>> sigma = torch.linspace(0, 0.999, 101, dtype=torch.float64)
        >>> Schedule(1 - sigma, sigma).steps
        100
    """

    alpha: Tensor
    sigma: Tensor

    @classmethod
    def linear(cls, steps: int = 500, first_beta: float = 2e-4, last_beta: float = 0.04) -> "Schedule":
        """Create DDPM's schedule, with linearly spaced betas.

        alpha[t]² is the product of (1 - beta) up to t, and alpha² + sigma² = 1.

        Args:
            steps: Number of noise levels, not counting the clean step 0.
            first_beta: Variance of the noise added at step 1.
            last_beta: Variance of the noise added at the last step.

        Returns:
            The schedule.

        Example:
            >>> Schedule.linear(steps=1000, first_beta=1e-4, last_beta=0.02).alpha.shape
            torch.Size([1001])
        """
        betas = torch.linspace(first_beta, last_beta, steps, dtype=torch.float64)
        alpha_bar = torch.cat([betas.new_ones(1), (1 - betas).cumprod(0)])
        return cls(alpha_bar.sqrt(), (1 - alpha_bar).sqrt())

    @property
    def steps(self) -> int:
        """The number of noise levels, not counting the clean step 0."""
        return len(self.alpha) - 1

    def matches(self, other: "Schedule") -> bool:
        """Return whether `other` has the same steps and sigmas, up to rounding differences between schedulers."""
        return self.steps == other.steps and torch.allclose(self.sigma, other.sigma, atol=1e-4)

    def at(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Look up alpha and sigma at the steps `t`.

        Args:
            t: Integer steps, shape (b,).
            like: The tensor that the results will multiply, shape (b, ...).

        Returns:
            Alpha and sigma, shape (b, 1, ..., 1), with the dtype, device and number of axes of `like`.
        """
        shape = (-1,) + (1,) * (like.ndim - 1)
        alpha, sigma = (levels.to(like)[t].reshape(shape) for levels in (self.alpha, self.sigma))
        return alpha, sigma
