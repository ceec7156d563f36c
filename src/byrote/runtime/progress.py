"""The callback through which long-running code reports progress without printing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the stage name, the number of completed units and the total number of units."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress update."""
