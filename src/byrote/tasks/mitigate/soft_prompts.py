"""Changes of prompt embeddings that lower a detector's score: deletion of words, and gradient descent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import Condition, Denoiser
from byrote.diffusion.denoiser import select_rows
from byrote.errors import InputError, MissingCapabilityError
from byrote.geometry.detectors import Detector, run_detector
from byrote.geometry.field import Field, SharedProbeCache, normalize_vectors
from byrote.geometry.scoring import score_prompts
from byrote.runtime.devices import AdaptiveBatcher
from byrote.tasks.mitigate.ablation import list_word_ablations

_LOSS_SCALE = 256  # keeps the gradients of a half-precision network from vanishing


@dataclass(frozen=True)
class OptimizerConfig:
    """Settings for minimizing L_fid + lambda C, where L_fid = ‖δ‖² and δ is relative to the embedding's norm.

    The gradient of the score C is normalized, so that `strength`, which is lambda, means the same for every detector:
    δ converges to the norm lambda / 2. The step sizes `first_stride` and `stride` are norms too. A plain gradient
    leaves the manifold of text embeddings and degrades the images. So the fraction `steering` of a step points toward
    the embeddings of the prompt's word ablations, where those are descent directions too. Before that, up to
    `max_deletions` words are deleted, which stays on the manifold.
    """

    strength: float = 2.0
    first_stride: float = 0.4
    stride: float = 0.1
    most_steps: int = 12
    steering: float = 0.9
    max_deletions: int = 3

    def __post_init__(self) -> None:
        if not 0 < self.strength < math.inf:
            raise InputError(f"The strength is {self.strength}. Give a positive number, such as 2.")


def compute_score_gradient(probes: SharedProbeCache, detector: Detector, condition: Condition) -> Condition:
    """Compute the gradient for each floating-point tensor of `condition`, 0 at a start token. Weights get none."""
    leaves = {name: value.detach().requires_grad_() for name, value in condition.items() if value.is_floating_point()}
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_make_alias, lambda tensor: tensor):
        total = _LOSS_SCALE * run_detector(detector, Field(probes, condition | leaves)).value.sum()
    if not total.requires_grad:
        raise InputError("The detector's score has no gradient. Compute it in torch, from the field's tensors.")
    gradients = dict(zip(leaves, torch.autograd.grad(total, [*leaves.values()], materialize_grads=True), strict=True))
    return {
        name: _mask_start_token(probes.denoiser, value.nan_to_num(0, 0, 0)) / _LOSS_SCALE
        for name, value in gradients.items()
    }


def _make_alias(tensor: Tensor) -> Tensor:
    """Keep the data that a forward pass used. Offloading and layerwise casting then replace a weight's own."""
    return tensor.detach()


def _mask_start_token(denoiser: Denoiser, value: Tensor) -> Tensor:
    """Zero the start token, which is the same in every prompt and receives much of the attention."""
    if denoiser.start_token and value.ndim == 3:
        return torch.cat([torch.zeros_like(value[:, :1]), value[:, 1:]], 1)
    return value


