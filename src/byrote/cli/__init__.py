"""The command line. Each command parses its arguments, calls the lazily imported API, and prints the result."""

import atexit
import gc
import sys
import warnings
from typing import Annotated

import typer

from byrote.cli.audit import audit
from byrote.cli.dedup import dedup
from byrote.cli.demo import demo
from byrote.cli.filter import filter_samples
from byrote.cli.generate import generate
from byrote.cli.lab import lab
from byrote.cli.launch import join_launcher
from byrote.cli.mitigate import mitigate
from byrote.cli.scan import scan
from byrote.cli.split import split
from byrote.cli.sweep import sweep
from byrote.cli.terminal import print_error
from byrote.cli.track import track
from byrote.errors import InputError
from byrote.version import __version__

# Rich's help formatter shows a flag as if it took a value, and is twice as slow.
app = typer.Typer(add_completion=True, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(audit)
app.command("filter")(filter_samples)
app.command()(dedup)
app.command()(split)
app.command()(sweep)
app.command()(generate)
app.command()(scan)
app.command()(track)
app.command()(mitigate)
app.command()(demo)
app.add_typer(lab, name="lab")


def _print_version(context: typer.Context, is_requested: bool) -> None:
    if is_requested and not context.resilient_parsing:  # shell completion parses the options too
        typer.echo(f"byrote {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Detect whether a diffusion model memorized its training data."""


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would report each uncollected object as a leak
        gc.freeze()


def main() -> None:
    """Run the command line. Exit with status 0 on success, 1 for `--fail-on`, and 2 for invalid input or a fault."""
    # Importing diffusers creates millions of long-lived objects. Scanning them for cycles costs over a second.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow warns at half of its hard limit
    is_rank_zero = True
    exit_status = None
    try:
        with join_launcher() as is_rank_zero:
            try:
                app(prog_name="byrote")
            except SystemExit as system_exit:
                exit_status = system_exit.code
    except InputError as error:
        if is_rank_zero:  # every rank has received the error
            print_error(str(error))
        exit_status = 2
    except MemoryError:
        print_error("The memory ran out. Pass less data, or a lower --batch-size.")
        exit_status = 2
    except OSError as error:  # from a library's own files, such as its cache
        print_error(f"{error}. Check the free disk space and the permissions, and run the command again.")
        exit_status = 2
    sys.exit(exit_status)
