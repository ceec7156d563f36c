"""Parsing of detector names, and the detector settings that a calibration stores."""

from dataclasses import asdict, is_dataclass
from typing import Any

from torch import Tensor

from byrote.errors import InputError
from byrote.geometry.detectors import DEFAULT_DETECTOR, DETECTORS, Detector
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.plugins import import_function, is_function_reference


def find_detector(detector: Detector | str | None) -> Detector:
    """Resolve a callable, `name`, `name,setting=value,...` or `module:function`. None selects the default."""
    if callable(detector):
        return detector
    if detector and is_function_reference(detector):
        with import_function(detector) as imported:
            return imported() if isinstance(imported, type) else imported
    name, *assignments = (part.strip() for part in (detector or DEFAULT_DETECTOR).lower().split(","))
    if name not in DETECTORS:
        raise InputError(f"There is no detector {name!r}. Use one of {', '.join(DETECTORS)}, or module:function.")
    defaults = asdict(DETECTORS[name]())
    try:
        settings = (map(str.strip, assignment.split("=")) for assignment in assignments)
        return DETECTORS[name](
            **{key: (float if defaults[key] is None else type(defaults[key]))(value) for key, value in settings}
        )
    except (KeyError, ValueError) as error:
        example = ",".join(f"{key}={value}" for key, value in defaults.items() if value is not None)
        raise InputError(f"The detector {detector!r} has an invalid setting. Use the form {name},{example}.") from error


def describe_detector(detector: Any) -> dict[str, Any]:
    """Return the name and settings of `detector`, as a calibration stores them."""
    definition = detector if hasattr(detector, "__qualname__") else type(detector)
    if definition in DETECTORS.values():
        name = definition.__name__.lower()
    else:
        name = f"{definition.__module__}:{definition.__qualname__}"
    settings = asdict(detector) if is_dataclass(detector) and not isinstance(detector, type) else {}
    record = {
        "detector": name,
        "detector_settings": {key: _serialize_setting(value) for key, value in settings.items()},
    }
    return record | ({"detector_revision": 2} if get_revision(detector) else {})


def get_revision(detector: Any) -> str:
    """Describe how a built-in detector changed since byrote 0.1, or return "" if it did not."""
    return detector.get_revision() if hasattr(detector, "get_revision") else ""


def rebuild_detector(record: dict[str, Any]) -> Detector | str:
    """Rebuild a detector from its stored settings, regardless of the current defaults.

    Only built-in detectors are rebuilt, so that a stored file never causes a user's module to be imported.
    """
    if record["detector"] not in DETECTORS:
        raise InputError(f"The calibration is for the custom detector {record['detector']}. Pass it as --detector.")
    return DETECTORS[record["detector"]](**record["detector_settings"])


def _serialize_setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return hash_bytes(value.detach().float().cpu().numpy().tobytes())
    return value if isinstance(value, str | int | float | None) else type(value).__name__
