"""`arctune learn`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from arctune.cli import model_flags
from arctune.data.labels import listed
from arctune.report import printable
from arctune.utils.locks import locked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "labelled examples, of known or new classes", required=True)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="may be MODEL.onnx itself")


def run(args: argparse.Namespace) -> None:
    model_flags.check_outputs(args, [args.out], updates_model=True)
    with locked(args.out):  # so that the classes called new are this run's
        model = model_flags.open_model(args)
        data, known = model_flags.open_data(args, model, [args.out]), len(model.classes)
        classes = model.learn(data, out=args.out).classes
    added = classes[known:]
    if args.json:
        print(json.dumps({"rows": len(data), "classes": len(classes), "added": len(added)}))
    else:
        rows = "1 row" if len(data) == 1 else f"{len(data):,} rows"
        new = f" New: {printable(listed(added))}." if added else ""
        print(f"{printable(args.out)} has learnt {rows}, and has {len(classes):,} classes.{new}")
