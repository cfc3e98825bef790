"""Comparing the names of columns."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from arctune.data.labels import clean_name, listed
from arctune.errors import InputError

_WORD = re.compile(r"\d+|[^\W\d_]+")
_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")


def column_key(name: str) -> str:
    """Drop what people vary in a header: case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def name_words(name: str) -> list[str]:
    """The words and numbers of a name, however they are joined: `SampleID2` has three."""
    return _WORD.findall(_HUMP.sub(" ", name).casefold())


def column_order(names: Sequence[str], wanted: Sequence[str], source: str) -> list[int] | None:
    """Where each wanted feature is among `names`; None if position is all there is to go by."""
    if not names or not wanted or names == wanted:
        return None
    missing = list(wanted)
    for key in (clean_name, column_key):
        positions = {key(name): i for i, name in enumerate(names)}
        if len(positions) == len(names):
            missing = [name for name in wanted if key(name) not in positions]
            if not missing:
                return [positions[key(name)] for name in wanted]
    raise InputError(f"{source} lacks feature columns of the training data: {listed(missing)}")
