"""The report as plain text."""

from __future__ import annotations

import textwrap
import unicodedata

from arctune.report import sections
from arctune.report.escaping import printable
from arctune.report.sections import Section
from arctune.report.summary import Report

_LINE = 100
_NAME = 44
_CONFUSIONS = 5


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def _shortened(text: str) -> str:
    half = _NAME // 2 - 2
    return text if len(text) <= _NAME else f"{text[:half]}...{text[-half:]}"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _LINE,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _lines(section: Section, most_rows: int | None = None) -> list[str]:
    table = [section.header] * bool(section.header) + list(section.rows[:most_rows])
    cells = [[_shortened(printable(c)) for c in row[:-1]] + [printable(row[-1])] for row in table]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = ["", section.title]
    for row in cells:
        padded = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            space = " " * (width - _width(cell))
            padded.append(cell + space if index < section.text_columns else space + cell)
        lines.append(("  " + "  ".join(padded)).rstrip())
    return lines + _wrapped(section.caption, "  ")


def render(report: Report) -> str:
    lines = [printable(report.title)]
    for section, most_rows in (
        (sections.facts_section(report), None),
        (sections.confusion_section(report), _CONFUSIONS),
        (sections.rejection_section(report), None),
        (sections.verification_section(report), None),
        (sections.accuracy_section(report), None),
    ):
        if section is not None:
            lines += _lines(section, most_rows)
    if report.notes:
        lines += ["", "Notes", *(line for note in report.notes for line in _wrapped(note, "- "))]
    return "\n".join(lines)
