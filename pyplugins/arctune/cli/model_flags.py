"""What the commands that use a trained model share."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from arctune.cli import data_flags
from arctune.data import Dataset
from arctune.data.paths import Use
from arctune.inference import Classifier
from arctune.report import printable
from arctune.utils.files import check_destinations, is_in_place


def add_model_flags(parser: argparse.ArgumentParser, data: str, required: bool = False) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="written by `arctune finetune`")
    add("data", nargs=None if required else "?", metavar="DATA", help=data)
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--json", action="store_true", help="print JSON")
    add("--quiet", action="store_true", help="show no progress bars")
    data_flags.add_data_flags(parser)


def open_model(args: argparse.Namespace) -> Classifier:
    return Classifier(args.model, args.device, progress=not args.quiet)


def open_data(
    args: argparse.Namespace,
    model: Classifier,
    outputs: list[Path | None],
    labelled: bool = True,
    source: Any = None,
    use: Use = "train",
) -> Dataset:
    """Open DATA, refuse outputs that are among its files, and say what was guessed or skipped."""
    read, use = data_flags.read_options(args), use if labelled else "test"
    data = model.open(source or args.data, labelled=labelled, read=read, use=use)
    check_destinations(outputs, [data])
    for note in data.notes:
        print(f"arctune: {printable(note)}", file=sys.stderr)
    return data


def check_outputs(
    args: argparse.Namespace, outputs: list[Path | None], updates_model: bool = False
) -> None:
    """Refuse, before any work, outputs that the command line also names as inputs."""
    in_place = updates_model and args.out and is_in_place(args.out, args.model.expanduser())
    check_destinations(outputs, [None if in_place else args.model, args.data, args.labels_file])
