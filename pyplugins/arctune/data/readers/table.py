"""What tables of every format have in common once they are parsed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from arctune.data.options import ReadOptions
from arctune.data.readers.archives import Entry, UnpackError
from arctune.errors import InputError

# Columns' roles and types are judged on the first rows, up to this many rows or characters.
_SAMPLE_ROWS = 1000
_SAMPLE_CHARACTERS = 2**19

# A line number, and that row's cells or what is wrong with it. A cell is a stripped string, or
# in JSON also a list or an object, or in Parquet also a number or an `Embedded` file.
Row = tuple[int, list[Any] | InputError]


@dataclass
class Table:
    """A table whose first rows have been read.

    Attributes:
        label: The column that the file itself marks as its labels.
        folders: Where the files that it names are looked for.
        hint: Why a cell may be empty, though it does not look it.
    """

    source: str
    names: Sequence[str]
    sample: Sequence[Sequence[Any]]
    rows: Iterator[Row]
    has_header: bool = True
    delimiter: str | None = None
    unit: str = "line"
    notes: list[str] = field(default_factory=list)
    label: int | None = None
    folders: Sequence[Entry] = ()
    hint: str = ""

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {number}"

    def column(self, index: int) -> list[Any]:
        """The sampled cells of a column, without the empty ones."""
        return [row[index] for row in self.sample if row[index] != ""]


def take_sample(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    sample, size = [], 0
    for number, line in lines:
        sample.append((number, line))
        size += len(line)
        if len(sample) >= _SAMPLE_ROWS or (size > _SAMPLE_CHARACTERS and len(sample) > 30):
            break
    return sample


def take_rows(rows: Iterator[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """As `take_sample`, for rows that are already cut into cells."""
    sample, size = [], 0
    for number, cells in rows:
        sample.append((number, cells))
        size += sum(len(cell) + 1 if isinstance(cell, Sized) else 8 for cell in cells)
        if len(sample) >= _SAMPLE_ROWS or (size > _SAMPLE_CHARACTERS and len(sample) > 30):
            break
    return sample


def plain_cell(value: Any) -> Any:
    if value is None or value != value:  # pandas writes a missing value as null or NaN
        return ""
    return value if isinstance(value, list | dict) else str(value).replace("\0", "").strip()


class BadRows:
    """Stops at the first bad row, or counts them where the user asked to skip them."""

    def __init__(self, options: ReadOptions) -> None:
        self._skip = options.skip_bad_rows
        self._first = ""
        self._count = 0

    def add(self, place: str, problem: InputError) -> None:
        if isinstance(problem, UnpackError):
            raise problem
        if not self._skip:
            raise InputError(
                f"{place}: {problem}. Mend it, or leave such rows out with --skip-bad-rows."
            ) from None
        self._first = self._first or f"{place}: {problem}"
        self._count += 1

    def notes(self) -> list[str]:
        return [f"Bad rows skipped: {self._count:,}. The first: {self._first}."] * bool(self._count)
