"""Display of results in notebooks."""

import html

from jinja2 import TemplateNotFound

from byrote.report.page import render_report
from byrote.runtime.results import RunIdentity


def render_iframe(result: RunIdentity) -> str | None:
    """Embed the report in a sandboxed iframe, which isolates its styles and its script.

    Return None if `result` has no template.
    """
    try:
        page = render_report(result)
    except TemplateNotFound:
        return None
    style = "width: 100%; height: 720px; border: 1px solid #dde1e7; resize: vertical"
    # Without allow-same-origin, the script cannot access the notebook.
    attributes = f'title="byrote {result.command}" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'
