"""The names of a head's classes, in the order of its centres."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from arctune.data.labels import clean_name, listed
from arctune.data.readers.lines import find_encoding, numbered_lines
from arctune.errors import InputError


def class_names(given: str | PathLike[str] | Iterable[Any]) -> list[str]:
    """From a list, a mapping between names and numbers, a file of either, or a folder."""
    source = "classes"
    entries: Any = given
    if isinstance(given, str | PathLike):
        path = Path(given).expanduser()
        source, entries = str(path), _read(path)
    entries = _by_number(entries, source) if isinstance(entries, Mapping) else list(entries)
    if any(isinstance(entry, list | dict) or entry is None for entry in entries):
        raise InputError(f"{source} must hold one name for each class.")
    names = [clean_name(str(entry)) for entry in entries]
    if "" in names:
        raise InputError(f"{source} has no name for class {names.index('')}, counting from 0.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} names {listed(repeated)} more than once.")
    return names


def _read(path: Path) -> Any:
    if path.is_dir():  # as torchvision's ImageFolder numbers them: "10" comes before "2"
        return sorted(entry.name for entry in path.iterdir() if entry.is_dir())
    if not path.exists():
        raise InputError(f"There is no file or folder {path} to name the classes.")
    with path.open("rb") as file:
        lines = numbered_lines(file, str(path), find_encoding(file, None))
        text = "".join(line for _, line in lines).strip()
    if not text:
        raise InputError(f"{path} is empty, so it names no classes.")
    if path.suffix.lower() in (".csv", ".tsv"):
        return _only_column(text, path)
    if path.suffix.lower() != ".json":
        return text.split("\n")
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    return entries if isinstance(entries, list | dict) else [None]


def _only_column(text: str, path: Path) -> list[str]:
    rows = csv.reader(io.StringIO(text), delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    names = []
    try:
        for row in rows:
            if any(row[1:]):
                raise InputError(
                    f"{path}, line {rows.line_num} has several columns. Keep only the names, with "
                    "no header. In a .txt file, each whole line is one name."
                )
            names.append(row[0] if row else "")
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}") from error
    return names


def _by_number(mapping: Mapping[Any, Any], source: str) -> list[Any]:
    """Either way round: torchvision's class_to_idx, or Hugging Face's id2label."""
    numbers = range(len(mapping))
    if {value for value in mapping.values() if isinstance(value, int)} == set(numbers):
        return sorted(mapping, key=mapping.__getitem__)
    names = {str(key): value for key, value in mapping.items()}
    if names.keys() != set(map(str, numbers)):
        raise InputError(
            f"{source} must pair each number from 0 to {len(mapping) - 1} with a name."
        )
    return [names[str(number)] for number in numbers]
