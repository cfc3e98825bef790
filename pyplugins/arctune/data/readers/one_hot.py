"""Labels as a column of 0 and 1 for each class, as in Roboflow's `_classes.csv`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from arctune.data.labels import listed, shown
from arctune.errors import InputError

_MARKS = {0.0: False, 1.0: True}
_WORDS = {"false": "0", "true": "1"}
_NO_CLASS = "Unlabeled"  # Roboflow's column for the images that were not labelled


def mark_of(cell: Any) -> bool | None:
    """None for a cell that is neither 0 nor 1."""
    text = str(cell).lower().replace(",", ".") if isinstance(cell, str | int | float) else ""
    try:
        return _MARKS.get(float(_WORDS.get(text, text)))
    except ValueError:
        return None


def marked_class(cells: Sequence[Any], names: Sequence[str], among: Sequence[int]) -> str:
    for index in among:
        if mark_of(cells[index]) is None:
            raise InputError(f"{shown(names[index])} is {shown(cells[index])}, and not 0 or 1")
    marked = [names[i] for i in among if mark_of(cells[i]) and names[i] != _NO_CLASS]
    if len(marked) > 1:
        raise InputError(f"expected one label, but several labels are marked: {listed(marked)}")
    if not marked:
        raise InputError("no class is marked")
    return marked[0]
