"""The provenance section of a report. Except for the date and the renderer's version, it is read from the result."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

from byrote.lab.results import DemoResult, GeometryResult, LabResult, TestbedResult
from byrote.runtime.results import CHECKPOINT_KEY_PREFIX, RunIdentity
from byrote.tasks.audit.results import AuditResult
from byrote.tasks.sweep.results import SweepResult
from byrote.version import __version__


@dataclass(frozen=True)
class InputRecord:
    name: str
    content_hash: str
    source: str = ""  # the path, where the result records one


@dataclass(frozen=True)
class Provenance:
    date: str  # of the rendering, in UTC; result.json omits it so that repeated runs give identical files
    renderer_version: str
    command: str
    settings: dict[str, str]
    inputs: list[InputRecord]


def collect_provenance(result: RunIdentity) -> Provenance:
    return Provenance(
        date=datetime.now(UTC).date().isoformat(),
        renderer_version=__version__,
        command=_get_command(result),
        settings={name: _format_setting(value) for name, value in result.settings.items()},
        inputs=_list_inputs(result),
    )


def _get_command(result: RunIdentity) -> str:
    if isinstance(result, LabResult):
        return f"byrote lab {result.experiment}"
    if isinstance(result, GeometryResult | TestbedResult):
        return f"byrote lab {result.command}"
    return "byrote.Monitor" if result.settings.get("monitor") else f"byrote {result.command}"


def _format_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _list_inputs(result: RunIdentity) -> list[InputRecord]:
    hashes = dict(result.input_hashes)
    sources: dict[str, str] = {}
    if isinstance(result, AuditResult):
        sources = _get_sources(result)
    elif isinstance(result, SweepResult):
        for checkpoint in result.checkpoints:
            # The identity omits the final model and a Monitor's checks, which change as the training continues.
            if checkpoint.content_hash not in result.input_hashes.values():
                hashes[f"{CHECKPOINT_KEY_PREFIX}{checkpoint.name}"] = checkpoint.content_hash
            if checkpoint.audit:
                sources |= _get_sources(checkpoint.audit)
    elif isinstance(result, DemoResult):
        for audited in result.checkpoints:
            for role, content_hash in audited.audit.input_hashes.items():
                hashes[f"{role}:{audited.name}" if role == "generated" else role] = content_hash
    return [InputRecord(name, content_hash, sources.get(name, "")) for name, content_hash in hashes.items()]


def _get_sources(audit: AuditResult) -> dict[str, str]:
    """Map each set's role to its path. A source reads "role (path)", or only "role" for data in memory."""
    roles = ("train", "holdout", "generated") if audit.n_holdout else ("train", "generated")
    return {
        role: source[len(role) + 2 : -1] if source.startswith(f"{role} (") and source.endswith(")") else source
        for role, source in zip(roles, audit.sources, strict=False)
        if source != role
    }
