"""`arctune build-engine`."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from arctune.errors import InputError
from arctune.graph.weights import is_external
from arctune.runtime import native
from arctune.tensorrt import build_engine, prepare_model, save_engine
from arctune.tensorrt.engine import has_plugins
from arctune.utils.files import check_destinations, replacing

_SHAPE = r"[0-9]+(?:x[0-9]+)*"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("--out", type=Path, required=True, metavar="FILE", help="where to write the engine")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=MIN:OPT:MAX",
        help="the range of a dynamic dimension (batch=1:32:256) or input (x=1x8:32x8:256x8); "
        "one value fixes it; may be repeated",
    )
    add("--in-place", action="store_true", help="let the optimiser ops overwrite their inputs")
    add("--for-trtexec", action="store_true", help="build nothing; write a model for trtexec")


def run(args: argparse.Namespace) -> None:
    check_destinations([args.out], [args.model])
    if args.for_trtexec:
        _write_prepared(args)
    else:
        engine = build_engine(args.model, _parse_shapes(args.shape), in_place=args.in_place)
        save_engine(engine, args.out)
        if has_plugins(engine) and not native.describe()["cuda_architectures"]:
            print(
                "arctune: This arctune has no CUDA kernels, so the engine reserves no workspace "
                "for them and may be refused. Build with a CUDA install of arctune to run it.",
                file=sys.stderr,
            )
    print(f"Wrote {args.out} ({args.out.stat().st_size:,} bytes)")


def _write_prepared(args: argparse.Namespace) -> None:
    if args.shape:
        raise InputError("--for-trtexec takes no --shape: give the shapes to trtexec.")
    model = prepare_model(args.model, in_place=args.in_place)
    is_beside = args.out.parent.samefile(args.model.parent)
    if not is_beside and any(map(is_external, model.graph.initializer)):
        raise InputError(f"--out must be in the folder of {args.model}, which holds its weights.")
    with replacing(args.out) as draft:
        draft.write_bytes(model.SerializeToString())


def _parse_shapes(flags: list[str]) -> dict[str, Any]:
    shapes: dict[str, Any] = {}
    for flag in flags:
        match = re.fullmatch(rf"(.+)=({_SHAPE}(?::{_SHAPE}:{_SHAPE})?)", flag)
        if not match:
            raise InputError(
                f"--shape: expected the like of batch=1:32:256 or x=1x8:32x8:256x8, got {flag!r}"
            )
        if match[1] in shapes:
            raise InputError(f"--shape: {match[1]!r} is given twice")
        given = [tuple(map(int, shape.split("x"))) for shape in match[2].split(":")]
        shapes[match[1]] = given * (3 // len(given))
    return shapes
