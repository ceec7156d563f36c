"""Rendering of results as self-contained HTML pages and as terminal text."""

from byrote.report.page import render_report

__all__ = ["render_report"]
