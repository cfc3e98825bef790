"""`arctune enroll`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from arctune.cli import model_flags
from arctune.report import printable
from arctune.utils.files import check_destinations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "labelled examples of the classes to add")
    add = parser.add_argument
    add("--remove", action="append", default=[], metavar="CLASS", help="may be given many times")
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="may be MODEL.onnx itself")


def run(args: argparse.Namespace) -> None:
    check_destinations([args.out], [args.data])
    model = model_flags.open_model(args)
    data = None if args.data is None else model_flags.open_data(args, model)
    before, added = len(model.classes), 0 if data is None else len(data.classes)
    after = len(model.enroll(data, remove=args.remove, out=args.out).classes)
    removed = before + added - after
    if args.json:
        print(json.dumps({"classes": after, "added": added, "removed": removed}))
    else:
        print(f"{printable(args.out)} has {after:,} classes: {added:,} added, {removed:,} removed.")
