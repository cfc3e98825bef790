"""Keeping users' text from being taken as commands by a terminal, a browser or a spreadsheet."""

from __future__ import annotations

import html
import re

# Control characters, line separators, changes of writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile("[\t\r]|\\s*[-=+@\uff0b\uff0d\uff1d\uff20]")
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def printable(text: object) -> str:
    """Spell out the characters that would move the cursor or reorder what follows."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def html_text(text: object) -> str:
    return html.escape(printable(text))


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text
