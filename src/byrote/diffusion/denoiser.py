"""The Denoiser interface, to which every model is converted once, when it is loaded."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from byrote.diffusion.schedule import Schedule
from byrote.errors import InputError, MissingCapabilityError

Condition = dict[str, Tensor]  # batched like z
Objective = Literal["noise", "sample", "velocity", "flow", "logits"]


def get_batch_size(condition: Condition) -> int:
    """Return the number of rows in a non-empty `condition`."""
    return len(next(iter(condition.values())))


def select_rows(condition: Condition, rows: slice | list[int]) -> Condition:
    """Index every tensor of `condition` along its batch axis."""
    return {name: value[rows] for name, value in condition.items()}


class Prediction(NamedTuple):
    """A denoiser's estimates, which always satisfy z = alpha * sample + sigma * noise.

    Attributes:
        sample: The predicted clean sample, shape (b, *shape).
        noise: The predicted noise, shape (b, *shape).
        logits: Logits over the last axis for one-hot data, shape (b, *shape). None for other objectives.
    """

    sample: Tensor
    noise: Tensor
    logits: Tensor | None = None


@dataclass(frozen=True)
class Serving:
    """The sampler settings with which a model's users generate samples.

    Attributes:
        steps: Number of sampling steps. None uses all steps of the schedule.
        guidance: Classifier-free guidance scale. 1 or less disables guidance.
        stochastic: Whether to use DDPM's ancestral sampler. False selects DDIM, which for a flow is Euler's method.
        clip: Clamps the predicted sample to [-clip, clip] at each step. None disables clamping.

    Example:
        >>> Serving(steps=50, guidance=7.5, stochastic=False).with_overrides(20, None)
        Serving(steps=20, guidance=7.5, stochastic=False, clip=None)
    """

    steps: int | None = None
    guidance: float = 1.0
    stochastic: bool = True
    clip: float | None = None

    def with_overrides(self, steps: int | None, guidance: float | None) -> "Serving":
        """Return a copy with `steps` and `guidance` replaced, each unless it is None.

        Raises:
            InputError: If `steps` is below 1, or `guidance` is negative or not finite.
        """
        if (steps is not None and steps < 1) or not 0 <= (guidance or 0) < math.inf:
            raise InputError(
                "steps must be at least 1 and guidance must be finite and non-negative, "
                f"got steps={steps} and guidance={guidance}."
            )
        return replace(self, steps=steps or self.steps, guidance=self.guidance if guidance is None else guidance)


class Denoiser(ABC):
    """A diffusion model in the form z = alpha[t] * x + sigma[t] * noise.

    `byrote.load` creates one from a diffusers pipeline, and `NetworkDenoiser` from any network. A subclass implements
    `output`, and may implement `null_condition`, `encode_text`, `encode` and `decode`. A condition is a dict of tensors
    whose first axis is the batch axis of `z`.

    Args:
        schedule: The noise levels.
        shape: Shape of one item, without the batch axis.
        objective: What the model was trained to output: "noise", "sample" (x), "velocity" (alpha * noise - sigma * x),
            "flow" (noise - x) or "logits" (over the last axis, for one-hot data).
        device: The device of the model's inputs.

    Attributes:
        serving: The sampler settings with which byrote generates samples.
        batch_size: Number of items per forward pass.
        conditional: Whether the model takes prompts, through `encode_text`.
        distilled: Whether guidance is distilled into the weights, so that the null condition is only a proxy.
        token_limit: Maximum number of tokens per prompt, or None. The text encoder drops the rest.
        start_token: Whether the first token of a condition is the same for every prompt.
        picture_shape: (channels, height, width) of the images in [-1, 1] that `encode` takes and `decode` returns.
            None if the model does not generate images.
        code_hash: Hash of the user's module that built the model, or an empty string.

    Example:
        The exact denoiser of standard normal data:

        >>> class Gaussian(Denoiser):
        ...     def output(self, z, t, condition):
        ...         alpha, _ = self.schedule.at(t, z)
        ...         return alpha * z
        >>> denoiser = Gaussian(Schedule.linear(), (8,), "sample")
        >>> denoiser(torch.randn(2, 8), torch.tensor([10, 400])).noise.shape
        torch.Size([2, 8])
    """

    serving = Serving()
    batch_size = 256
    conditional = False
    distilled = False
    token_limit: int | None = None
    start_token: bool = False
    picture_shape: tuple[int, int, int] | None = None
    code_hash = ""

    def __init__(
        self, schedule: Schedule, shape: Sequence[int], objective: Objective, device: torch.device | str = "cpu"
    ) -> None:
        self.schedule = schedule
        self.shape = tuple(shape)
        self.objective = objective
        self.device = torch.device(device)

    @abstractmethod
    def output(self, z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
        """Compute the model's raw output, whose meaning `objective` defines.

        Args:
            z: Noisy items, shape (b, *shape).
            t: Integer steps from 1 to `schedule.steps`, shape (b,).
            condition: Tensors with b rows each, or None.

        Returns:
            The output, shape (b, *shape).
        """

    def __call__(self, z: Tensor, t: Tensor, condition: Condition | None = None) -> Prediction:
        """Predict the clean sample and the noise, differentiably in `z` and in `condition`.

        Args:
            z: Noisy items, shape (b, *shape).
            t: Integer steps from 1 to `schedule.steps`, shape (b,).
            condition: Tensors with b rows each, or None.

        Returns:
            The named tuple (sample, noise, logits), each of shape (b, *shape). `logits` is None unless that is the
            objective.
        """
        return self.convert_output(self.output(z, t, condition), z, t)

    def convert_output(self, output: Tensor, z: Tensor, t: Tensor) -> Prediction:
        """Convert the raw `output` for `z` at the steps `t` to a prediction, according to `objective`."""
        alpha, sigma = self.schedule.at(t, z)
        match self.objective:
            case "noise":
                return Prediction((z - sigma * output) / alpha, output)
            case "velocity":  # alpha * noise - sigma * x
                norm = alpha**2 + sigma**2
                return Prediction((alpha * z - sigma * output) / norm, (sigma * z + alpha * output) / norm)
            case "flow":  # noise - x
                return Prediction((z - sigma * output) / (alpha + sigma), (z + alpha * output) / (alpha + sigma))
        logits = output if self.objective == "logits" else None
        sample = output if logits is None else logits.softmax(-1)
        return Prediction(sample, (z - alpha * sample) / sigma, logits)

    def guided(self, scale: float) -> "Denoiser":
        """Apply classifier-free guidance: unconditional + scale * (conditional - unconditional).

        Args:
            scale: The guidance scale. As in diffusers, 1 or less disables guidance.

        Returns:
            A shallow copy whose `output` is guided whenever it receives a condition, or this denoiser if `scale` <= 1.

        Raises:
            MissingCapabilityError: If `scale` > 1 and the model has no null condition.
        """
        if scale <= 1:
            return self
        null = self.null_condition(1)

        def guide_output(z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
            if not condition:
                return self.output(z, t, condition)
            paired_condition = {
                name: torch.cat([null[name].expand_as(value), value]) for name, value in condition.items()
            }
            unconditional, conditional = self.output(torch.cat([z, z]), torch.cat([t, t]), paired_condition).chunk(2)
            return unconditional + scale * (conditional - unconditional)

        guided = copy.copy(self)
        vars(guided)["output"] = guide_output
        return guided

    def get_sampler_options(self, serving: Serving) -> dict[str, Any]:
        """Return the keyword arguments of `sample` for `serving`. Its guidance is applied by `guided`."""
        return {"steps": serving.steps, "stochastic": serving.stochastic, "clip": serving.clip}

    @torch.no_grad()
    def decode_in_batches(self, latents: Tensor) -> Tensor:
        """Decode any number of `latents`, and return the images on the CPU."""
        return torch.cat([self.decode(batch).cpu() for batch in latents.split(max(self.batch_size // 4, 1))])

    def describe_generation(self) -> dict[str, Any]:
        """Return the settings beyond `serving` on which samples depend, for a result's record and for caches."""
        return {}

    def specialize_to_point(self) -> "Denoiser":
        """Return an equivalent denoiser that will only be called with one z and one t.

        It may cache every computation that does not depend on the condition.
        """
        return self

    def modules(self) -> dict[str, torch.nn.Module]:
        """Return the modules whose weights determine what a prompt generates. A calibration is tied to them.

        Returns:
            The modules by name. By default, all attributes that are instances of `torch.nn.Module`.
        """
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.nn.Module)}

    def null_condition(self, count: int) -> Condition:
        """Return the condition of the model's unconditional branch.

        Args:
            count: Number of rows.

        Returns:
            A condition whose tensors have `count` rows.

        Raises:
            MissingCapabilityError: If the model has no unconditional branch.
        """
        raise self._make_capability_error("an unconditional branch")

    def encode_text(self, prompts: Sequence[str]) -> tuple[Condition, list[list[str]]]:
        """Encode prompts as a condition.

        Args:
            prompts: The prompts to encode.

        Returns:
            The condition, with one row per prompt, and the tokens of each prompt.

        Raises:
            MissingCapabilityError: If the model has no text encoder.
        """
        raise self._make_capability_error("a text encoder")

    def convert_for_pipeline(self, condition: Condition) -> Condition:
        """Convert `condition` to the keyword names and dtypes that the model's own pipeline takes."""
        return condition

    def encode(self, pictures: Tensor) -> Tensor:
        """Encode images as the items that the model denoises.

        Args:
            pictures: Images in [-1, 1], shape (b, *picture_shape).

        Returns:
            Latents, shape (b, *shape).

        Raises:
            MissingCapabilityError: If the model has no latent encoder.
        """
        raise self._make_capability_error("a latent encoder")

    def decode(self, latents: Tensor) -> Tensor:
        """Decode the items that the model denoises to images.

        Args:
            latents: Latents, shape (b, *shape).

        Returns:
            Images with the nominal range [-1, 1], shape (b, *picture_shape).

        Raises:
            MissingCapabilityError: If the model has no latent decoder.
        """
        raise self._make_capability_error("a latent decoder")

    def _make_capability_error(self, capability: str) -> MissingCapabilityError:
        return MissingCapabilityError(
            f"This operation requires {capability}, which {type(self).__name__} lacks. Use a model that has one."
        )


