"""Datasets from tables: one pass checks every row and spools the inputs to disk."""

from __future__ import annotations

import os
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data.column_names import column_order
from arctune.data.dataset import Dataset, Kind, TableColumns
from arctune.data.labels import LabelCollector, listed, shown
from arctune.data.limits import CHUNK_BYTES, MAX_ROWS, MAX_TEXT_CHARACTERS, check_width
from arctune.data.members import FileRows, Member
from arctune.data.options import ReadOptions
from arctune.data.readers.archives import Entry, as_row
from arctune.data.readers.media import MEDIA, Embedded
from arctune.data.readers.numbers import NumberReader
from arctune.data.readers.one_hot import marked_class
from arctune.data.readers.roles import ColumnRoles, find_roles, vector_items
from arctune.data.readers.table import BadRows, Table
from arctune.data.storage import DiskArray, DiskStrings
from arctune.errors import InputError


def checked_text(cell: Any, allow_empty: bool) -> str:
    if not isinstance(cell, str):
        raise InputError(f"expected text, not {shown(cell)}")
    if len(cell) > MAX_TEXT_CHARACTERS:
        raise InputError(f"the text is past the limit of {MAX_TEXT_CHARACTERS:,} characters")
    if not cell and not allow_empty:
        raise InputError("the text is empty")
    # JSON can spell half of a surrogate pair, which no tokenizer accepts.
    return cell if cell.isascii() else cell.encode("utf-8", "replace").decode().replace("\xa0", " ")


def _is_typed(cell: Any) -> bool:
    return type(cell) in (int, float)


def _exists(entry: Entry) -> bool:
    """`Path.exists` raises for a name that is too long."""
    return os.path.exists(entry) if isinstance(entry, Path) else entry.exists()  # noqa: PTH110


def label_of(cell: Any) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, InputError):
        raise cell
    if isinstance(cell, list) and cell:
        raise InputError(f"expected one label, but {shown(cell)} is a list of several labels")
    if isinstance(cell, list | dict | Embedded) or cell is None:
        raise InputError(f"expected one label, not {shown(cell)}")
    return str(cell)


class _Texts:
    """Collects texts."""

    def __init__(self, roles: ColumnRoles, labelled: bool) -> None:
        self._column, self._labelled = roles.inputs[0], labelled
        self._store = DiskStrings()
        self.add = self._store.append

    def parse(self, cells: Sequence[Any], table: Table, number: int) -> str:
        cell = cells[self._column]
        return checked_text(str(cell) if _is_typed(cell) else cell, allow_empty=not self._labelled)

    def finish(self) -> dict[str, Any]:
        self._store.flush()
        return {"_read": self._store.__getitem__}


class _Files:
    """Collects the files that cells name or hold."""

    def __init__(self, roles: ColumnRoles, options: ReadOptions) -> None:
        self._column, self._check = roles.inputs[0], MEDIA[roles.kind].check
        self._decode = options.skip_bad_rows
        self._store, self._named = FileRows(), DiskStrings()
        self.add = self._store.append

    def parse(self, cells: Sequence[Any], table: Table, number: int) -> str:
        cell = cells[self._column]
        if isinstance(cell, Embedded):
            name = table.place(number) + f" ({cell.name})" * bool(cell.name)
            self._check(row := Member.of(name, lambda: cell.content), self._decode)
            return row
        if cell == "":
            raise InputError("the cell of the file is empty")
        name = checked_text(cell, allow_empty=False)
        paths = (folder / n for folder in table.folders for n in (name, name.replace("\\", "/")))
        path = next(filter(_exists, paths), table.folders[0] / name)
        self._named.append(str(path))  # also where the row is then skipped
        try:
            self._check(file := as_row(path), self._decode)
        except InputError as error:
            raise type(error)(f"{shown(name, 200)}: {error}") from None
        return file

    def finish(self) -> dict[str, Any]:
        self._store.flush()
        self._named.flush()
        return {"_read": self._store.__getitem__, "_files": (self._named,)}


