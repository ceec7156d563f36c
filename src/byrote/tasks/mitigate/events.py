"""The record of what a guard did with each request, and its JSON Lines log."""

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from byrote.errors import OutputError

GuardOutcome = Literal["passed", "mitigated", "regenerated", "refused"]


@dataclass(frozen=True, kw_only=True)
class GuardEvent:
    """What a `Guard` did with one request.

    Attributes:
        time: When the request ended, in ISO 8601 and UTC.
        outcome: The last of these that applies: "passed", "mitigated" if a prompt's embedding was changed,
            "regenerated" if an output matched a training image, or "refused" if `MitigationError` was raised.
        prompts: The prompts of the request.
        p_values: Each prompt's p-value before any mitigation.
        statuses: Each prompt's mitigation status, such as "unflagged" or "verified".
        generation_count: Number of calls of the pipeline.
        matched_items: For each discarded output, the training image that it matched.
        reason: The message of the refusal, or "".
    """

    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    outcome: GuardOutcome
    prompts: list[str]
    p_values: list[float]
    statuses: list[str]
    generation_count: int
    matched_items: list[str]
    reason: str


def decide_outcome(is_refused: bool, is_regenerated: bool, is_mitigated: bool) -> GuardOutcome:
    if is_refused:
        return "refused"
    if is_regenerated:
        return "regenerated"
    return "mitigated" if is_mitigated else "passed"


def append_events(path: Path, events: list[GuardEvent]) -> None:
    """Append `events` in one write, so that processes can share `path`. It is reopened, so that it can be rotated."""
    try:
        with path.open("ab", buffering=0) as file:
            file.write("".join(f"{json.dumps(asdict(event))}\n" for event in events).encode())
    except OSError as error:
        raise OutputError(f"The log {path} cannot be written ({error.strerror}). Choose another log.") from error
