"""Figure 1b of the paper: the toy model's losses and overlaps as epsilon grows."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from byrote.lab.curves import RunEvaluator
from byrote.lab.experiment import Experiment
from byrote.lab.hierarchy import Grammar
from byrote.lab.memorizer import Memorizer
from byrote.lab.results import LabPoint, LabResult, LabRun
from byrote.lab.settings import TOY, ToySettings, choose_settings
from byrote.runtime.cache import CACHE_DIRECTORY_NAME, load_or_compute, use_directory_or_temporary
from byrote.runtime.hashes import hash_json
from byrote.runtime.progress import Progress, ignore_progress


class ToyExperiment(Experiment):
    """Evaluates a `Memorizer` of a grammar's sequences over a range of epsilon."""

    name, axis = "toy", "epsilon"
    settings: ToySettings

    def __init__(self, settings: ToySettings, seed: int) -> None:
        super().__init__(settings, seed)
        self.grammar = Grammar.random(settings.n_symbols, settings.n_rules, settings.depth, seed)

    def estimate_seconds(self, directory: Path) -> float:
        """Estimate the total run time by timing one point."""
        points = self._evaluate_points(*self._sample_run_data(0))
        next(points)  # loads the kernels
        start = time.perf_counter()
        next(points, None)
        return (time.perf_counter() - start) * self.settings.points * self.settings.runs

    def run(self, directory: Path | None, progress: Progress) -> LabResult:
        """Evaluate all runs, and cache each in `directory`."""
        key = hash_json(self.identity)[:10]
        with use_directory_or_temporary(directory) as root:
            files = (root / CACHE_DIRECTORY_NAME / f"{key}-{run_index}.json" for run_index in range(self.settings.runs))
            runs = [
                load_or_compute(file, LabRun, partial(self._evaluate_run, run_index, progress))
                for run_index, file in enumerate(files)
            ]
        return self.build_result(runs)

    def _evaluate_run(self, run_index: int, progress: Progress) -> LabRun:
        evaluator, rng = self._sample_run_data(run_index)
        points_per_run = self.settings.points
        points = []
        for point in self._evaluate_points(evaluator, rng):
            points.append(point)
            progress(
                "Measuring the toy model", run_index * points_per_run + len(points), self.settings.runs * points_per_run
            )
        return evaluator.build_run(points)

    def _sample_run_data(self, run_index: int) -> tuple[RunEvaluator, np.random.Generator]:
        settings = self.settings
        rng = np.random.default_rng([self.identity.seed, 1 + run_index])
        counts = settings.n_train, settings.n_holdout, settings.n_samples * settings.generations
        train, holdout, unbiased = (self.grammar.sample(count, rng) for count in counts)
        return RunEvaluator(train, holdout, unbiased, self.grammar, int(rng.integers(2**32))), rng

    def _evaluate_points(self, evaluator: RunEvaluator, rng: np.random.Generator) -> Iterator[LabPoint]:
        settings = self.settings
        for epsilon in np.linspace(0, settings.largest_epsilon, settings.points).round(6).tolist():
            model = Memorizer(evaluator.train, settings.n_symbols, epsilon, device=self.device)
            generations = [model.sample_directly(settings.n_samples, rng) for _ in range(settings.generations)]
            yield evaluator.evaluate_model(epsilon, model, generations)


def toy(preset: str = "quick", *, seed: int = 0, progress: Progress = ignore_progress, **sizes: Any) -> LabResult:
    """Run the toy experiment: the losses, overlaps and audit of a `Memorizer` as epsilon grows.

    Args:
        preset: "quick", or "paper" for the paper's settings.
        seed: The seed of the grammar, the data and the samples.
        progress: Called as `progress(stage, done, total)`.
        **sizes: Overrides of the preset: fields of `byrote.lab.settings.ToySettings`, such as `runs` or `n_train`.

    Returns:
        The curves of each run over epsilon, with the minima of their means and the bias onset.

    Raises:
        InputError: If the preset, the seed or a setting is invalid, or it is called from a process group.

    Example:
        >>> import byrote
        >>> result = byrote.lab.toy(runs=1, n_train=64, n_holdout=64, n_samples=100, points=4)
        >>> result.axis, len(result.runs[0].points)
        ('epsilon', 4)
    """
    return ToyExperiment(choose_settings(TOY, preset, sizes), seed).run(None, progress)
