"""Rendering of the Jinja templates. All text from the user's data is escaped."""

# Importing Matplotlib would delay every audit, whose page has only SVG charts.
__lazy_modules__ = [
    "byrote.report.geometry_figures",
    "byrote.report.lab_figures",
    "byrote.report.prompt_figures",
    "byrote.report.sweep_figure",
]

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from byrote.report import charts, messages, pair_layout, prompt_messages
from byrote.report.geometry_figures import plot_geometry
from byrote.report.lab_figures import plot_lab
from byrote.report.prompt_figures import plot_scan, plot_track
from byrote.report.provenance import collect_provenance
from byrote.report.sweep_figure import plot_sweep
from byrote.runtime.results import RunIdentity


def _read_script() -> dict[str, str]:
    """Read pairs.js, with the hash by which the content security policy allows that script and no other."""
    source = files("byrote.report").joinpath("templates", "pairs.js").read_text(encoding="utf-8")
    return {"source": source, "hash": base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("byrote.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, messages=messages, prompt_messages=prompt_messages, zip=zip)
    environment.globals.update(pair_layout=pair_layout, script=_read_script())
    # Reading a lazily imported name triggers its import, so the lambdas postpone that until a template calls them.
    environment.globals.update(
        plot_geometry=lambda result: plot_geometry(result),
        plot_lab=lambda result: plot_lab(result),
        plot_scan=lambda result: plot_scan(result),
        plot_sweep=lambda result: plot_sweep(result),
        plot_track=lambda result, track: plot_track(result, track),
    )
    environment.filters.update(
        count="{:,}".format,
        percent=lambda fraction, digits=1: f"{fraction:.{digits}%}",
        number=lambda value: f"{value:,.0f}" if value >= 1000 else f"{value:.3g}",
        p_value=lambda p: "< 0.001" if p < 0.001 else f"{p:.3f}",
    )
    return environment


def render_report(result: RunIdentity) -> str:
    """Render `result` as an HTML page that is dated today. A shareable result must already be redacted."""
    template = _get_environment().get_template(f"{result.command}.html")
    return template.render(result=result, provenance=collect_provenance(result))
