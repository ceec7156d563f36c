"""The transformer denoiser of the paper's appendix B."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from byrote.diffusion import NetworkDenoiser, Schedule, Serving
from byrote.errors import InputError
from byrote.models.seeding import use_seed
from byrote.models.symbol_defaults import DEFAULT_SAMPLER_STEPS
from byrote.models.symbols import compute_log_likelihoods, get_sampler_options
from byrote.runtime.cache import Arrays


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a Transformer. The defaults are the paper's.

    Args:
        length: Number of symbols in a sequence.
        n_symbols: Size of the alphabet.
        layers: Number of transformer blocks.
        heads: Number of attention heads.
        width: Embedding dimension. Must be a multiple of 2 * `heads`.
        feedforward: Hidden dimension of the feedforward layers.
        patch: Number of consecutive symbols in a token. Must divide `length`.

    Raises:
        InputError: If `width` or `patch` violates its constraint.

    Example:
        >>> from byrote.lab import Architecture
        >>> architecture = Architecture(length=16, n_symbols=6, layers=2, width=64, feedforward=128)
    """

    length: int
    n_symbols: int
    layers: int = 8
    heads: int = 4
    width: int = 512
    feedforward: int = 1024
    patch: int = 1

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise InputError(f"width must be a multiple of 2 * heads = {2 * self.heads}, got {self.width}.")
        if self.length % self.patch:
            raise InputError(f"patch must be a divisor of the sequence length {self.length}, got {self.patch}.")


# The attribute names of the submodules and parameters below are the state-dict keys of stored checkpoints.
class _Block(nn.Module):
    """A pre-norm `nn.TransformerEncoderLayer` without dropout. torch's spends an eighth of a step on memory copies."""

    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))  # query, key and value
        self.merge = nn.Linear(width, width)  # attention output projection
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, feedforward), nn.ReLU(), nn.Linear(feedforward, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        projections = self.project(hidden).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (projection.transpose(1, 2) for projection in projections)
        attention_output = nn.functional.scaled_dot_product_attention(query, key, value)
        hidden = hidden + self.merge(attention_output.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class _Network(nn.Module):
    def __init__(self, architecture: Architecture, schedule: Schedule) -> None:
        super().__init__()
        self.sizes = architecture
        self.schedule = schedule
        width = architecture.width
        token_size = architecture.patch * architecture.n_symbols
        token_count = architecture.length // architecture.patch
        self.enter = nn.Linear(token_size, width)  # input projection
        self.clock = nn.Linear(width, width)  # timestep embedding
        self.places = nn.Parameter(torch.randn(token_count, width) / 2)  # position embedding
        self.blocks = nn.Sequential(
            *(_Block(width, architecture.heads, architecture.feedforward) for _ in range(architecture.layers))
        )
        self.leave = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, token_size))  # output projection

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        angles = t[:, None] * torch.logspace(0, -4, self.sizes.width // 2, device=z.device, dtype=z.dtype)
        time_embedding = self.clock(torch.cat([angles.sin(), angles.cos()], 1))
        hidden = self.enter(z.reshape(len(z), len(self.places), -1)) + self.places + time_embedding[:, None]
        logits = self.leave(self.blocks(hidden)).view_as(z)
        # The embedding is too narrow for a full patch, so the network predicts a residual to the log-likelihoods.
        return logits if self.sizes.patch == 1 else logits + compute_log_likelihoods(self.schedule, z, t)


class Transformer(NetworkDenoiser):
    """A transformer Denoiser of one-hot symbol sequences, with randomly initialized weights.

    It maps `z` of shape (batch, length, n_symbols) to logits of the same shape, under `Schedule.linear()`.

    Args:
        architecture: The dimensions of the network.
        seed: Seed of the weight initialization.
        device: Device of the weights.

    Example:
        >>> from byrote.lab import Architecture, Transformer
        >>> Transformer(Architecture(16, 6, layers=2, width=64, feedforward=128)).shape
        (16, 6)
    """

    network: _Network
    serving = Serving(DEFAULT_SAMPLER_STEPS)

    def __init__(self, architecture: Architecture, seed: int = 0, device: torch.device | str = "cpu") -> None:
        schedule = Schedule.linear()
        with use_seed(seed):
            network = _Network(architecture, schedule).to(device)
        super().__init__(network, schedule, (architecture.length, architecture.n_symbols), "logits", device)
        self.architecture = architecture
        # A batch fits in a CPU's cache, or trains in about 8 GB on a GPU.
        self.batch_size = max((2**18 if self.device.type == "cpu" else 2**24) // network.places.numel(), 1)

    def get_sampler_options(self, serving: Serving) -> dict[str, Any]:
        """Return the options with which `sample` generates symbol sequences in `serving.steps` steps."""
        return get_sampler_options(self, serving.steps)

    def to_arrays(self) -> Arrays:
        """Return the contents of a checkpoint: the fields of the architecture and the weights, as NumPy arrays."""
        dimensions = {name: np.array(value) for name, value in asdict(self.architecture).items()}
        return dimensions | {name: weights.cpu().numpy() for name, weights in self.network.state_dict().items()}

    def load_arrays(self, arrays: Arrays) -> None:
        """Load the weights in `arrays` into the network, ignoring any other entries."""
        self.network.load_state_dict({name: torch.from_numpy(arrays[name]) for name in self.network.state_dict()})

    @staticmethod
    def is_checkpoint(path: Path) -> bool:
        """Return whether `path` is a readable Transformer checkpoint."""
        try:
            with safetensors.safe_open(path, "np") as arrays:
                return {"places", "n_symbols"} <= set(arrays.keys())
        except (OSError, safetensors.SafetensorError):
            return False

    @classmethod
    def load(cls, checkpoint: str | Path, device: torch.device | str = "cpu") -> "Transformer":
        """Load a checkpoint that the lab wrote.

        Args:
            checkpoint: Path of a training run's `step-N.safetensors`.
            device: Device of the weights.

        Returns:
            A Transformer with the stored architecture and weights.

        Raises:
            InputError: If the file is missing, truncated or not a Transformer checkpoint.

        Example:
            >>> model = Transformer.load("byrote-lab/run-3f9a1c07be/step-1000.safetensors")  # doctest: +SKIP
        """
        path = Path(checkpoint)
        if not cls.is_checkpoint(path):
            raise InputError(f"{path} is not a whole checkpoint of the lab. Specify a run's step-N.safetensors file.")
        arrays = safetensors.numpy.load_file(path)
        model = cls(Architecture(*(int(arrays[field.name]) for field in fields(Architecture))), device=device)
        model.load_arrays(arrays)
        return model
