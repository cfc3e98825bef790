"""`arctune evaluate`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from arctune.cli import data_flags, model_flags
from arctune.utils.files import check_destinations, replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "labelled examples; new classes may occur", required=True)
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a web page")


def run(args: argparse.Namespace) -> None:
    model_flags.check_outputs(args, [args.report])
    model = model_flags.open_model(args)
    data = model.open(args.data, read=data_flags.read_options(args))
    check_destinations([args.report], [data])
    report = model.evaluate(data)
    print(json.dumps(report.to_dict()) if args.json else report.to_text())
    if args.report:
        with replacing(args.report) as draft:
            draft.write_text(report.to_html(), encoding="ascii")
