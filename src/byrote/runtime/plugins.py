"""Import of user code that is referenced as `module:function`."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from byrote.errors import InputError
from byrote.runtime.hashes import hash_files

_REFERENCE_PATTERN = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")


def is_function_reference(text: str) -> bool:
    return bool(_REFERENCE_PATTERN.fullmatch(text))


def hash_module(function: Any) -> str:
    """Hash the source file that defines `function`, or return an empty string if there is none."""
    source_path = getattr(inspect.getmodule(function), "__file__", None)
    return hash_files([Path(source_path)]) if source_path and Path(source_path).is_file() else ""


@contextmanager
def import_function(reference: str) -> Iterator[Any]:
    """Import `module:function` and yield the function, with the working directory on `sys.path` until exit.

    A console script does not have the working directory on its import path.
    """
    module_name, function_name = reference.split(":")
    sys.path.insert(0, working_directory := str(Path.cwd()))
    try:
        try:
            function = getattr(importlib.import_module(module_name.removesuffix(".py")), function_name)
        except (ModuleNotFoundError, AttributeError) as error:
            raise InputError(f"{reference} cannot be imported ({error}). Run from the module's directory.") from error
        yield function
    finally:
        sys.path.remove(working_directory)
