"""The fields of result.json that identify a run, common to all results."""

from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from byrote.errors import InputError
from byrote.runtime.atomic import Content
from byrote.version import __version__

FORMAT_VERSION = 1
RESULT_NAME, REPORT_NAME = "result.json", "report.html"
CHECKPOINT_KEY_PREFIX = "checkpoint:"  # of input hashes that may be added or removed as training continues


class KeyAccess:
    """Mapping-style access to a dataclass, as to its JSON: `result["verdict"]` and `"verdict" in result`."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def keys(self) -> KeysView[str]:
        return self.__dataclass_fields__.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Any:
        if key not in self.__dataclass_fields__:
            raise KeyError(key)
        return getattr(self, key)


@dataclass(frozen=True, kw_only=True)
class RunIdentity(KeyAccess):
    command: str
    format_version: int = FORMAT_VERSION
    byrote_version: str = __version__
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    input_hashes: dict[str, str] = field(default_factory=dict)

    @property
    def is_shareable(self) -> bool:
        return bool(self.settings.get("shareable"))

    def is_same_run(self, other: "RunIdentity") -> bool:
        """Return whether `other` has the same command, seed, settings and input hashes.

        Two sweeps of one training run match if they have a checkpoint in common and no common checkpoint differs.
        """
        hashes, other_hashes = self.input_hashes, other.input_hashes
        common_keys, unmatched_keys = hashes.keys() & other_hashes.keys(), hashes.keys() ^ other_hashes.keys()
        only_checkpoints_differ = all(key.startswith(CHECKPOINT_KEY_PREFIX) for key in unmatched_keys) and any(
            key.startswith(CHECKPOINT_KEY_PREFIX) for key in common_keys
        )
        has_same_options = all(getattr(self, key) == getattr(other, key) for key in ("command", "seed", "settings"))
        return (
            has_same_options
            and all(hashes[key] == other_hashes[key] for key in common_keys)
            and (only_checkpoints_differ or not unmatched_keys)
        )

    def list_files(self) -> dict[str, Content]:
        """List the files that this result writes besides result.json and report.html, by relative path."""
        return {}

    def load_files(self, directory: Path) -> None:
        """Load the data that result.json does not contain from the files of `list_files`."""

    def attach_from(self, other: Self) -> None:
        """Copy the state that is not in a field from `other`, of which this result is a modified copy."""

    def _repr_html_(self) -> str | None:
        """Render the result for a notebook."""
        from byrote.report.notebook import render_iframe

        return render_iframe(self)


def mark_shareable[Identity: RunIdentity](identity: Identity, shareable: bool) -> Identity:
    if not shareable:
        return identity
    marked = replace(identity, settings=identity.settings | {"shareable": True})
    marked.attach_from(identity)
    return marked


def check_seed(seed: int) -> int:
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be between 0 and 2^63 - 1, got {seed}.")
    return int(seed)


def read_result_as[Result: RunIdentity](result_type: type[Result], path: Path) -> Result:
    """Read `path`, a result.json or its directory, as `result_type`."""
    path = path / RESULT_NAME if path.is_dir() else path
    try:
        content = path.read_bytes()
        if msgspec.json.decode(content, type=RunIdentity).format_version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later release of byrote. Upgrade to read it.")
        return msgspec.json.decode(content, type=result_type)
    except (OSError, msgspec.DecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read as a byrote result ({cause}). Check the path.") from error
