"""Datasets from tables: one pass checks every row and spools the inputs to disk."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data.dataset import Dataset, Kind, TableColumns
from arctune.data.labels import LabelCollector, shown
from arctune.data.limits import CHUNK_BYTES, MAX_ROWS, MAX_TEXT_CHARACTERS, check_width
from arctune.data.options import ReadOptions
from arctune.data.readers.media import MEDIA
from arctune.data.readers.numbers import NumberReader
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


def label_of(cell: Any) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list) and cell:
        raise InputError(f"expected one label, but {shown(cell)} is a list of several labels")
    if isinstance(cell, list | dict) or cell is None:
        raise InputError(f"expected one label, not {shown(cell)}")
    return str(cell)


class _Strings:
    """Collects texts, or the paths of files."""

    def __init__(self, roles: ColumnRoles, folder: Path, options: ReadOptions) -> None:
        self._roles, self._folder, self._decode = roles, folder, options.skip_bad_rows
        self._store, self._named = DiskStrings(), DiskStrings()
        self.add = self._store.append

    def parse(self, cells: Sequence[Any]) -> str:
        cell = cells[self._roles.inputs[0]]
        if self._roles.kind == "text":
            return checked_text(cell, allow_empty=self._roles.label is None)
        name = checked_text(cell, allow_empty=False)
        path = self._folder / name
        if "\\" in name and not path.exists():
            path = self._folder / name.replace("\\", "/")
        self._named.append(str(path))  # also where the row is then skipped
        try:
            MEDIA[self._roles.kind].check(str(path), self._decode)
        except InputError as error:
            raise InputError(f"{shown(name, 200)}: {error}") from None
        return str(path)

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

    def parse(self, cells: Sequence[Any]) -> np.ndarray:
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


def table_dataset(
    table: Table, kind: Kind | None, labelled: bool, options: ReadOptions, features: Sequence[str]
) -> Dataset:
    source, unit, bad = table.source, table.unit, BadRows(options)
    if not table.sample:
        for number, problem in table.rows:
            if isinstance(problem, InputError):
                raise InputError(f"{source}, {unit} {number}: {problem}")
        raise InputError(f"{source} has a header but no rows")
    roles = find_roles(table, kind, labelled, options, features)
    inputs: Any = (
        _Features(roles, table, options)
        if roles.kind == "features"
        else _Strings(roles, Path(source).absolute().parent, options)
    )
    collector, line_numbers = LabelCollector(), array("I")
    for number, cells in table.rows:
        try:
            if isinstance(cells, InputError):
                raise cells
            value = inputs.parse(cells)
            if roles.label is not None:
                collector.add(label_of(cells[roles.label]))
        except InputError as error:
            bad.add(f"{source}, {unit} {number}", error)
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
        notes=(*table.notes, *bad.notes()),
        _count=len(line_numbers),
        _place=lambda row: f"{source}, {unit} {line_numbers[row]}",
        **inputs.finish(),
    )