class _Features:
    """Collects rows of numbers."""

    def __init__(self, roles: ColumnRoles, table: Table, options: ReadOptions) -> None:
        self._roles = roles
        self._names = [table.names[i] for i in roles.inputs]
        self._columns = tuple(self._names) if table.has_header and not roles.packed else ()
        sample = (row[i] for row in table.sample for i in roles.inputs)
        if roles.packed:
            lengths = [len(vector_items(cell) or ()) for cell in table.column(roles.inputs[0])]
            width = max(set(lengths), key=lengths.count)
            check_width(width, table.source)
            self._names = [f"{self._names[0]}[{i}]" for i in range(width)]
        check_width(len(self._names), table.source)
        label = table.names[roles.label] if roles.label is not None and table.has_header else ""
        self._table = None if roles.packed else TableColumns(table.names, roles.inputs, label)
        decimal = "." if roles.packed else options.decimal
        self._numbers = NumberReader(decimal, sample, table.delimiter)
        self._store = DiskArray(np.float32, (len(self._names),))
        self._pending: list[np.ndarray] = []

    def parse(self, cells: Sequence[Any], table: Table, number: int) -> np.ndarray:
        values = [cells[i] for i in self._roles.inputs]
        if self._roles.packed:
            values = vector_items(values[0]) or []
            if "..." in values:
                raise InputError("the vector was cut to '...' when it was printed; save it whole")
            if len(values) != len(self._names):
                raise InputError(f"there are {len(values)} features, not {len(self._names)}")
        return self._numbers.row(values, self._names)

    def add(self, row: np.ndarray) -> None:
        self._pending.append(row)
        if len(self._pending) * (row.nbytes + 128) > CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._store.append(self._pending)
        self._pending = []

    def finish(self) -> dict[str, Any]:
        self._flush()
        store = self._store
        return {
            "_read": store.__getitem__,
            "row_shape": store.row_shape,
            "columns": self._columns,
            "_table": self._table,
        }


def _with_rows(tables: Iterator[Table]) -> Table:
    """The first table that has a usable row. A shard may well be empty."""
    for table in tables:
        if table.sample:
            return table
        for number, problem in table.rows:
            if isinstance(problem, InputError):
                raise InputError(f"{table.place(number)}: {problem}")
    raise InputError(f"{table.source} has a header but no rows")


def _order(table: Table, first: Table) -> list[int] | None:
    """Where a later shard has the first one's columns."""
    if sorted(table.names) != sorted(first.names):
        raise InputError(
            f"{table.source} has the columns {listed(table.names)}, but {first.source} has "
            f"{listed(first.names)}; give one table, or a folder of one table's shards"
        )
    return column_order(list(table.names), list(first.names), table.source)


def table_dataset(
    tables: Iterator[Table],
    kind: Kind | None,
    labelled: bool,
    options: ReadOptions,
    features: Sequence[str],
) -> Dataset:
    """Read one table, or its shards in turn."""
    first, bad = _with_rows(tables), BadRows(options)
    source, unit = first.source, first.unit
    roles = find_roles(first, kind, labelled, options, features)
    inputs: Any
    if roles.kind == "features":
        inputs = _Features(roles, first, options)
    else:
        inputs = _Texts(roles, labelled) if roles.kind == "text" else _Files(roles, options)
    collector, line_numbers = LabelCollector(), array("I")
    sources, starts, notes = [], [], []
    for table in chain([first], tables):
        order = _order(table, first)
        sources.append(table.source)
        starts.append(len(line_numbers))
        notes += table.notes
        for number, cells in table.rows:
            try:
                if isinstance(cells, InputError):
                    raise cells
                cells = cells if order is None else [cells[i] for i in order]
                value = inputs.parse(cells, table, number)
                if roles.class_columns:
                    collector.add(marked_class(cells, first.names, roles.class_columns))
                elif roles.label is not None:
                    collector.add(label_of(cells[roles.label]))
            except InputError as error:
                hinted = table.hint and str(error).endswith("is empty")
                bad.add(
                    table.place(number), InputError(f"{error} ({table.hint})") if hinted else error
                )
                continue
            inputs.add(value)
            line_numbers.append(number)
            if len(line_numbers) > MAX_ROWS:
                raise InputError(f"{source} is past the limit of {MAX_ROWS:,} rows")
    if not line_numbers:
        raise InputError(" ".join([f"{source} has no usable rows.", *bad.notes()]))
    classes, labels = collector.finish()
    return Dataset(
        source=source,
        kind=roles.kind,
        classes=classes,
        labels=labels if labelled else None,
        notes=(*notes, *bad.notes()),
        _count=len(line_numbers),
        _place=lambda row: f"{sources[bisect_right(starts, row) - 1]}, {unit} {line_numbers[row]}",
        **inputs.finish(),
    )
