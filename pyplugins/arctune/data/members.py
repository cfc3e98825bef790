"""Rows that are files: a path, or a `Member` of an archive or a table."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from arctune.data.storage import DiskStrings, temporary_space
from arctune.errors import InputError


class Member(str):
    """A file within another. The string is its name in messages and results, and not a path.

    It is such as `pets.zip/cat/1.jpg` or `train.parquet, row 12`.
    """

    read: Callable[[], bytes]

    @classmethod
    def of(cls, name: str, read: Callable[[], bytes]) -> Member:
        member = cls(name)
        member.read = read
        return member


def open_file(file: str | Path) -> IO[bytes]:
    """Open a row for a decoder. Raises OSError as `open` does."""
    return io.BytesIO(file.read()) if isinstance(file, Member) else Path(file).open("rb")


def file_bytes(file: str | Path) -> bytes:
    try:
        with open_file(file) as opened:
            return opened.read()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error


def lasting(file: str) -> str:
    """The row in a form that outlasts a change of the working folder."""
    return file if isinstance(file, Member) else str(Path(file).absolute())


class FileRows:
    """Collects rows on disk. Members are copied end to end into one unnamed temporary file."""

    def __init__(self) -> None:
        self.names = DiskStrings()
        self._ends = array("q", [0])  # a path takes no bytes, and no decoder accepts a file of none
        self._copies: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def append(self, file: str) -> None:
        size = 0
        if isinstance(file, Member):
            content = file.read()
            with temporary_space():
                if self._copies is None:
                    self._copies = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._copies.close)
                size = self._copies.write(content)
                self._copies.flush()
        self.names.append(file)
        self._ends.append(self._ends[-1] + size)

    def flush(self) -> None:
        self.names.flush()

    def __getitem__(self, rows: np.ndarray) -> list[str]:
        return list(map(self._row, self.names[rows], rows.tolist()))

    def _row(self, name: str, row: int) -> str:
        start, size = self._ends[row], self._ends[row + 1] - self._ends[row]
        if not size or (copies := self._copies) is None:
            return name
        # Through `self`, so that the file stays open for as long as the member is kept.
        return Member.of(name, lambda: self._copied(copies, start, size))

    def _copied(self, copies: IO[bytes], start: int, size: int) -> bytes:
        return os.pread(copies.fileno(), size, start)
