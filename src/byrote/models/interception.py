"""Running a pipeline's own `__call__` on a shallow copy whose methods are intercepted. The original is not modified."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


class InterruptError(Exception):
    """Ends a pipeline's call early, and carries the value to return in place of its output."""


def copy_pipeline(pipeline: Any, **attributes: Any) -> Any:
    """Shallow-copy `pipeline` with `attributes` replaced. `setattr` is avoided, since it rewrites the configuration."""
    shallow_copy = copy.copy(pipeline)
    vars(shallow_copy).update(attributes)
    return shallow_copy


def intercept_method(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Replace a method of `owner` by `handler(original, ...)`. The signature is kept, since pipelines inspect it."""
    original = getattr(owner, name)
    vars(owner)[name] = functools.wraps(original)(lambda *args, **kwargs: handler(original, *args, **kwargs))


def raise_first_argument(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> None:
    raise InterruptError(value)


def call_until_interrupted(pipeline: Any, arguments: dict[str, Any]) -> Any:
    """Call a copy of a pipeline, and return the value of its InterruptError, or else its first output."""
    # The original of maybe_free_model_hooks would replace the offload hooks, which the copy shares.
    vars(pipeline).update(_progress_bar_config={"disable": True}, maybe_free_model_hooks=lambda: None)
    try:
        return pipeline(**arguments)[0]
    except InterruptError as interrupt:
        return interrupt.args[0]
    finally:
        for component in pipeline.components.values():
            _reset_step_cache(component)


def offload_components(pipeline: Any) -> None:
    """Under `enable_model_cpu_offload`, move all components to the host, as the end of a pipeline's call does.

    A component's hook only offloads its predecessor, so any other order of calls would fill the GPU.
    """
    for hook in vars(pipeline).get("_all_hooks") or ():
        hook.offload()


@contextmanager
def bypass_step_cache(network: Any) -> Iterator[None]:
    """Make one call of `network` exact, although a cache such as FirstBlockCache reuses work between calls."""
    with network.cache_context("cond") if getattr(network, "is_cache_enabled", False) else nullcontext():
        try:
            yield
        finally:
            _reset_step_cache(network)


def _reset_step_cache(component: Any) -> None:
    if isinstance(component, torch.nn.Module) and getattr(component, "is_cache_enabled", False):
        component._reset_stateful_cache()  # type: ignore[operator]
