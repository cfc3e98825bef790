"""`arctune threshold`."""

from __future__ import annotations

import argparse
import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from arctune.cli import model_flags
from arctune.errors import InputError
from arctune.report import Report, printable
from arctune.utils.locks import locked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "labelled examples that were not trained on")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--accept", type=float, metavar="SHARE", help="of the rows of known classes (0.95)")
    add("--reject", type=float, metavar="SHARE", help="of the rows of classes the model lacks")
    add("--set", type=float, metavar="COSINE", help="use this threshold, with no DATA")
    add("--clear", action="store_true", help="accept every input")
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE.onnx", help="save the model with the new threshold")


def run(args: argparse.Namespace) -> None:
    given = args.set is not None or args.clear
    if given and (args.data is not None or args.out is None):
        raise InputError("--set and --clear need --out, and take no DATA.")
    if args.data is None and not given and (args.out or {args.accept, args.reject} != {None}):
        raise InputError("Give DATA to calibrate on, or --set or --clear.")
    model_flags.check_outputs(args, [args.out], updates_model=True)
    with locked(args.out) if args.out else nullcontext():  # it is for the model that was scored
        model = model_flags.open_model(args)
        found, threshold = None, args.set if given else model.threshold
        if args.data is not None:
            data = model_flags.open_data(args, model, [args.out], use="validation")
            found = model.calibrate(data, accept=args.accept, reject=args.reject)
            threshold = found.threshold
        if args.out:
            model.with_threshold(threshold, out=args.out)

    name = printable(args.out or args.model)
    if args.json:
        print(json.dumps({"threshold": threshold} if found is None else asdict(found)))
    elif found is not None:
        notes = [] if args.out else ["Nothing was saved. Give --out to store this threshold."]
        print(Report(name, rejection=found, notes=notes).to_text())
    else:
        print(
            f"{name} has "
            + ("no threshold." if threshold is None else f"the threshold {threshold:.4f}.")
        )
