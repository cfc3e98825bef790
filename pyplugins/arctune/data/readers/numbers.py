"""Numbers as spreadsheets write them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from arctune.data.labels import shown
from arctune.errors import InputError

_SPELLINGS = {"true": "1", "false": "0"}
_DECORATION = re.compile(r"^\W{1,4}|\W{1,4}$")
_MINUS = {0x2212: "-"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{grouping} '\u2019\xa0\u202f]\d{{3}})+"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return re.compile(rf"[-+\u2212]?{digits}(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class Exact(str):
    """A cell that its file stores as a number, so that no decimal mark is in doubt."""


def is_number(cell: Any) -> bool:
    return isinstance(cell, str) and (
        any(pattern.fullmatch(cell) for pattern in _PATTERNS.values()) or cell.lower() in _SPELLINGS
    )


def meant_as_numbers(cells: Sequence[Any]) -> bool:
    """Whether a column is a feature, so that a cell such as `n/a` or `(3)` in it is an error."""
    some = cells[:: len(cells) // 50 + 1]
    bare = (_DECORATION.sub("", cell) if isinstance(cell, str) else None for cell in some)
    return 5 * sum(map(is_number, bare)) > len(some)


def mostly_numbers(cells: Sequence[Any]) -> bool:
    some = cells[:: len(cells) // 50 + 1]
    return 2 * sum(map(is_number, some)) > len(some)


class NumberReader:
    """Parses cells with one decimal mark for the whole file.

    Cells such as `0,5` and `1.25` settle the mark. While none has, `1,234` is refused, and so is
    `1.234` between semicolons.
    """

    def __init__(self, given: str | None, sample: Iterable[Any], delimiter: str | None) -> None:
        if given not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', not {shown(given)}")
        self._mark = given or next(filter(None, map(self._only_mark, sample)), None)
        self._semicolons = delimiter == ";"

    @staticmethod
    def _only_mark(cell: Any) -> str | None:
        if isinstance(cell, Exact):
            return None
        marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(str(cell))]
        return marks[0] if len(marks) == 1 else None

    def row(self, cells: Sequence[Any], names: Sequence[str]) -> np.ndarray:
        if self._mark == "." or (self._mark is None and not self._semicolons):
            try:
                values = np.array(cells, np.float64)
                if values.ndim == 1 and np.abs(values).max() <= _FLOAT32_MAX:
                    return values
            except (ValueError, TypeError, OverflowError):
                pass
        return np.array([self._cell(cell, name) for cell, name in zip(cells, names, strict=True)])

    def _cell(self, cell: Any, name: str) -> float:
        if isinstance(cell, Exact | float) and abs(float(cell)) <= _FLOAT32_MAX:
            return float(cell)
        text = str(cell)
        text = _SPELLINGS.get(text.lower(), text)
        self._mark = self._mark or self._only_mark(text)
        mark = self._mark or "."
        if not text:
            problem = "is empty"
        elif not _PATTERNS[mark].fullmatch(text):
            problem = f"is {shown(text)}, which is not a finite number"
            if is_number(text):
                problem += f" with the decimal mark {mark!r} of the rest"
        elif self._mark is None and ("," in text or ("." in text and self._semicolons)):
            problem = f"is {shown(text)}, which reads two ways; give --decimal . or --decimal ,"
        else:
            digits = re.sub(rf"[^\deE+\-{mark}]", "", text.translate(_MINUS))
            value = float(digits.replace(",", "."))
            if abs(value) <= _FLOAT32_MAX:
                return value
            problem = f"is {shown(text)}, which is too large for float32"
        raise InputError(f"{shown(name)} {problem}")
