"""The examples in a JSON document, however its writer nested them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from arctune.data.column_names import column_key
from arctune.data.labels import listed
from arctune.data.readers import columns
from arctune.data.readers.splits import split_names
from arctune.errors import InputError

# Where the examples are, in order of preference, beside such keys as Rasa's synonyms.
_WRAPPERS = ("rasanludata", "commonexamples", "utterances", "intents", "nlu", "examples", "data")
_EXAMPLES = ("patterns", "examples", "utterances", "texts", "samples", "phrases", "questions")
_COLUMN_NAMES = (*columns.TEXT_NAMES, *columns.IMAGE_NAMES, *columns.VECTOR_NAMES)
_DEEPEST = 4
HOW_TO_SAVE = 'one example a line, such as {"text": "...", "label": "..."}'


def _grouped(item: dict[str, Any]) -> list[Any] | None:
    """The texts of an object that stands for a whole class."""
    lists = {column_key(k): v for k, v in item.items() if isinstance(v, list)}
    # Elsewhere a list under "text" is one text, cut into words.
    keys = (*_EXAMPLES, "text") if "responses" in lists else _EXAMPLES
    texts = next((lists[key] for key in keys if key in lists), None)
    if texts is None or _is_example(item) or not all(isinstance(t, str | dict) for t in texts):
        return None
    return texts


def _is_example(item: dict[str, Any]) -> bool:
    tiers = (*columns.TEXT_NAMES[:2], *columns.IMAGE_NAMES)
    return any(isinstance(v, str) and columns.is_named(k, tiers) for k, v in item.items())


def _labelled(texts: list[Any], label: Any) -> Iterator[dict[str, Any]]:
    for text in texts:
        yield {"text": text.get("text") if isinstance(text, dict) else text, "label": label}


def examples_of(item: Any) -> Iterator[dict[str, Any] | InputError]:
    """The examples in one item: a text, a pair, an object, or a class's texts."""
    if isinstance(item, str):
        yield {"text": item}
    elif isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
        yield {"column 1": item[0], "column 2": item[1]}
    elif not isinstance(item, dict):
        yield InputError('expected an object, such as {"text": "...", "label": "..."}')
    elif (texts := _grouped(item)) is None:
        yield item
    else:
        usual = (*columns.LABEL_NAMES, {"name"})
        keys = (key for tier in usual for key in item if column_key(key) in tier)
        key = next(keys, None)
        yield from [item] if key is None else _labelled(texts, item[key])


def _by_columns(document: dict[str, Any]) -> list[Any] | None:
    """The rows of `{"text": [...], "label": [...]}`, or of the same as pandas writes it."""
    values = list(document.values())
    named = [
        any(columns.is_named(key, tiers) for key in document)
        for tiers in (columns.LABEL_NAMES[:2], _COLUMN_NAMES)
    ]
    if all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        if all(map(str.isdecimal, values[0])):
            return [{key: column[row] for key, column in document.items()} for row in values[0]]
    elif all(isinstance(v, list) and len(v) == len(values[0]) for v in values) and all(named):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _by_classes(document: dict[str, Any]) -> list[Any] | None:
    """The rows of a mapping from each class to its texts."""
    rows: list[Any] = []
    for label, value in document.items():
        texts = _grouped(value) if isinstance(value, dict) else value
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            return None
        rows += _labelled(texts, label)
    return rows


def items_of(document: Any, source: str, depth: int = 0) -> list[Any]:
    """Find the list of items in a whole document."""
    if not isinstance(document, dict) or not document or _is_example(document):
        return document if isinstance(document, list) else [document]
    inner = {key: value for key, value in document.items() if isinstance(value, list | dict)}
    splits = split_names(inner)
    if len(splits) >= max(2, len(inner) / 2):
        raise InputError(
            f"{source} holds the splits {listed(splits)}. Save each as a JSON file of its own, and "
            "give one to --train and another to --eval."
        )
    if len(document) > 1 and (rows := _by_columns(document) or _by_classes(document)):
        return rows
    if any(key not in inner and columns.is_named(key, columns.LABEL_NAMES) for key in document):
        return [document]
    keyed = {column_key(key): value for key, value in inner.items() if value}
    found = [keyed[key] for key in _WRAPPERS if key in keyed][:1] or list(keyed.values())
    if not found or (isinstance(found[0], list) and isinstance(found[0][0], int | float)):
        return [document]  # one row of features
    if len(found) == 1 and depth < _DEEPEST:
        return items_of(found[0], source, depth + 1)
    raise InputError(
        f"{source} is nested JSON, with the keys {listed(list(document))}, in which no list of "
        f"examples was found. Save it as JSON Lines: {HOW_TO_SAVE}."
    )