class SoftPrompts:
    """A batch of prompt embeddings under optimization. The prompts are independent of each other.

    A prompt's floating-point tensors, such as its token and pooled embeddings, form one row, each scaled to norm 1.
    """

    def __init__(
        self, probes: SharedProbeCache, objective: Detector, prompts: Sequence[str], config: OptimizerConfig
    ) -> None:
        self.probes, self.objective, self.config = probes, objective, config
        self._batcher = AdaptiveBatcher()
        self.original = original = probes.denoiser.encode_text(prompts)[0]
        self._sizes = {name: value[0].numel() for name, value in original.items() if value.is_floating_point()}
        if not self._sizes:
            raise MissingCapabilityError(
                "This model's prompts have no embedding to change. Use Stable Diffusion, Flux.1 or PixArt."
            )
        start = self._flatten_condition(original)
        parts = start.split([*self._sizes.values()], 1)
        self._norms = torch.cat([part.norm(dim=1, keepdim=True).clamp_min(1e-12).expand_as(part) for part in parts], 1)
        self._changes, self.steps = torch.zeros_like(start), [0] * len(prompts)
        self._start, self._texts = start, list(prompts)
        self._base = {name: value.clone() for name, value in original.items()}  # the embeddings of `_texts`
        self._ablation_directions: dict[int, Tensor] = {}  # by row; no word is deleted after a gradient step
        self.deleted_words: list[list[str]] = [[] for _ in prompts]

    def _encode_ablations(self, row: int) -> tuple[list[tuple[str, str]], Condition]:
        ablations = list_word_ablations(self._texts[row])
        return ablations, self.probes.denoiser.encode_text([text for _, text in ablations])[0]

    def delete_word(self, row: int, detector: Detector) -> float | None:
        """Delete the word without which the score is lowest, and return that score.

        Returns None if no deletion lowers the score within the limits: `max_deletions`, no more deleted words than
        remaining ones, and a change of norm `strength` / 2.
        """
        deleted, text = self.deleted_words[row], self._texts[row]
        has_descended = self.steps[row] > len(deleted)
        if has_descended or len(deleted) >= min(self.config.max_deletions, len(text.split()) - 1):
            return None
        ablations, condition = self._encode_ablations(row)
        norms = ((self._flatten_condition(condition) - self._start[row]) / self._norms[row]).norm(dim=1).cpu().numpy()
        allowed = np.flatnonzero(norms <= self.config.strength / 2 * len(self._sizes) ** 0.5).tolist()
        current, *scores = score_prompts(self.probes, detector, [text, *(ablations[n][1] for n in allowed)])["score"]
        if not allowed or min(scores) >= current:
            return None
        best = allowed[int(np.argmin(scores))]
        word, self._texts[row] = ablations[best]
        for name, value in condition.items():
            self._base[name][row] = value[best]
        deleted.append(word)
        self.steps[row] += 1
        return float(min(scores))

    def _steer(self, row: int, descent: Tensor) -> Tensor:
        if not self.config.steering:
            return descent
        if row not in self._ablation_directions:
            ablated = self._flatten_condition(self._encode_ablations(row)[1])
            full = self._flatten_condition(select_rows(self._base, [row]))
            self._ablation_directions[row] = normalize_vectors((ablated - full) / self._norms[row])
        directions = self._ablation_directions[row]
        toward_ablations = normalize_vectors((directions @ descent).clamp_min(0) ** 3 @ directions)
        return normalize_vectors(descent.lerp(toward_ablations, self.config.steering))

    def _flatten_condition(self, condition: Condition) -> Tensor:
        return torch.cat(
            [_mask_start_token(self.probes.denoiser, condition[name]).float().flatten(1) for name in self._sizes], 1
        )

    @property
    def condition(self) -> Condition:
        shifts = zip(self._sizes, (self._norms * self._changes).split([*self._sizes.values()], 1), strict=True)
        return self._base | {name: self._base[name] + shift.view_as(self._base[name]) for name, shift in shifts}

    def compute_change_norms(self) -> list[float]:
        return ((self._flatten_condition(self._base) - self._start) / self._norms + self._changes).norm(dim=1).tolist()

    def step(self, rows: list[int]) -> None:
        def compute_gradient(batch: slice) -> Tensor:
            return self._flatten_condition(
                compute_score_gradient(self.probes, self.objective, select_rows(self.condition, rows[batch]))
            )

        config, gradients = self.config, torch.cat(self._batcher(compute_gradient, len(rows)))
        for row, descent in zip(rows, -normalize_vectors(self._norms[rows] * gradients), strict=True):
            direction = self._steer(row, descent) - 2 / config.strength * self._changes[row]
            step_size = config.stride if self.steps[row] else config.first_stride
            self._changes[row] += min(step_size, config.strength / 2) * direction
            self.steps[row] += 1
