"""The settings that decide what a file leaves open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a data file. Whatever is left at its default is found from the file.

    A column is given by its name, in any case, or by its position from 1. In an `.npz` file the
    columns are the arrays.
    """

    input_column: str | None = None
    label_column: str | None = None
    ignore_columns: Sequence[str] = ()
    labels_file: str | PathLike[str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    keep_columns: Sequence[str] = ()
    whole_labels: bool = False
