"""The report as plain text."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Sequence

from arctune.report import sections
from arctune.report.escaping import printable
from arctune.report.results import Results
from arctune.report.sections import Listing, Section

_LINE = 100
_NAME = 44
_CONFUSIONS = _CLASSES = 5
_EXAMPLES = 3


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def _shortened(text: str, most: int) -> str:
    half = most // 2 - 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _LINE,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _lines(section: Section | None, most_rows: int | None = None, name: int = _NAME) -> list[str]:
    if section is None:
        return []
    table = [section.header] * bool(section.header) + list(section.rows[:most_rows])
    cells = [
        [_shortened(printable(c), name) for c in row[:-1]] + [printable(row[-1])] for row in table
    ]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = ["", section.title]
    for row in cells:
        padded = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            space = " " * (width - _width(cell))
            padded.append(cell + space if index < section.text_columns else space + cell)
        lines.append(("  " + "  ".join(padded)).rstrip())
    return lines + _wrapped(section.caption, "  ")


def _examples(listing: Listing | None) -> list[str]:
    if listing is None:
        return []
    shown = listing.examples[:_EXAMPLES]
    lines = ["", f"{listing.title} ({len(shown)} of {listing.count:,})"]
    for row in shown:
        lines += _wrapped(f"{row.place}: {row.label}, {listing.verb} {row.predicted}", "- ")
        if row.text is not None:
            lines.append(f'  "{_shortened(printable(row.text), _LINE - 4)}"')
    return lines


def _bullets(title: str, items: Sequence[str]) -> list[str]:
    return ["", title, *(line for item in items for line in _wrapped(item, "- "))] * bool(items)


def render(report: Results) -> str:
    lines = [
        printable(report.title),
        *_lines(sections.facts_section(report)),
        *_lines(sections.preprocessing_section(report)),
        *_lines(sections.recipe_section(report), name=_LINE - 18),
        *_lines(sections.class_section(report, _CLASSES)),
        *_lines(sections.confusion_section(report), _CONFUSIONS),
        *_examples(sections.mistake_listing(report)),
        *_examples(sections.suspect_listing(report)),
        *_lines(sections.rejection_section(report)),
        *_lines(sections.verification_section(report)),
        *_lines(sections.accuracy_section(report)),
        *_bullets("Notes", report.notes),
        *_bullets("What to try next", report.advice),
    ]
    return "\n".join(lines)
