"""Figures 1c and 1d of the paper: transformers during training, on the grammar and on Fashion-MNIST."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from byrote.data.images import encode_data_uri
from byrote.diffusion import Denoiser
from byrote.errors import InputError
from byrote.lab.belief import BeliefPropagation
from byrote.lab.curves import RunEvaluator
from byrote.lab.diagnostics import U_TURN_STEP, sample_split, u_turn
from byrote.lab.experiment import Experiment
from byrote.lab.fashion_mnist import as_sequences, convert_to_images, fashion_pictures
from byrote.lab.hierarchy import Grammar
from byrote.lab.results import LabPoint, LabResult, LabRun, Recovery
from byrote.lab.settings import FASHION, GRAMMAR, FashionSettings, GrammarSettings, TrainedSettings, choose_settings
from byrote.lab.training import Recipe, Training, make_log_spaced_steps
from byrote.models.symbols import sample_sequences
from byrote.models.transformer import Architecture, Transformer
from byrote.runtime.atomic import write_array
from byrote.runtime.cache import load_or_compute, use_directory_or_temporary
from byrote.runtime.hashes import hash_json
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress

_U_TURN_STEPS = 6  # with a short sampler, which has about this many steps below U_TURN_STEP
_PREVIEW_COUNT = 8


class TrainedExperiment(Experiment, ABC):
    """Trains one transformer per run, and evaluates its log-spaced checkpoints."""

    axis = "step"
    settings: TrainedSettings
    grammar: Grammar | None = None

    def __init__(self, settings: TrainedSettings, seed: int, length: int, patch: int) -> None:
        super().__init__(settings, seed)
        dimensions = settings.layers, settings.heads, settings.width, settings.feedforward
        self.architecture = Architecture(length, settings.n_symbols, *dimensions, patch)
        self.checkpoint_steps = make_log_spaced_steps(settings.first_step, settings.steps, settings.points)

    @abstractmethod
    def get_run_data(self, run_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a run's training, holdout and unbiased reference sequences."""

    def encode_previews(self, sequences: np.ndarray) -> list[str]:
        """Encode `sequences` as image data URIs, if they represent images."""
        return []

    def estimate_seconds(self, directory: Path) -> float:
        """Estimate the run time of the uncached work by timing one training batch and one sampling batch."""
        settings = self.settings
        train = self.get_run_data(0)[0]
        model = Transformer(self.architecture, device=self.device)
        batch_size = min(settings.batch_size or len(train), len(train))
        trial = Training(model, train[: min(batch_size, model.batch_size)], directory)
        step_seconds = _measure_min_seconds(lambda: float(trial.run_step())) * max(batch_size / model.batch_size, 1)
        pass_seconds = (
            _measure_min_seconds(lambda: sample_sequences(model, model.batch_size, 4, batch_size=model.batch_size))
            / 4
            / model.batch_size
        )
        passes = settings.n_samples * settings.generations * min(settings.sampler_steps, model.schedule.steps)
        passes += (settings.n_train + settings.n_holdout) * (3 + (self._u_turn_steps or U_TURN_STEP))
        seconds = 0.0
        for run_index in range(settings.runs):
            training = self._create_training(run_index, directory)
            completed_steps = max(
                (step for step in self.checkpoint_steps if training.get_checkpoint_path(step).exists()), default=0
            )
            pending_count = sum(not self._get_point_path(training, step).exists() for step in self.checkpoint_steps)
            remaining_steps = self.checkpoint_steps[-1] - completed_steps
            seconds += remaining_steps * step_seconds + pending_count * passes * pass_seconds
        return seconds

    def compute_checkpoint_bytes(self) -> int:
        """Compute the disk usage. The training state equals four checkpoints: two sets of weights and two moments."""
        weight_bytes = sum(array.nbytes for array in Transformer(self.architecture).to_arrays().values())
        return weight_bytes * (len(self.checkpoint_steps) + 4) * self.settings.runs

    def run(self, directory: StrPath | None, progress: Progress = ignore_progress) -> LabResult:
        """Train and evaluate all runs, resuming from `directory`, then compare each run with the previous one."""
        with use_directory_or_temporary(directory) as root:
            runs = [self._evaluate_run(run_index, root, progress) for run_index in range(self.settings.runs)]
            for run_index in range(len(runs)) if runs[1:] else ():
                runs[run_index] = self._add_split_kl(
                    runs[run_index], runs[run_index - 1], self.get_run_data(run_index)[1], root
                )
                progress("Comparing the runs", run_index + 1, len(runs))
        return self.build_result(runs)

    def _derive_seed(self, run_index: int) -> int:
        return int(np.random.default_rng([self.identity.seed, 1 + run_index, 1]).integers(2**32))

    def _create_training(self, run_index: int, directory: Path) -> Training:
        recipe = Recipe(
            self.settings.batch_size, self.settings.learning_rate, self.settings.average, self.settings.focus
        )
        model = Transformer(self.architecture, self._derive_seed(run_index), self.device)
        return Training(model, self.get_run_data(run_index)[0], directory, recipe, self._derive_seed(run_index))

    def _get_point_path(self, training: Training, step: int) -> Path:
        """Return a point's cache path, which depends on all settings but the run count and the checkpoint steps."""
        key_settings = asdict(replace(self.settings, runs=0, points=0, steps=0, first_step=0))
        return training.folder / f"measured-{step}-{hash_json([key_settings, self.identity.byrote_version])[:10]}.json"

    def _evaluate_run(self, run_index: int, directory: Path, progress: Progress) -> LabRun:
        evaluator = RunEvaluator(*self.get_run_data(run_index), self.grammar, self._derive_seed(run_index))
        training = self._create_training(run_index, directory)
        for name in ("train", "holdout"):
            write_array(training.folder / f"{name}.npy", getattr(evaluator, name))
        stage = f"Run {run_index + 1} of {self.settings.runs}"
        points = []
        exact = self.grammar and BeliefPropagation(self.grammar, device=self.device)
        if exact:
            exact.batch_size = 4096
        exact_recovery = self._compute_recovery(exact, evaluator) if exact else Recovery(1, 1)
        models = training.checkpoints(self.checkpoint_steps, lambda _, done, total: progress(stage, done, total))
        for step, model in zip(self.checkpoint_steps, models, strict=True):
            progress(stage, step, self.checkpoint_steps[-1])
            evaluate = partial(self._evaluate_checkpoint, step, model, evaluator, exact_recovery)
            points.append(load_or_compute(self._get_point_path(training, step), LabPoint, evaluate))
        sampler_kl = evaluator.compute_sample_kl(self._generate_samples(exact, evaluator)) if exact else None
        return replace(evaluator.build_run(points), folder=training.folder.name, sampler_kl=sampler_kl)

    def _generate_samples(self, model: Denoiser, evaluator: RunEvaluator) -> np.ndarray:
        count = self.settings.n_samples * self.settings.generations
        return sample_sequences(
            model, count, self.settings.sampler_steps, seed=evaluator.seed + 1000, batch_size=model.batch_size
        )

    @property
    def _u_turn_steps(self) -> int | None:
        return _U_TURN_STEPS if self.settings.sampler_steps < 500 else None

    def _compute_recovery(self, model: Denoiser, evaluator: RunEvaluator) -> Recovery:
        steps = self._u_turn_steps
        splits = evaluator.train, evaluator.holdout
        return Recovery(
            *(u_turn(model, split, steps=steps, seed=evaluator.seed, batch_size=model.batch_size) for split in splits)
        )

    def _evaluate_checkpoint(
        self, step: int, model: Transformer, evaluator: RunEvaluator, exact_recovery: Recovery
    ) -> LabPoint:
        samples = self._generate_samples(model, evaluator)
        recovery = self._compute_recovery(model, evaluator)
        return replace(
            evaluator.evaluate_model(step, model, np.split(samples, self.settings.generations)),
            u_turn=Recovery(recovery.train / exact_recovery.train, recovery.holdout / exact_recovery.holdout),
            sample_pictures=self.encode_previews(samples[:_PREVIEW_COUNT]),
            nearest_pictures=self.encode_previews(evaluator.find_nearest_train(samples[:_PREVIEW_COUNT])),
        )

    def _add_split_kl(self, run: LabRun, previous_run: LabRun, holdout: np.ndarray, directory: Path) -> LabRun:
        points = []
        for point, step in zip(run.points, self.checkpoint_steps, strict=True):
            files = (directory / name / f"step-{step}.safetensors" for name in (run.folder, previous_run.folder))
            first, second = (Transformer.load(file, self.device) for file in files)
            points.append(replace(point, split_kl=sample_split(first, second, holdout, seed=self.identity.seed)))
        return replace(run, points=points)


