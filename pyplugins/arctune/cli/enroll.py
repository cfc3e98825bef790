"""`arctune enroll`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from arctune.cli import model_flags
from arctune.data.labels import clean_name
from arctune.report import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "labelled examples of the classes to add")
    add = parser.add_argument
    add("--remove", action="append", default=[], metavar="CLASS", help="may be given many times")
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="may be MODEL.onnx itself")


def run(args: argparse.Namespace) -> None:
    model_flags.check_outputs(args, [args.out], updates_model=True)
    model = model_flags.open_model(args)
    data = None if args.data is None else model_flags.open_data(args, model, [args.out])
    added = 0 if data is None else len(data.classes)
    after = len(model.enroll(data, remove=args.remove, out=args.out).classes)
    removed = len(set(map(clean_name, args.remove)))
    if args.json:
        print(json.dumps({"classes": after, "added": added, "removed": removed}))
    else:
        print(f"{printable(args.out)} has {after:,} classes: {added:,} added, {removed:,} removed.")
