"""`arctune import-head`."""

import argparse
import json
from pathlib import Path

from arctune.cli import preprocess_flags
from arctune.importers.heads import import_head
from arctune.importers.heads.conventions import LOSSES
from arctune.importers.heads.finding import COLUMNS, ROWS
from arctune.report import printable

_PASSED = ("backbone", "classes", "trained_with", "margin", "scale", "temperature", "sub_centres")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="PyTorch, safetensors or NumPy file, or a folder")
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="the classifier")
    add("--backbone", metavar="MODEL", help="ONNX file, folder or Hugging Face id")
    add("--classes", metavar="NAMES", help="text or JSON file, or folder of classes (0, 1, ...)")
    add("--key", metavar="NAME", help="the tensor that holds the centres")
    add("--layout", choices=[ROWS, COLUMNS], help="of that tensor")
    add("--embedding", metavar="NAME", help="the backbone's tensor to use as the embedding")
    add("--pooling", choices=["mean", "first", "max", "last"], help="over tokens or pixels")
    add("--json", action="store_true", help="print JSON")

    add = parser.add_argument_group("the loss, with its arguments as you gave them").add_argument
    add("--trained-with", choices=list(LOSSES), metavar="LOSS", help=", ".join(LOSSES))
    add("--margin", type=float, nargs="+", metavar="X", help="for InsightFace, the margin_list")
    add("--scale", type=float, metavar="X")
    add("--temperature", type=float, metavar="X")
    add("--sub-centres", type=int, metavar="N")
    preprocess_flags.add_preprocess_flags(parser)


def run(args: argparse.Namespace) -> None:
    names = (*_PASSED, "key", "layout", "embedding", "pooling")
    given = {name: getattr(args, name) for name in names}
    preprocess = preprocess_flags.preprocess_options(args)
    head = import_head(args.checkpoint, args.out, preprocess=preprocess, **given)
    if args.json:
        print(json.dumps(head))
        return
    each = f", {head['sub_centres']} centres each" if head["sub_centres"] > 1 else ""
    lines = [
        f"Read {head['source']}: {head['classes']:,} classes of width {head['width']}{each}.",
        *head["notes"],
    ]
    flags = [f"--{name} {head[name]:g}" for name in ("margin", "scale") if head[name] is not None]
    flags = [f"--loss {head['loss']}"] * bool(head["loss"]) + flags
    usual = f" Training from it defaults to {' '.join(flags)}." if flags else ""
    print("\n".join(map(printable, [*lines, f"Wrote {args.out}.{usual}"])))