class NetworkDenoiser(Denoiser):
    """A Denoiser that wraps any `network(z, t, **condition)`, such as an `nn.Module`.

    Args:
        network: Maps `z`, shape (b, *shape), and integer steps `t`, shape (b,), to an output of the shape of `z`.
            `t` runs from 1, the least noise, to `schedule.steps`. A condition's tensors are passed as keywords.
        schedule: The noise levels that the network was trained with.
        shape: Shape of one item, without the batch axis.
        objective: What the network outputs: "noise", "sample", "velocity", "flow" or "logits". See `Denoiser`.
        device: The device that the network is on. The network is not moved.

    Example:
        >>> layer = torch.nn.Linear(8, 8)
        >>> denoiser = NetworkDenoiser(lambda z, t: layer(z), Schedule.linear(steps=100), (8,), "velocity")
        >>> denoiser(torch.randn(2, 8), torch.tensor([1, 100])).sample.shape
        torch.Size([2, 8])
    """

    def __init__(
        self,
        network: Callable[..., Tensor],
        schedule: Schedule,
        shape: Sequence[int],
        objective: Objective = "noise",
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(schedule, shape, objective, device)
        self.network = network

    def output(self, z: Tensor, t: Tensor, condition: Condition | None) -> Tensor:
        """Return `network(z, t, **condition)`."""
        return self.network(z, t, **(condition or {}))
