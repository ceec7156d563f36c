"""Exports that are imported on first use, so that `import byrote` and `--help` start quickly."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def make_lazy_exports(package: str, modules: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`.

    `modules` maps each name to its module, relative to `package`. A name that equals its module exports the module.
    """

    def get_export(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f".{modules[name]}", package)
        return module if modules[name] == name else getattr(module, name)

    return get_export, lambda: sorted({*vars(import_module(package)), *modules})
