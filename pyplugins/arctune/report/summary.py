"""A run's results, with the ways to show them."""

from __future__ import annotations

from arctune.report import page, terminal
from arctune.report.results import Results


class Report(Results):
    """Everything that a run found, as text, JSON or a web page. Each may quote the user's data."""

    def to_text(self) -> str:
        return terminal.render(self)

    def to_html(self) -> str:
        """Return one page that has no scripts and loads nothing. It reads the images it shows."""
        return page.render(self)
