"""Lazily opened checkpoints, and the errors that make one unusable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from byrote.errors import InputError, OutputError, UnusableCheckpointError

if TYPE_CHECKING:  # a sweep of sample files needs no torch
    from torch import Tensor


@dataclass(frozen=True)
class LazyCheckpoint:
    """A checkpoint that has not been opened. `open` returns its Denoiser, or its samples."""

    step: int
    name: str
    content_hash: str
    open: Callable[[], Any]
    has_user_code: bool = False  # user code can change without a change to `content_hash`


def require_finite[Values: (np.ndarray, "Tensor")](values: Values) -> Values:
    if not (abs(values) < 1e18).all():
        raise UnusableCheckpointError("it outputs NaN or extremely large values, so training may have diverged.")
    return values


@contextmanager
def translate_checkpoint_errors() -> Iterator[None]:
    """Convert an `InputError` from one checkpoint's samples or model into an error that does not stop the sweep."""
    try:
        yield
    except (OutputError, UnusableCheckpointError):
        raise
    except InputError as error:
        raise UnusableCheckpointError(str(error)) from error
