"""`arctune unbundle`."""

import argparse
from pathlib import Path

from arctune.device.unbundling import unbundle
from arctune.report import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model that was bundled")
    add("state", type=Path, metavar="STATE", help="the file that the device saved")
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="the classifier to write")


def run(args: argparse.Namespace) -> None:
    classes = unbundle(args.model, args.state, args.out).classes
    print(f"{printable(args.out)} has {len(classes):,} classes.")
