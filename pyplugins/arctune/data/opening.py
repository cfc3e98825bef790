"""Choosing the reader for a user's data."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data.dataset import Dataset, Kind, TableColumns
from arctune.data.label_lists import with_single_labels
from arctune.data.labels import shown
from arctune.data.leakage import without_leaks
from arctune.data.members import Member
from arctune.data.options import ReadOptions
from arctune.data.readers import arrays, columns
from arctune.data.readers.delimited import (
    has_known_header,
    read_delimited,
    single_cells,
    within_width,
)
from arctune.data.readers.folders import read_files
from arctune.data.readers.json_lines import read_json
from arctune.data.readers.lines import WINDOWS_1252, find_encoding, numbered_lines
from arctune.data.readers.media import MEDIA, kind_of_file
from arctune.data.readers.nested import HOW_TO_SAVE
from arctune.data.readers.npy import open_npy
from arctune.data.readers.table import Table, take_sample
from arctune.data.readers.tabular import checked_text, table_dataset
from arctune.errors import InputError

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_SPREADSHEET = "a spreadsheet; save it as CSV"
_ARCHIVE = "an archive; unpack it first"
_PICKLE = "a pickle, which is never loaded; save the arrays with numpy.savez"
_YAML = f"YAML, which is not read; save it as JSON Lines: {HOW_TO_SAVE}"
_RASA = f"a Rasa file of intents, which is read only as JSON; or save it with {HOW_TO_SAVE}"
_RASA_LINE = re.compile(r"nlu:\s*$|\s*- intent: |## intent:")
_UNREAD_FORMATS = {
    **dict.fromkeys((".yaml", ".yml"), _YAML),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), _SPREADSHEET),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".tar", ".7z"), _ARCHIVE),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth", ".joblib"), _PICKLE),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "a binary table; save it as JSON Lines"),
}
_LOOKALIKE_CLASSES = 100_000


def open_dataset(
    source: Any,
    *,
    kind: Kind | None = None,
    labelled: bool = True,
    options: ReadOptions | None = None,
    like: Dataset | None = None,
) -> Dataset:
    """Open and check a user's data, without holding it in memory.

    Args:
        source: A file or a folder; `(inputs, labels)` or inputs alone, where the inputs are an
            array of features or a list of strings; or a dataset.
        kind: What the inputs must be. By default it is found from the data.
        labelled: False reads the inputs alone, for prediction.
        options: Settles what the file leaves open.
        like: The training data, whose kind, classes and choice of columns this data follows.

    Raises:
        InputError: The data is missing, damaged or ambiguous. The message names the row.
    """
    options = options or ReadOptions()
    if like is not None:
        return open_for_features(source, like.kind, labelled, options, like.columns).like(like)
    data = open_for_features(source, kind, labelled, options, ())
    return data if isinstance(source, Dataset) else without_leaks(data, options)


def open_for_features(
    source: Any, kind: Kind | None, labelled: bool, options: ReadOptions, features: Sequence[str]
) -> Dataset:
    """As `open_dataset`, but for a trained model: no column is judged to be an id or a copy.

    In a table that has all of `features`, they alone are the inputs.
    """
    if isinstance(source, Dataset):
        data = source._without_empty_classes()._with_columns(features)
    elif isinstance(source, str | PathLike):
        try:
            path = Path(source).expanduser()
            data = _read_path(path, kind, labelled, options, features)._reading(path)
        except OSError as error:
            raise InputError(f"cannot read {error.filename or source}: {error.strerror}") from error
        data = data if path.is_dir() else with_single_labels(data, options)
        data = replace(data, notes=(*data.notes, *_label_notes(data)))
    else:
        data = with_single_labels(_from_memory(source, kind, labelled, options), options)
    if kind not in (None, data.kind):
        raise InputError(f"{data.source} holds {data.kind}, but the model takes {kind}")
    if labelled and data.labels is None:
        raise InputError(f"{data.source} has no labels")
    return data


def _read_path(
    path: Path, kind: Kind | None, labelled: bool, options: ReadOptions, features: Sequence[str]
) -> Dataset:
    suffix = path.suffix.lower()
    if path.is_dir():
        return read_files(path, kind, labelled, options)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device; save the data to a file first")
    with path.open("rb") as file:
        start = file.read(len(_NPY))
    if not start:
        raise InputError(f"{path} is empty")
    if suffix in _UNREAD_FORMATS:
        raise InputError(f"{path} is {_UNREAD_FORMATS[suffix]}")
    if kind_of_file(path.name):
        return read_files(path, kind, labelled, options)
    if start != _NPY and suffix in (".npz", ".npy") and start.startswith(_ZIP):
        return arrays.read_npz(path, labelled, options)
    if start == _NPY or suffix in (".npz", ".npy"):
        data = arrays.features_dataset(open_npy(path, features=True), str(path))
        return _with_labels_file(data, path, options) if labelled else data
    if options.labels_file is not None and labelled:
        data = _read_path(path, kind, False, options, features)
        return _with_labels_file(data, path, options)

    encoding = find_encoding(path, options.encoding)
    lines = numbered_lines(path, encoding, guessed=options.encoding is None)
    lines = within_width(lines, str(path), options)
    sample = take_sample(lines)
    opening = "".join("".join(line[:99] for _, line in sample[:99]).split())[:3]
    lines = chain(sample, lines)
    if labelled and any(_RASA_LINE.match(line) for _, line in sample[:5]):
        raise InputError(f"{path} is {_RASA}")
    if suffix in (".jsonl", ".ndjson", ".json") or opening.startswith(('{"', '[{"')):
        table = read_json(lines, str(path))
    elif suffix == ".txt" and not labelled and kind != "features" and _is_plain(sample, options):
        table = _one_column(lines, str(path), "path" if kind in MEDIA else "text")
    else:
        table = read_delimited(lines, str(path), options)
    if encoding == WINDOWS_1252 and options.encoding is None:
        table.notes.append(f"{path} is not UTF-8; read it as Windows-1252 (see --encoding).")
    return table_dataset(table, kind, labelled, options, features)


def _is_plain(sample: list[tuple[int, str]], options: ReadOptions) -> bool:
    """Whether each line is one input. Excel also gives its tables the suffix .txt."""
    return not (options.input_column or options.delimiter or has_known_header(sample, options))


def _one_column(lines: Iterator[tuple[int, str]], source: str, name: str) -> Table:
    filled = ((number, line.strip()) for number, line in lines if line.strip())
    sample = take_sample(filled)
    if not sample:
        raise InputError(f"{source} is empty")
    rows = ((number, [line]) for number, line in chain(sample, filled))
    return Table(source, [name], [[line] for _, line in sample], rows)


def _with_labels_file(data: Dataset, path: Path, options: ReadOptions) -> Dataset:
    """Label the data of `path`, which has no labels, from the file named or found beside it."""
    if options.labels_file is not None:
        file = Path(options.labels_file).expanduser()
    else:
        names = [f"{path.stem}_labels.npy", f"{path.stem}_labels.txt"]
        parts = path.stem.split("_")
        for inputs, labels in (("x", "y"), ("X", "y"), ("X", "Y"), ("features", "labels")):
            if inputs in parts:
                names.append("_".join(labels if p == inputs else p for p in parts) + ".npy")
        file = next((f for f in map(path.with_name, names) if f.is_file()), path)
        if file == path:
            raise InputError(
                f"{path} has no labels. Save them beside it as {names[0]} or {names[1]}, "
                "or name their file with --labels-file."
            )
    return arrays.with_labels(data, _read_labels(file, options))._reading(file)


def _read_labels(file: Path, options: ReadOptions) -> arrays.Array:
    """Read an `.npy`, or text with one label a line."""
    if file.suffix.lower() == ".npy":
        return open_npy(file)
    encoding = find_encoding(file, options.encoding)
    names = list(single_cells(numbered_lines(file, encoding, guessed=options.encoding is None)))
    if names and columns.is_named(names[0], columns.LABEL_NAMES) and names.count(names[0]) == 1:
        del names[0]
    return np.array(names, np.dtypes.StringDType())


def _from_memory(source: Any, kind: Kind | None, labelled: bool, options: ReadOptions) -> Dataset:
    pair = isinstance(source, tuple) and len(source) == 2
    x, y = source if pair and not isinstance(source[0], str | PathLike) else (source, None)
    x = list(x) if isinstance(x, Iterator) else x
    y = list(y) if isinstance(y, Iterator) else y
    place = arrays.index_place("the data")
    first = None if hasattr(x, "columns") or not np.iterable(x) else next(iter(x), None)
    if isinstance(first, str | PathLike):
        strings: list[str] = []
        for row, item in enumerate(x):
            try:
                if isinstance(item, Member):
                    strings.append(item)
                    continue
                item = str(item).strip() if isinstance(item, str | PathLike) else item
                strings.append(checked_text(item, allow_empty=not labelled))
            except InputError as error:
                raise InputError(f"{place(row)}: {error}") from None
        if kind not in MEDIA:
            are_files = isinstance(first, PathLike | Member)
            kind = (kind_of_file(strings[0]) or "images") if are_files else "text"
        data = Dataset(
            source="the data",
            kind=kind,
            _files=(strings,) if kind in MEDIA else (),
            _count=len(strings),
            _read=lambda rows: [strings[row] for row in rows.tolist()],
            _place=place,
        )
    else:
        data = arrays.features_dataset(arrays.as_array(x, "x"), "the data")
        names = tuple(getattr(x, "columns", ()))
        if names and all(isinstance(name, str) for name in names):
            ignored = {columns.named_column(names, n, "the data") for n in options.ignore_columns}
            table = TableColumns(names, range(len(names)), str(getattr(y, "name", None) or ""))
            data = replace(data, columns=names, _table=table)
            if ignored:
                data = data._taking([i for i in table.positions if i not in ignored])
    return arrays.with_labels(data, arrays.as_array(y, "y")) if labelled and y is not None else data


def _label_notes(data: Dataset) -> list[str]:
    if len(data) >= 20 and len(data.classes) > 0.9 * len(data):
        return [f"{data.source}: nearly every row has its own class. Are these the labels?"]
    spellings: dict[str, str] = {}
    for name in data.classes[:_LOOKALIKE_CLASSES]:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".").replace("_", " ")
        other = spellings.setdefault(key, name)
        if other != name:
            pair = f"{shown(other)} and {shown(name)}"
            return [f"{data.source}: classes that look alike are kept apart: {pair}."]
    return []