def _measure_min_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=1, repeat=3))


class GrammarExperiment(TrainedExperiment):
    """Transformers trained on a random grammar, with belief propagation as the exact reference."""

    name = "grammar"
    grammar: Grammar

    def __init__(self, settings: GrammarSettings, seed: int) -> None:
        super().__init__(settings, seed, 2**settings.depth, 1)
        self.grammar = Grammar.random(settings.n_symbols, settings.n_rules, settings.depth, seed)

    def get_run_data(self, run_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample a run's training, holdout and unbiased reference sequences from the grammar."""
        settings = self.settings
        rng = np.random.default_rng([self.identity.seed, 1 + run_index])
        counts = settings.n_train, settings.n_holdout, settings.n_fair
        train, holdout, unbiased = (self.grammar.sample(count, rng) for count in counts)
        return train, holdout, unbiased


class FashionExperiment(TrainedExperiment):
    """Transformers trained on quantized Fashion-MNIST."""

    name = "fashion"
    settings: FashionSettings

    def __init__(self, settings: FashionSettings, seed: int, data: StrPath | None = None) -> None:
        super().__init__(settings, seed, settings.side**2, settings.patch**2)
        sequences = as_sequences(fashion_pictures(data), settings.side, settings.n_symbols, settings.patch)
        self._shuffled = np.random.default_rng(seed).permutation(sequences)
        required_count = settings.runs * (settings.n_train + settings.n_holdout) + settings.n_fair
        if required_count > len(sequences):
            raise InputError(
                f"runs * (n_train + n_holdout) + n_fair requires {required_count:,} distinct images, but "
                f"Fashion-MNIST has {len(sequences):,}. Reduce runs, n_train, n_holdout or n_fair."
            )

    def get_run_data(self, run_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Slice a run's splits from the shuffled images. The runs and the unbiased reference set are disjoint."""
        settings = self.settings
        remaining = self._shuffled[run_index * (settings.n_train + settings.n_holdout) :]
        return (
            remaining[: settings.n_train],
            remaining[settings.n_train :][: settings.n_holdout],
            self._shuffled[-settings.n_fair :],
        )

    def encode_previews(self, sequences: np.ndarray) -> list[str]:
        """Encode `sequences` as data URIs of grayscale images."""
        images = convert_to_images(sequences, self.settings.n_symbols, self.settings.patch)
        return [encode_data_uri(Image.fromarray(image)) for image in images]


def grammar(
    preset: str = "quick",
    *,
    seed: int = 0,
    checkpoints: StrPath | None = None,
    progress: Progress = ignore_progress,
    **sizes: Any,
) -> LabResult:
    """Train transformers on a random grammar, and evaluate their checkpoints.

    Args:
        preset: "quick", or "paper" for the paper's settings, which require a GPU.
        seed: The seed of the grammar, the data, the training and the samples.
        checkpoints: The directory for each run's checkpoints and data, from which an interrupted call resumes.
            None uses a temporary directory.
        progress: Called as `progress(stage, done, total)`.
        **sizes: Overrides of the preset: fields of `byrote.lab.settings.GrammarSettings`, such as `runs` or `steps`.

    Returns:
        The curves of each run over training steps, with the minima of their means and the bias onset.

    Raises:
        InputError: If the preset, the seed or a setting is invalid, training diverges, or it is called from a
            process group.

    Example:
        >>> import byrote
        >>> result = byrote.lab.grammar(runs=1, steps=50, points=2, n_samples=100, n_fair=500)
        >>> [point.at for point in result.runs[0].points]
        [20, 50]
    """
    return GrammarExperiment(choose_settings(GRAMMAR, preset, sizes), seed).run(checkpoints, progress)


def fashion(
    preset: str = "quick",
    *,
    seed: int = 0,
    data: StrPath | None = None,
    checkpoints: StrPath | None = None,
    progress: Progress = ignore_progress,
    **sizes: Any,
) -> LabResult:
    """Train transformers on quantized Fashion-MNIST, and evaluate their checkpoints.

    Args:
        preset: "quick", or "paper" for the paper's settings, which require a GPU.
        seed: The seed of the splits, the training and the samples.
        data: The directory of Fashion-MNIST's idx files. None uses Debian's package or a download.
        checkpoints: The directory for each run's checkpoints and data, from which an interrupted call resumes.
            None uses a temporary directory.
        progress: Called as `progress(stage, done, total)`.
        **sizes: Overrides of the preset: fields of `byrote.lab.settings.FashionSettings`, such as `runs` or `side`.

    Returns:
        The curves of each run over training steps, with the minima of their means and the bias onset.

    Raises:
        InputError: If the preset, the seed or a setting is invalid, the settings require more than 70,000 images,
            the data cannot be read, training diverges, or it is called from a process group.

    Example:
        >>> import byrote
        >>> result = byrote.lab.fashion(runs=1, first_step=10, steps=30, points=2, side=8, n_samples=100, n_fair=500)
        >>> [point.at for point in result.runs[0].points]
        [10, 30]
    """
    return FashionExperiment(choose_settings(FASHION, preset, sizes), seed, data).run(checkpoints, progress)
