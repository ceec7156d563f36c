"""A Griffe extension that renders the doctests in docstrings as code. Markdown would read `>>>` as a quotation."""

import re

import griffe

# From a `>>>` line to the next blank line.
_DOCTEST = re.compile(r"^( *)>>> .*(?:\n *\S.*)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring and "```" not in obj.docstring.value:
            obj.docstring.value = _DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
