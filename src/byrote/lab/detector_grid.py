"""The tuning grid of each detector. All have the same levels, and about the default's five forward passes."""

from dataclasses import replace
from itertools import product
from typing import Any

from byrote.geometry.curvature import Center, Curvature
from byrote.geometry.detectors import FIRST_DDIM_LEVEL, Anisotropy, Hybrid, Magnitude, Rigidity, Rollout, Sharpness

LEVELS = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.02]
# Centered on a prompt's own prediction, no pass can be shared between prompts, so the minimum is five passes.
_PROBE_CONFIGS: list[tuple[int, Center]] = [(2, "noise"), (2, "free"), (1, "own")]
_WEIGHTS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)

GRID: dict[str, list[Any]] = {
    "rollout": [Rollout(level, 3, 3.0, weight) for level, weight in product(LEVELS, (0.0, 1.0, 2.0))],
    "rigidity": [Rigidity(level, 2, spread, weight) for level, spread, weight in product(LEVELS, (0.0, 0.2), _WEIGHTS)],
    "magnitude": [Magnitude(level, 5) for level in LEVELS],
    "sharpness": [Sharpness(level, 1, reach) for level, reach in product(LEVELS, (0.02, 0.5))],
    "anisotropy": [
        Anisotropy(level, 2, low, sign * weight)
        for level, low, weight, sign in product(LEVELS, LEVELS[4:], _WEIGHTS, (1, -1))
    ],
    "curvature": [Curvature(level, *config) for level, config in product(LEVELS, _PROBE_CONFIGS)],
    "hybrid": [
        Hybrid(level, *config, weight) for level, config, weight in product(LEVELS, _PROBE_CONFIGS, (0.0, *_WEIGHTS))
    ],
}
PUBLISHED: dict[str, Any] = {
    "magnitude": Magnitude(FIRST_DDIM_LEVEL),
    "sharpness": Sharpness(FIRST_DDIM_LEVEL),
    "anisotropy": Anisotropy(),
    "curvature": Curvature(level=0.02, pairs=8, centre="noise"),
}


def set_probe_count(detector: Any, count: int) -> Any:
    return replace(detector, **{"pairs" if hasattr(detector, "pairs") else "draws": count})
