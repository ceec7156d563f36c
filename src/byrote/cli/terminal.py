"""Terminal output. Text from the user's files is never interpreted as markup or as a control sequence."""

__lazy_modules__ = ["byrote.runtime", "byrote.runtime.results", "rich"]

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress as rich_progress
from rich.console import Console
from rich.text import Text

from byrote.runtime import process_group
from byrote.runtime.progress import Progress
from byrote.runtime.results import REPORT_NAME

if TYPE_CHECKING:
    from byrote.data.samples import Note

VERDICT_STYLES = {"copying": "red", "biased": "yellow", "inconclusive": "cyan", "no_bias_detected": "green"}


def escape_text(text: str, style: str = "") -> Text:
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style)


def print_line(text: str = "", style: str = "", *, wrap: bool = False) -> None:
    """Print one line. It is wrapped only if `wrap` is true, so that paths can be copied."""
    console = Console()
    if wrap:
        console.print(escape_text(text, style), width=min(console.width, 100))
    else:
        console.print(escape_text(text, style), soft_wrap=True)


def print_notes(notes: "list[Note]") -> None:
    for note in notes:
        suffix = f" and {len(note.names) - 3:,} more" if note.names[3:] else ""
        print_line(f"  {'Note':<18}{note.text}" + (f": {', '.join(note.names[:3])}{suffix}" if note.names else ""))


def print_report_path(directory: os.PathLike[str], suffix: str = "") -> None:
    print_line(f"Report: {Path(directory, REPORT_NAME)}{suffix}")


def print_table(rows: list[list[str]]) -> None:
    """Print `rows` in aligned columns, with the first row as the header. Cells are never truncated."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_line("  ".join(map(str.ljust, row, widths)).rstrip(), "bold" * (row is rows[0]))


def print_error(text: str) -> None:
    Console(stderr=True).print(escape_text("Error: ", "bold red") + escape_text(text), soft_wrap=True)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress callback that shows bars on a terminal, and otherwise prints one line per stage."""
    console = Console(stderr=True, quiet=process_group.get_rank() > 0)
    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
    )
    task_ids: dict[str, rich_progress.TaskID] = {}
    with rich_progress.Progress(
        *columns, rich_progress.TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as display:

        def update_progress(stage: str, done: int, total: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = display.add_task(escape_text(stage).plain)
                if not console.is_terminal:
                    console.print(escape_text(f"{stage} ..."), soft_wrap=True)
            display.update(task_ids[stage], completed=done, total=total, visible=done < total)

        yield update_progress
