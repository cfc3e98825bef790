"""The flags that say how data is read, shared by the commands."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arctune.data import ReadOptions


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading data (found from the file if left out)").add_argument
    add("--split", metavar="NAME", help="of data that has splits, such as train, val and test")
    add("--sheet", metavar="NAME", help="of a workbook: its name, or its position from 1")
    add(
        "--input-column",
        metavar="NAME",
        help="column of texts, files or vectors: its name, or its position from 1",
    )
    add("--label-column", metavar="NAME", help="column of labels")
    add(
        "--ignore-columns",
        type=_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="columns that are not features",
    )
    add(
        "--keep-columns",
        type=_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="columns that are features, though they look like ids, times or the label",
    )
    add("--whole-labels", action="store_true", help="labels such as 'a, b' are names, not lists")
    add("--labels-file", metavar="FILE", help="labels of an .npy file: .npy, or one a line")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the columns have names")
    add("--delimiter", metavar="CHAR", help="one character, or 'tab'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")
    add("--skip-bad-rows", action="store_true", help="leave out bad rows and files; count them")


def read_options(args: argparse.Namespace) -> ReadOptions:
    from arctune.data import ReadOptions

    return ReadOptions(**{field.name: getattr(args, field.name) for field in fields(ReadOptions)})
