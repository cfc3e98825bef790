"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from arctune.data import limits
from arctune.data.column_names import column_key
from arctune.data.labels import listed, shown
from arctune.data.options import ReadOptions
from arctune.data.readers import sheet_worker
from arctune.data.readers.archives import Entry, allowance_of, checked_zip, damage_named, unpacked
from arctune.data.readers.delimited import Record, names_columns, table_of
from arctune.data.readers.numbers import Exact
from arctune.data.readers.table import Table, take_rows
from arctune.data.storage import temporary_space
from arctune.errors import InputError, SetupError
from arctune.utils.extras import import_extra

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class _Workbook:
    """The sheets' rows, in a temporary file."""

    def __init__(self, entry: Entry, hidden_too: bool) -> None:
        import_extra("python_calamine", "tables", "Reading spreadsheets")
        self.entry = entry
        with temporary_space():
            self.rows = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.rows.close)
        command = [sys.executable, "-P", sheet_worker.__file__, str(limits.MAX_SHEET_BYTES)]
        with unpacked(entry) as file:
            self.is_uncalculated = self._inspect(file)
            with open(file.fileno(), "rb", buffering=0, closefd=False) as raw:
                raw.seek(0)
            command += ["hidden"] * hidden_too
            done = subprocess.run(command, stdin=file, stdout=self.rows, stderr=subprocess.PIPE)
        said = done.stderr.decode(errors="replace").strip()
        reason = said.rpartition("\n")[2]
        if done.returncode < 0 or re.search("MemoryError|capacity overflow|limit exceeded", said):
            raise InputError(
                f"{entry} is past the limit of cells, or of {limits.MAX_SHEET_BYTES:,} bytes of "
                "memory, for a workbook. Delete cells far from the table, or save it as CSV."
            )
        if reason.startswith("OSError"):
            raise SetupError(f"cannot write a temporary file in {tempfile.gettempdir()}: {reason}")
        if done.returncode:
            cause = f" ({reason})" if done.returncode == sheet_worker.DAMAGED else ""
            raise InputError(
                f"{entry} is damaged, has a password or is no workbook{cause}; save it again, as "
                ".xlsx or CSV"
            )

    def _inspect(self, file: IO[bytes]) -> bool:
        """Bound what it unpacks to, and say whether a library left formulas to be calculated."""
        if not zipfile.is_zipfile(file):
            return False
        with damage_named(self.entry):
            archive = checked_zip(file, self.entry, allowance_of(self.entry), "cp437")

            def has(pattern: str, text: bytes) -> bool:
                names = (name for name in archive.namelist() if re.fullmatch(pattern, name))
                return any(text in archive.open(name).read(2**16) for name in names)

            asked = has("xl/workbook.xml", b'fullCalcOnLoad="1"')
            return asked and has("xl/worksheets/.*xml", b"</f>")


@dataclass(frozen=True)
class Sheet:
    book: _Workbook
    name: str
    start: int
    is_empty: bool

    def __str__(self) -> str:
        return f"{self.book.entry}, sheet {shown(self.name)}"

    def records(self) -> Iterator[Record]:
        file, offset = self.book.rows, self.start
        while file.seek(offset) and (line := file.readline()).startswith(b"["):
            offset += len(line)
            number, cells = json.loads(line)
            yield number, [cell if isinstance(cell, str) else Exact(cell) for cell in cells]

    def table(self, options: ReadOptions) -> Table:
        records = self.records()
        table = table_of(take_rows(records), records, str(self), options, "row")
        table.hint = "a formula that gave an error, or has no saved value, counts as empty"
        ignored = set(map(column_key, options.ignore_columns))
        for index, name in enumerate(table.names if self.book.is_uncalculated else ()):
            if name and column_key(name) not in ignored and set(table.column(index)) <= {"0"}:
                raise InputError(
                    f"{self}: the formulas were never calculated, and {shown(name)} has no "
                    "values. Save the file from a spreadsheet program, or see --ignore-columns."
                )
        return table


def open_sheets(entry: Entry, options: ReadOptions) -> list[Sheet]:
    """The sheet that was asked for, or else the visible sheets that hold anything."""
    book, sheets = _Workbook(entry, options.sheet is not None), list[Sheet]()
    book.rows.seek(0)
    offset, name = 0, None
    for line in book.rows:
        if name is not None:
            sheets.append(Sheet(book, name, offset, not line.startswith(b"[")))
        offset, name = offset + len(line), json.loads(line) if line.startswith(b'"') else None
    if name is not None:
        sheets.append(Sheet(book, name, offset, True))
    if (wanted := options.sheet) is not None:
        found = [s for s in sheets if s.name.strip().casefold() == wanted.strip().casefold()]
        if not (found := found or [s for i, s in enumerate(sheets, 1) if str(i) == wanted]):
            names = listed([sheet.name for sheet in sheets])
            raise InputError(f"{entry} has no sheet {shown(wanted)}; it has {names}")
        return found[:1]
    if not (filled := [sheet for sheet in sheets if not sheet.is_empty]):
        raise InputError(f"{entry} is empty")
    return filled


def choose_sheet(sheets: list[Sheet], options: ReadOptions, notes: list[str]) -> Sheet:
    """The only sheet, or the only one that is more than a few lines of notes."""
    if len(sheets) == 1:
        return sheets[0]
    heads = [[cells for _, cells in take_rows(sheet.records())] for sheet in sheets]
    known = [names_columns(head, options) for head in heads]
    tables = [i for i, head in enumerate(heads) if known[i] or len(head[0]) > 1 or len(head) > 20]
    names, entry = listed([sheet.name for sheet in sheets]), sheets[0].book.entry
    if len(tables) != 1:
        # A summary may have a column of labels too, but not one of inputs beside it.
        tables = [i for i in tables if known[i] == 2]
    if len(tables) != 1:
        raise InputError(f"{entry} has the sheets {names}; choose one with --sheet")
    notes.append(f"{entry}: of the sheets {names}, read {shown(sheets[tables[0]].name)}.")
    return sheets[tables[0]]
