"""JSON Lines, and JSON files that hold a list of objects."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from arctune.data.limits import MAX_LINE_CHARACTERS
from arctune.data.readers.columns import column_key
from arctune.data.readers.table import Row, Table, take_sample
from arctune.errors import InputError

Parsed = tuple[int, dict[str, Any] | InputError]


def _as_object(value: Any) -> dict[str, Any] | InputError:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, dict):
        return value
    return InputError('expected an object, such as {"text": "...", "label": "..."}')


def _parse_lines(lines: Iterable[tuple[int, str]]) -> Iterator[Parsed]:
    for number, line in lines:
        try:
            if line.strip():
                yield number, _as_object(json.loads(line.strip().rstrip(","), strict=False))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            yield number, InputError(f"this is not one whole JSON object ({reason})")


def _parse_list(lines: Iterable[tuple[int, str]], source: str) -> list[Parsed]:
    parts, size = [], 0
    for _, line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{source} is past the limit of {MAX_LINE_CHARACTERS:,} characters for one JSON "
                "list. Save it as JSON Lines, one object a line, which has no such limit."
            )
    try:
        items = json.loads("".join(parts), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is neither JSON Lines nor a JSON list: {error}") from None
    return [(number, _as_object(item)) for number, item in enumerate(items, 1)]


def _cell(value: Any) -> Any:
    if value is None or value != value:  # pandas writes a missing value as null or NaN
        return ""
    return value if isinstance(value, list | dict) else str(value).replace("\0", "").strip()


def read_json(lines: Iterator[tuple[int, str]], source: str) -> Table:
    sample = take_sample(lines)
    is_list = "".join(line for _, line in sample).lstrip().startswith("[")
    if is_list:
        items = _parse_list(chain(sample, lines), source)
        head, rest = items[:1000], iter(items[1000:])
    else:
        head, rest = list(_parse_lines(sample)), _parse_lines(lines)
    key = lru_cache(maxsize=2**16)(lambda name: column_key(name) or name)
    names: dict[str, str] = {}
    for _, item in head:
        for name in item if isinstance(item, dict) else ():
            names.setdefault(key(name), name)
    unit = "item" if is_list else "line"
    if not names:
        problem = f", {unit} {head[0][0]}: {head[0][1] or 'it is empty'}" if head else " is empty"
        raise InputError(source + problem)

    def rows(parsed: Iterable[Parsed]) -> Iterator[Row]:
        for number, item in parsed:
            if isinstance(item, InputError):
                yield number, item
            elif cells := {key(name): _cell(value) for name, value in item.items()}:
                yield number, [cells.get(name, "") for name in names]

    return Table(
        source=source,
        names=list(names.values()),
        sample=[row for _, row in rows(head) if isinstance(row, list)],
        rows=rows(chain(head, rest)),
        unit=unit,
    )
