"""JSON Lines, and JSON documents."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from arctune.data.column_names import column_key
from arctune.data.limits import MAX_LINE_CHARACTERS, check_width
from arctune.data.readers.nested import examples_of, items_of
from arctune.data.readers.table import Row, Table, plain_cell, take_sample
from arctune.errors import InputError

Parsed = tuple[int, dict[str, Any] | InputError]


def _examples(number: int, item: Any) -> Iterator[Parsed]:
    return ((number, example) for example in examples_of(item))


def _parse_lines(lines: Iterable[tuple[int, str]]) -> Iterator[Parsed]:
    for number, line in lines:
        try:
            if line.strip():
                yield from _examples(number, json.loads(line.strip().rstrip(","), strict=False))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            yield number, InputError(f"this is not one whole JSON object ({reason})")


def _is_document(sample: list[tuple[int, str]]) -> bool:
    """Whether these lines are one JSON value, or its start, and not a value each."""
    lines = [line.strip() for _, line in sample if line.strip()]
    text = "\n".join(lines)
    try:
        end = json.JSONDecoder(strict=False).raw_decode(text)[1]
    except json.JSONDecodeError as error:
        opens = any(line.endswith(("{", "[")) for line in lines[:3])
        return opens or text.startswith("[") or error.pos >= len(text)
    except (ValueError, RecursionError):
        return text.startswith("[")
    return end == len(text) or end > len(lines[0]) or text.startswith("[{")


def _parse_document(lines: Iterable[tuple[int, str]], source: str) -> list[Parsed]:
    parts, size = [], 0
    for _, line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{source} is past the limit of {MAX_LINE_CHARACTERS:,} characters for one JSON "
                "document. Save it as JSON Lines, one object a line, which has no such limit."
            )
    try:
        document = json.loads("".join(parts), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is neither JSON Lines nor JSON: {error}") from None
    items = enumerate(items_of(document, source), 1)
    return [parsed for number, item in items for parsed in _examples(number, item)]


def read_json(lines: Iterator[tuple[int, str]], source: str) -> Table:
    sample = take_sample(lines)
    is_document = _is_document(sample)
    if is_document:
        items = _parse_document(chain(sample, lines), source)
        head, rest = items[:1000], iter(items[1000:])
    else:
        head, rest = list(_parse_lines(sample)), _parse_lines(lines)
    key = lru_cache(maxsize=2**16)(lambda name: column_key(name) or name)
    names: dict[str, str] = {}
    for _, item in head:
        check_width(len(item) - 1 if isinstance(item, dict) else 0, source)
        for name in item if isinstance(item, dict) else ():
            names.setdefault(key(name), name)
    lone_line = len(sample) == 1 and len(head) == 1 and sample[0][1].startswith("{")
    unit = "item" if is_document and not lone_line else "line"
    if not names:
        problem = f", {unit} {head[0][0]}: {head[0][1] or 'it is empty'}" if head else " is empty"
        raise InputError(source + problem)

    def rows(parsed: Iterable[Parsed]) -> Iterator[Row]:
        for number, item in parsed:
            if isinstance(item, InputError):
                yield number, item
            elif cells := {key(name): plain_cell(value) for name, value in item.items()}:
                yield number, [cells.get(name, "") for name in names]

    return Table(
        source=source,
        names=list(names.values()),
        sample=[row for _, row in rows(head) if isinstance(row, list)],
        rows=rows(chain(head, rest)),
        unit=unit,
    )
