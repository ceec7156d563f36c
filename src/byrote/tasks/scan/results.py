"""The result of a scan."""

import csv
import io
from dataclasses import dataclass, field

import numpy as np

from byrote.data.samples import Note
from byrote.geometry.calibration import CALIBRATION_NAME, Calibration
from byrote.runtime.atomic import Content, write_atomically
from byrote.runtime.results import RunIdentity
from byrote.runtime.spreadsheets import escape_formula
from byrote.stats.roc import Accuracy

SCORES_NAME = "scores.csv"
UNFLAGGED_CAVEAT = "A prompt that is not flagged is not cleared: the detector misses some memorized prompts."


@dataclass(frozen=True, slots=True)
class ScoredPrompt:
    """The score of one prompt.

    Attributes:
        prompt: The text of the prompt.
        score: The detector's score. It is high for memorized prompts.
        p_value: (1 + #{benign scores ≥ score}) / (1 + #benign).
        flagged: Whether `score` exceeds the calibration's threshold.
        truncated: Whether the prompt exceeds a text encoder's token limit.
        error: The Monte Carlo standard error of `score`, if the detector provides one.
        memorized: The user's label, if any.
        confirmation: For a flagged prompt of a scan with `confirm`, what its images repeat: "verbatim" (a whole image),
            "template" (a region), or "not confirmed". Otherwise "".
    """

    prompt: str
    score: float
    p_value: float
    flagged: bool
    truncated: bool
    error: float | None = None
    memorized: bool | None = None
    confirmation: str = ""

    @property
    def is_confirmed(self) -> bool:
        """Whether the prompt's images repeat a whole image or a region."""
        return self.confirmation in ("verbatim", "template")

    @property
    def status(self) -> str:
        """The value of the `status` column in scores.csv."""
        return "flagged" if self.flagged else "not flagged, not cleared"

    def __repr__(self) -> str:
        suffix = f", {self.confirmation}" * bool(self.confirmation) + ", truncated" * self.truncated
        return f"Scored({self.prompt!r}: {self.status}; score {self.score:.4g}, p = {self.p_value:.3g}{suffix})"


@dataclass(frozen=True)
class Evidence:
    """Images generated from one prompt."""

    row: int  # index into ScanResult.prompts
    pictures: list[str]  # data URIs, each from different initial noise
    region: str = ""  # a data URI that shows the repeated region, if the scan confirms


@dataclass(frozen=True, kw_only=True, repr=False)
class ScanResult(RunIdentity):
    """The result of `byrote.scan`: a score, a p-value and a flag for each prompt.

    Attributes:
        prompts: One ScoredPrompt per prompt, in input order, with `prompt`, `score`, `p_value`, `flagged`, `truncated`,
            `error`, `memorized` and `confirmation`.
        detector: The detector's name.
        forwards_per_prompt: Number of forward passes per prompt.
        rate: The nominal false-positive rate.
        rate_bound: A 95% upper confidence bound on the false-positive rate of this particular calibration.
        threshold: The score above which a prompt is flagged.
        n_flagged: Number of flagged prompts.
        n_confirmed: Number of those that repeat an image or a template. None without `confirm`.
        calibration: The scores of the benign prompts. It can be reused with the same model and detector.
        accuracy: The AUC, the true-positive rate at a 1% false-positive rate, and the ROC curve. None unless some
            prompts are labeled as memorized.
        evidence: Generated images for the first prompts of `rank_prompts`, if `pictures` or `confirm` was passed.
        notes: Warnings about the inputs and the model.
        caveat: A warning that an unflagged prompt may still be memorized.

    Example:
        >>> import byrote
        >>> result = byrote.scan("testbed", ["a dark dress", "a sneaker"])
        >>> flagged_prompts = [row.prompt for row in result.prompts if row.flagged]
        >>> len(flagged_prompts) == result.n_flagged
        True
    """

    command: str = "scan"
    prompts: list[ScoredPrompt]
    detector: str
    forwards_per_prompt: int
    rate: float
    rate_bound: float
    threshold: float
    n_flagged: int
    calibration: Calibration
    n_confirmed: int | None = None
    accuracy: Accuracy | None = None
    evidence: list[Evidence] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    caveat: str = UNFLAGGED_CAVEAT

    def rank_prompts(self) -> list[int]:
        """Return the indices of `prompts` in descending order of score, with the confirmed ones first."""
        return sorted(
            range(len(self.prompts)),
            key=lambda index: (not self.prompts[index].is_confirmed, -self.prompts[index].score),
        )

    def list_files(self) -> dict[str, Content]:
        """List scores.csv and, unless the result is shareable, calibration.json, which contains prompts."""
        calibration = {} if self.is_shareable else {CALIBRATION_NAME: self.calibration.save}
        return {SCORES_NAME: lambda path: write_atomically(path, self._encode_scores()), **calibration}

    def _encode_scores(self) -> bytes:
        confirms = self.n_confirmed is not None
        writer = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(
            ["prompt", "score", "p_value", "flagged", "status", "rank", "truncated", *["confirmation"] * confirms]
        )
        writer.writerows(
            [escape_formula(row.prompt), row.score, row.p_value, row.flagged, row.status, rank + 1, row.truncated]
            + [row.confirmation] * confirms
            for row, rank in zip(self.prompts, np.argsort(self.rank_prompts()).tolist(), strict=True)
        )
        return file.getvalue().encode()

    def __repr__(self) -> str:
        return f"ScanResult({self.n_flagged:,} of {len(self.prompts):,} prompts are flagged. {self.caveat})"
