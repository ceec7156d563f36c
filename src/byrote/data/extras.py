"""Import of the optional libraries that read medical formats."""

import importlib
from typing import Any

from byrote.errors import InputError


def import_medical_library(name: str, source: str) -> Any:
    """Import the module `name`, which is needed to read `source`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"{source}: reading it requires {name}. Run: pip install 'byrote[medical]'") from error
