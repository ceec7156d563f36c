"""The settings of each experiment, and their presets. Each field is also a command-line option."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from byrote.errors import InputError
from byrote.models.symbol_defaults import DEFAULT_SAMPLER_STEPS


def _make_option(default: Any, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True)
class Settings:
    """Settings common to the sequence experiments. All defaults in this module are the paper's, where it has any."""

    runs: int = _make_option(12, "Number of runs, each on an independent sample of the data.")
    n_train: int = _make_option(4096, "Number of training sequences.")
    n_holdout: int = _make_option(4096, "Number of holdout sequences, for the test loss and the audit.")
    n_samples: int = _make_option(20_000, "Number of samples per generation.")
    generations: int = _make_option(5, "Number of sample sets per model.")
    points: int = _make_option(26, "Number of models evaluated per run.")
    n_symbols: int = _make_option(6, "Number of symbols, or of gray levels: q.")


@dataclass(frozen=True)
class _GrammarShapeSettings(Settings):
    n_rules: int = _make_option(4, "Number of rules per symbol: q'.")
    depth: int = _make_option(4, "Depth of the grammar. The sequence length is 2^depth.")


@dataclass(frozen=True)
class ToySettings(_GrammarShapeSettings):
    largest_epsilon: float = _make_option(5.0, "Upper end of the epsilon range, which starts at 0.")


@dataclass(frozen=True)
class TrainedSettings(Settings):
    n_fair: int = _make_option(100_000, "Number of unbiased sequences, the reference for the samples' overlaps.")
    sampler_steps: int = _make_option(500, "Number of steps of the reverse process, up to 500.")
    steps: int = _make_option(30_000, "Number of training steps.")
    first_step: int = _make_option(10, "Step of the first log-spaced checkpoint.")
    batch_size: int | None = _make_option(None, "Sequences per training step; --n-train or more is the full batch.")
    learning_rate: float = _make_option(3e-4, "Learning rate of Adam.")
    average: bool = _make_option(False, "Evaluate a moving average of the weights.")
    focus: bool = _make_option(False, "Concentrate training on the noise levels where symbols are determined.")
    layers: int = _make_option(8, "Number of transformer blocks.")
    heads: int = _make_option(4, "Number of attention heads.")
    width: int = _make_option(512, "Embedding dimension.")
    feedforward: int = _make_option(1024, "Dimension of a block's hidden layer.")


@dataclass(frozen=True)
class GrammarSettings(_GrammarShapeSettings, TrainedSettings):
    pass


@dataclass(frozen=True)
class FashionSettings(TrainedSettings):
    side: int = _make_option(20, "Side length to which images are resized, in pixels.")
    patch: int = _make_option(1, "Side length of a token's square patch, in pixels.")


@dataclass(frozen=True)
class GeometrySettings:
    n_prompts: int = _make_option(1_000, "Maximum number of prompts per label and split (tuning, calibration, test).")
    n_curves: int = _make_option(100, "Number of prompts per label that are tracked along a generation.")
    pairs: int = _make_option(4, "Number of direction pairs at each point of a curve.")
    most_forwards: int = _make_option(16, "Maximum forward passes per prompt at which detectors are compared.")
    mitigation: bool = _make_option(True, "On a testbed, compare mitigations. Requires its dataset.")
    n_mitigated: int = _make_option(64, "Number of memorized prompts at each point of a mitigation's curve.")


_QUICK_OVERRIDES: dict[str, Any] = {
    "runs": 2,
    "generations": 3,
    "sampler_steps": DEFAULT_SAMPLER_STEPS,
    "learning_rate": 2e-3,
    "average": True,
    "focus": True,
}
TOY = {"paper": ToySettings(), "quick": ToySettings(runs=2, n_samples=5_000, generations=3)}
GRAMMAR = {
    "paper": GrammarSettings(runs=30),
    "quick": GrammarSettings(
        **_QUICK_OVERRIDES, n_train=1024, n_holdout=1024, n_samples=2_000, points=25, first_step=20, steps=20_000,
        batch_size=128, layers=4, width=64, feedforward=128,
    ),
}  # fmt: skip
FASHION = {
    "paper": FashionSettings(n_train=1024, n_holdout=1024, n_fair=40_000),
    "quick": FashionSettings(
        **_QUICK_OVERRIDES, n_train=512, n_holdout=512, n_fair=40_000, n_samples=800, points=16, first_step=625,
        steps=20_000, batch_size=32, layers=3, width=96, feedforward=192, patch=4,
    ),
}  # fmt: skip
GEOMETRY = {
    "paper": GeometrySettings(),
    "quick": GeometrySettings(n_prompts=100, n_curves=24, most_forwards=8, n_mitigated=16),
}


def choose_settings[SettingsType: Settings | GeometrySettings](
    presets: dict[str, SettingsType], preset: str, overrides: dict[str, Any]
) -> SettingsType:
    """Return the settings of `preset`, with the `overrides` that are not None applied."""
    if preset not in presets:
        raise InputError(f"Unknown preset {preset!r}. Valid presets: {', '.join(presets)}.")
    overrides = {name: value for name, value in overrides.items() if value is not None}
    for name, value in overrides.items():
        if name not in (defaults := asdict(presets[preset])):
            raise InputError(f"Unknown setting {name!r}. Valid settings: {', '.join(defaults)}.")
        if not isinstance(value, bool) and not 0 < value < math.inf:
            raise InputError(f"{name} must be a finite positive number, got {value}.")
    return replace(presets[preset], **overrides)
