"""The flags that say how data is read and fed to a backbone, shared by the commands."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arctune.data import PreprocessOptions, ReadOptions


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("expected numbers, as in 0.5 or 0.48,0.46,0.41") from None


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError("expected one side or HEIGHTxWIDTH, as in 112 or 256x128")
    return int(sides[0]), int(sides[-1])


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading data (found from the file if left out)").add_argument
    add(
        "--input-column",
        "--text-column",
        metavar="NAME",
        help="column of texts, image paths or vectors: its name, or its position from 1",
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
    add("--labels-file", metavar="FILE", help="labels of an .npy file: .npy, or one a line")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the columns have names")
    add("--delimiter", metavar="CHAR", help="one character, or 'tab'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")
    add("--skip-bad-rows", action="store_true", help="leave out bad rows and images; count them")


def add_preprocess_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "texts and images (the backbone's own if left out)"
    ).add_argument
    add("--tokenizer", metavar="FILE", help="tokenizer.json, its folder, or a Hugging Face id")
    add("--max-length", type=int, metavar="N", help="tokens kept of each text")
    add("--image-size", type=_size, metavar="HxW", help="such as 112 or 256x128")
    add("--image-mean", type=_numbers, metavar="M[,M,M]", help="of pixels scaled to [0, 1]")
    add("--image-std", type=_numbers, metavar="S[,S,S]", help="of pixels scaled to [0, 1]")
    add("--image-fit", choices=["stretch", "crop", "pad"], help="for another aspect ratio")
    add("--image-channels", choices=["rgb", "bgr", "grey"], help="the order of the channels")


def read_options(args: argparse.Namespace) -> ReadOptions:
    from arctune.data import ReadOptions

    return ReadOptions(**{field.name: getattr(args, field.name) for field in fields(ReadOptions)})


def preprocess_options(args: argparse.Namespace) -> PreprocessOptions:
    from arctune.data import PreprocessOptions

    names = [field.name for field in fields(PreprocessOptions)]
    return PreprocessOptions(**{name: getattr(args, name) for name in names})
