"""`arctune export-top`."""

import argparse
from pathlib import Path

from arctune.inference import Classifier
from arctune.report import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="a classifier")
    add("--top", type=int, default=5, metavar="K", help="how many classes it gives (5)")
    add("--fused", action="store_true", help="search with TopClasses where arctune's ops are")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="the model to deploy")


def run(args: argparse.Namespace) -> None:
    Classifier(args.model).export_top(args.top, out=args.out, fused=args.fused)
    print(f"Wrote {printable(args.out)}, with the outputs embedding, top_scores and top_classes.")
