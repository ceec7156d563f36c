"""Evaluation of a model during training, without side effects on the training."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def use_eval_mode() -> Iterator[None]:
    """Run every module that this thread calls in eval mode, without gradients.

    Training modes and torch's random state are restored on exit. A forward hook finds the modules, because a Denoiser
    may reference them from any closure.
    """
    switched_modules: list[nn.Module] = []
    thread_id = threading.get_ident()

    def switch_to_eval(module: nn.Module, arguments: object) -> None:
        if module.training and threading.get_ident() == thread_id:
            switched_modules.extend(submodule for submodule in module.modules() if submodule.training)
            module.eval()

    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices),
        nn.modules.module.register_module_forward_pre_hook(switch_to_eval),
    ):
        try:
            yield
        finally:
            for module in switched_modules:
                module.training = True
