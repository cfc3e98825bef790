"""`arctune convert`."""

import argparse
import json
from pathlib import Path

from arctune.data import pretrained
from arctune.model.sources import copy_backbone
from arctune.report import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id, as owner/name[@revision], or a folder")
    add("--out", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    model = copy_backbone(args.model, args.out)
    record = pretrained.read_json(model.with_name(pretrained.RECORD_FILE))
    if args.json:
        print(json.dumps({"model": str(model), "conversion": record}))
        return
    print(printable(f"Wrote {model} and its settings. Give {args.out} as --backbone."))
    if record:
        print(f"It differs from the original by at most {record['largest_error']:.1g}, relatively.")
    else:
        print("It is the publisher's own ONNX file.")
