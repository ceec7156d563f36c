"""Resumable training of a lab transformer: an interruption does not change the weights."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import denoising_loss
from byrote.errors import InputError
from byrote.models.symbols import compute_transition_steps, one_hot
from byrote.models.transformer import Transformer
from byrote.runtime.cache import Arrays, ChunkCache
from byrote.runtime.hashes import hash_bytes, hash_json
from byrote.runtime.progress import Progress, ignore_progress

_STATE_NAME = "training-state"
_WARMUP_STEPS = 100
_SAVE_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a `Training`.

    The defaults are the paper's, Adam on the full batch, with the learning rate of the authors' follow-up.

    Args:
        batch_size: Sequences per step. None uses the whole training set.
        learning_rate: Adam's learning rate, after a linear warmup of 100 steps.
        average: Whether checkpoints hold a moving average of the weights, over about the last tenth of the steps.
        focus: Whether to sample t with the spacing of the short sampler instead of uniformly. At the highest noise
            levels, the gradients are mostly noise too.

    Example:
        >>> from byrote.lab import Recipe
        >>> recipe = Recipe(batch_size=128, learning_rate=2e-3, average=True)
    """

    batch_size: int | None = None
    learning_rate: float = 3e-4
    average: bool = False
    focus: bool = False


def make_log_spaced_steps(first: int, last: int, count: int) -> list[int]:
    """Return up to `count` distinct, log-spaced steps from `first` to `last`."""
    return np.unique(np.geomspace(last, min(first, last), count).round()).astype(int).tolist()


class Training:
    """A resumable training run of a lab transformer.

    Its files go to a subdirectory `run-HASH` of `folder`, whose path is the attribute `folder`. The hash covers every
    input that determines the weights, so different runs never share files.

    Args:
        model: The transformer, which is trained in place.
        train: The training sequences as integer symbols, shape (count, length).
        folder: The parent of the run's directory.
        recipe: The hyperparameters. The default is `Recipe()`.
        seed: The seed of the batches, the diffusion steps and the noise.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> from byrote.lab import Architecture, Grammar, Recipe, Training, Transformer
        >>> train = Grammar.random().sample(64, np.random.default_rng(0))
        >>> model = Transformer(Architecture(16, 6, layers=1, width=32, feedforward=64))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     early, late = Training(model, train, directory, Recipe(batch_size=16)).checkpoints([2, 10])
    """

    def __init__(
        self, model: Transformer, train: np.ndarray, folder: str | Path, recipe: Recipe | None = None, seed: int = 0
    ) -> None:
        self.model, self.recipe, self.seed, self.step = model, recipe or Recipe(), seed, 0
        self._x = one_hot(train, model.shape[1]).to(model.device)
        self._optimized_model = copy.deepcopy(model) if self.recipe.average else model
        self._optimizer = torch.optim.Adam(self._optimized_model.network.parameters(), fused=True)
        input_hashes = [hash_bytes(array.tobytes()) for array in (train, *model.to_arrays().values())]
        self.folder = Path(folder) / f"run-{hash_json([input_hashes, self.recipe, seed])[:10]}"
        self._cache = ChunkCache(self.folder)

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the path of the checkpoint at `step`, which may not exist yet."""
        return self.folder / f"step-{step}.safetensors"

    def checkpoints(self, steps: Sequence[int], progress: Progress = ignore_progress) -> Iterator[Transformer]:
        """Yield the model at each of `steps`, training only for checkpoints that are not stored.

        Args:
            steps: Training steps, in ascending order.
            progress: Called as `progress(stage, done, total)` after each training step.

        Yields:
            A new `Transformer`, loaded from the step's checkpoint.

        Raises:
            InputError: If the loss is not finite, or a missing checkpoint precedes the current training step.

        Example:
            >>> import tempfile
            >>> import numpy as np
            >>> from byrote.lab import Architecture, Training, Transformer
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     training = Training(Transformer(Architecture(4, 2, layers=1)), np.eye(4, dtype=int), directory)
            ...     len(list(training.checkpoints([1, 2])))
            2
        """
        for target_step in steps:
            if not Transformer.is_checkpoint(self.get_checkpoint_path(target_step)):
                self._train_to_step(target_step, steps[-1], progress)
            yield Transformer.load(self.get_checkpoint_path(target_step), self.model.device)

    def _train_to_step(self, target_step: int, last_step: int, progress: Progress) -> None:
        if target_step < self.step:
            raise InputError(
                f"Step {target_step} has no checkpoint and training is already at step {self.step}. "
                "Pass steps in ascending order, or create a new Training."
            )
        state = self._cache.load(_STATE_NAME)
        if state and self.step < state["step"] <= target_step:
            self._restore_state(state)
        last_save_time = time.monotonic()
        while self.step < target_step:
            loss = self.run_step()
            if self.step == target_step or time.monotonic() > last_save_time + _SAVE_INTERVAL_SECONDS:
                if not loss.isfinite():
                    raise InputError(
                        f"Training diverged by step {self.step}: the loss is not finite. "
                        f"Use a learning_rate below {self.recipe.learning_rate:g}."
                    )
                self._cache.save(_STATE_NAME, self._export_state())
                last_save_time = time.monotonic()
            progress("Training", self.step, last_step)
        self._cache.save(f"step-{target_step}", self.model.to_arrays())

    def run_step(self) -> Tensor:
        """Run one Adam step. Its RNG is seeded by the seed and the step number, so no RNG state is stored."""
        self.step += 1
        rng = np.random.default_rng([self.seed, self.step])
        batch_size = min(self.recipe.batch_size or 2**62, len(self._x))
        x = self._x[rng.choice(len(self._x), batch_size, replace=False)]
        fractions = rng.random(batch_size)
        steps = (
            compute_transition_steps(self.model, fractions)
            if self.recipe.focus
            else 1 + fractions * self.model.schedule.steps
        )
        t = torch.from_numpy(steps).long().to(x.device)
        noise = torch.from_numpy(rng.standard_normal(x.shape, np.float32)).to(x.device)
        self._optimizer.zero_grad()
        for microbatch in zip(*(values.split(self.model.batch_size) for values in (x, t, noise)), strict=True):
            loss = denoising_loss(self._optimized_model, *microbatch).sum() / batch_size
            loss.backward()
        self._optimizer.param_groups[0]["lr"] = self.recipe.learning_rate * min(self.step / _WARMUP_STEPS, 1)
        self._optimizer.step()
        if self.recipe.average:
            for average, weights in zip(
                self.model.network.parameters(), self._optimized_model.network.parameters(), strict=True
            ):
                average.detach().lerp_(weights.detach(), 10 / (self.step + 9))
        return loss.detach()

    def _export_state(self) -> Arrays:
        state = {"step": np.array(self.step)} | self.model.to_arrays()
        for index, weights in enumerate(self._optimized_model.network.parameters()):
            for name, values in {"weights": weights.detach(), **self._optimizer.state[weights]}.items():
                state[f"{index}/{name}"] = values.cpu().numpy()
        return state

    def _restore_state(self, state: Arrays) -> None:
        self.step = int(state["step"])
        optimizer_state = self._optimizer.state_dict()
        self.model.load_arrays(state)
        for index, weights in enumerate(self._optimized_model.network.parameters()):
            weights.detach().copy_(torch.from_numpy(state[f"{index}/weights"]))
            optimizer_state["state"][index] = {
                name: torch.tensor(state[f"{index}/{name}"]) for name in ("step", "exp_avg", "exp_avg_sq")
            }
        self._optimizer.load_state_dict(optimizer_state)
