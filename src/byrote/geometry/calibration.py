"""Calibration: the scores of benign prompts, from which any other prompt's score gets a p-value."""

import math
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from scipy.special import betaincinv

from byrote.errors import InputError
from byrote.runtime.atomic import write_atomically
from byrote.runtime.results import RunIdentity, read_result_as

CALIBRATION_NAME = "calibration.json"


@dataclass(frozen=True, kw_only=True, repr=False)
class Calibration(RunIdentity):
    """The scores of benign prompts under one model and one detector.

    Its `seed`, `settings` and `input_hashes` identify that model and detector. Using it with any other raises
    StaleCalibrationError.

    Attributes:
        scores: The benign prompts' scores, in ascending order.
        source: A description of where the benign prompts came from.
        bundled: Whether the benign prompts are a list bundled with byrote.
        highest: The benign prompts with the highest scores, in descending order of score.
        anchor: A check prompt. It is scored again wherever the calibration is used, which detects changes that no hash
            covers.
        anchor_score: The score of the check prompt.
        excluded: The given prompts that proved to be memorized, in descending order of score. They have no `scores`.
        n_excluded: Their number, which a shareable result keeps.

    Example:
        >>> import byrote
        >>> from byrote.geometry import Calibration
        >>> byrote.Scanner("testbed").calibration.save("calibration.json")
        >>> scanner = byrote.Scanner("testbed", calibration=Calibration.read("calibration.json"))
    """

    command: str = "calibration"
    scores: list[float]
    source: str
    bundled: bool
    highest: list[str]
    anchor: str
    anchor_score: float
    excluded: list[str] = field(default_factory=list)
    n_excluded: int = 0

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Read a saved calibration.

        Args:
            path: A calibration file, or the output directory of a scan.

        Returns:
            The calibration.

        Raises:
            InputError: If the file is missing, is not a calibration, or was written by a later release of byrote.
        """
        file = Path(path).expanduser()
        return read_result_as(cls, file / CALIBRATION_NAME if file.is_dir() else file)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration as JSON. The file contains the text of several benign prompts.

        Args:
            path: The output file. An existing file is replaced atomically.
        """
        write_atomically(Path(path).expanduser(), msgspec.json.encode(self) + b"\n")

    @cached_property
    def _sorted_scores(self) -> np.ndarray:
        return np.sort(self.scores)

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Compute the p-value of each of `scores`: (1 + #{benign ≥ score}) / (1 + #benign)."""
        return compute_p_values(self._sorted_scores, scores)

    def compute_threshold(self, rate: float) -> float:
        """Compute the score above which prompts are flagged at the false-positive rate `rate`."""
        return compute_threshold(self._sorted_scores, rate)

    def compute_rate_bound(self, rate: float) -> float:
        """Compute a 95% upper confidence bound on the false-positive rate of this particular calibration.

        The nominal `rate` is an expectation over sets of benign prompts.
        """
        rank = max(_compute_threshold_rank(len(self.scores), rate), 1)
        return float(betaincinv(rank, len(self.scores) + 1 - rank, 0.95))


def compute_p_values(sorted_benign_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute (1 + #{benign ≥ score}) / (1 + #benign).

    For a prompt that is exchangeable with the benign ones, P(p ≤ rate) ≤ rate.
    """
    benign_count = len(sorted_benign_scores)
    return (1 + benign_count - np.searchsorted(sorted_benign_scores, scores, "left")) / (1 + benign_count)


def compute_threshold(sorted_benign_scores: np.ndarray, rate: float) -> float:
    """Compute the score above which the p-value is at most `rate`, or else the lowest possible."""
    return float(sorted_benign_scores[-max(_compute_threshold_rank(len(sorted_benign_scores), rate), 1)])


def _compute_threshold_rank(benign_count: int, rate: float) -> int:
    """Compute which of the highest benign scores is the threshold, counting from 1. It is 0 if none can be."""
    return math.floor(rate * (benign_count + 1) + 1e-9)


def check_rate(rate: float, benign_count: int, source: str) -> None:
    """Raise InputError unless `rate` is in (0, 0.5] and attainable with `benign_count` prompts."""
    if not 0 < rate <= 0.5:
        raise InputError(f"The false-positive rate must be above 0 and at most 0.5, such as 0.01, got {rate}.")
    if not _compute_threshold_rank(benign_count, rate):
        raise InputError(
            f"{source}: {benign_count:,} distinct prompts are too few to flag any prompt at a false-positive rate of "
            f"{rate:g}. Provide at least {math.ceil(1 / rate - 1 - 1e-9):,}, or a higher --rate."
        )


def check_spread(scores: np.ndarray, source: str) -> None:
    """Raise InputError if the upper half of the benign scores is constant, since rounding would determine the flags."""
    median, maximum = np.quantile(scores, [0.5, 1])
    if maximum - median <= 1e-5 * abs(maximum):
        raise InputError(
            f"{source}: the scores are constant, so no prompt could be flagged. Check that the model's output depends "
            "on the prompt, that the tokenizer's vocabulary covers the prompts, and that the detector depends on them."
        )
