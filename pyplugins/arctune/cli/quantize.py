"""`arctune quantize`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from arctune.cli import data_flags, model_flags
from arctune.inference.quantizing import TYPES, quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_flags(parser, "examples to compare the two models on, labelled or not")
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="may be MODEL.onnx itself")
    add("--type", choices=TYPES, default="int8", help="of the weights (int8); float32 keeps them")
    add("--weights-only", action="store_true", help="keep the arithmetic in float32, as for a GPU")
    add("--raw-pixels", action="store_true", help="take uint8 images of any size, as they are")
    add("--force", action="store_true", help="write a model that is too unlike the original")


def run(args: argparse.Namespace) -> None:
    model_flags.check_outputs(args, [args.out], updates_model=True)
    result = quantize(
        args.model,
        args.out,
        args.data,
        type=args.type,
        weights_only=args.weights_only,
        raw_pixels=args.raw_pixels,
        force=args.force,
        device=args.device,
        progress=not args.quiet,
        read=data_flags.read_options(args),
    )
    print(json.dumps(result.to_dict()) if args.json else result.to_text())
