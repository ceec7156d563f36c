"""Redaction of shareable results: numbers are kept, and text only if it is on the allow-list in this module."""

import re
from dataclasses import fields, is_dataclass, replace
from typing import Any

from byrote.runtime.hashes import hash_text
from byrote.runtime.results import RunIdentity

_ANY = r"(?s:.*)"  # for fields that byrote composes from fixed text and numbers
_CHECKPOINT_NAME = r"step \d+|final|the base model"
_DETECTOR = "[a-z]+"  # excludes a custom detector, which is named module:function
_BUNDLED_PROMPTS = r"byrote's everyday prompts|the testbed's \w+ prompts"

_CLASSES_WITHOUT_TEXT = (
    "Accuracy", "Band", "Bands", "CopiedItem",
    "DemoResult", "GeometryResult", "LabRun", "Loss", "MitigationComparison", "Outcome",
    "Overlap", "Recovery", "Risk", "RunIdentity", "TestbedResult", "TrackedPrompt", "VerbatimMatch",
    "ZeroBoundary",
)  # fmt: skip
# The text fields that are kept, by class name, with the pattern that each must match. Other classes are removed.
_ALLOWED_TEXT: dict[str, dict[str, str]] = {
    "AuditResult": dict.fromkeys(("verdict", "reason", "space", "space_description"), _ANY),
    "Calibration": {"source": _BUNDLED_PROMPTS},
    "Check": dict.fromkeys(("name", "kind", "evidence"), _ANY),
    "Checkpoint": {"name": _CHECKPOINT_NAME}
    | dict.fromkeys(("content_hash", "verdict", "flaw", "standing", "why"), _ANY),
    "DedupResult": {"deduplicated": r"deduplicated(\.\w+)?"},
    "DemoCheckpoint": {"name": "early|late"},
    "FilterResult": {"kept": r"kept(\.\w+)?", "verdict": _ANY, "reason": _ANY},
    "GenerateResult": {"images": "images"},
    "GroupMember": {"kind": _ANY},
    "Histogram": {"measure": _ANY},
    "LabPoint": {"verdict": _ANY},
    "LabResult": {"experiment": _ANY, "axis": _ANY},
    "Matches": {"kind": _ANY},
    "Pair": {"kind": _ANY},
    "MitigatedPrompt": {"status": _ANY, "reason": _ANY, "file": r"embeddings/prompt-\d+\.safetensors"},
    "MitigationResult": {"caveat": _ANY},
    "Note": {"text": _ANY},
    "ScanResult": {"detector": _DETECTOR, "caveat": _ANY},
    "ScoredPrompt": {"confirmation": _ANY},
    "SplitResult": {"train": r"train(\.\w+)?", "holdout": r"holdout(\.\w+)?"},
    "SubjectMetrics": {"prompts": _ANY},
    "SweepResult": {"reason": _ANY, "skipped": rf"({_CHECKPOINT_NAME}): it could not be measured\."},
    "TestbedKind": {"kind": _ANY},
    "TrackResult": {"benign_source": _BUNDLED_PROMPTS, "caveat": _ANY},
    "DetectorEvaluation": {"detector": _ANY},
} | {name: {} for name in _CLASSES_WITHOUT_TEXT}
_PLACEHOLDERS = {"source": "your benign prompts", "benign_source": "your benign prompts", "detector": "your own"}
_IDENTITY_FIELDS = ("command", "byrote_version")
_HASH = r"(hash:)?[0-9a-f]{16,32}"
# Patterns for the values of `settings` and `input_hashes`. Other text is hashed, which still distinguishes two runs.
_ALLOWED_SETTINGS = {
    "space": _ANY,
    "objective": _ANY,
    "dataset": _ANY,
    "dtype": _ANY,
    "scheduler": r"\w+Scheduler",
    "experiment": _ANY,
    "detector": _DETECTOR,
    "centre": "own|free|noise",
}
_ALLOWED_KEY = rf"[a-z_]+|\d+|checkpoint:({_CHECKPOINT_NAME})"
_REMOVED = object()


def redact_result[Result: RunIdentity](result: Result) -> Result:
    """Remove all text and images that derive from the user's data, if `result` is marked as shareable."""
    if not result.is_shareable:
        return result
    redacted = _redact_value(result, None)
    redacted.attach_from(result)
    return redacted


def _redact_value(value: Any, pattern: str | None) -> Any:
    if isinstance(value, bool | int | float | None):
        return value
    if isinstance(value, str):
        return value if pattern and re.fullmatch(pattern, value) else _REMOVED
    if isinstance(value, list | tuple):
        items = [_redact_value(item, pattern) for item in value]
        remaining = [_number_prompt(item, index) for index, item in enumerate(items) if item is not _REMOVED]
        if isinstance(value, list):
            return remaining
        return tuple(remaining) if len(remaining) in (0, len(items)) else _REMOVED
    if isinstance(value, dict):
        return {_redact_text(key, _ALLOWED_KEY): _redact_setting(key, item) for key, item in value.items()}
    if not is_dataclass(value) or (patterns := _ALLOWED_TEXT.get(type(value).__name__)) is None:
        return _REMOVED
    changes = {}
    for field in fields(value):
        item = _redact_value(
            getattr(value, field.name), _ANY if field.name in _IDENTITY_FIELDS else patterns.get(field.name)
        )
        changes[field.name] = _PLACEHOLDERS.get(field.name, "") if item is _REMOVED else item
    return replace(value, **changes)  # type: ignore[type-var]


def _number_prompt(item: Any, index: int) -> Any:
    return replace(item, prompt=f"prompt {index + 1}") if hasattr(item, "prompt") else item


def _redact_text(text: str, pattern: str) -> str:
    return text if re.fullmatch(f"{pattern}|{_HASH}", text) else hash_text(text)


def _redact_setting(key: str, value: Any) -> Any:
    return (
        _redact_text(value, _ALLOWED_SETTINGS.get(key, _HASH)) if isinstance(value, str) else _redact_value(value, None)
    )
