"""`arctune validate`."""

import argparse
import json
import re
from pathlib import Path

from arctune.errors import InputError
from arctune.validation import validate

# 1 is bad input and 2 a bad command line, as in every command.
_STATUSES = {"agree": 0, "mismatch": 3, "inconclusive": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="ONNX file, folder or Hugging Face id")
    add("--against", metavar="ORIGINAL", help="also compare with the model that it was made from")
    add(
        "--inputs",
        type=Path,
        metavar="PATH",
        help=".npz, .npy, .safetensors, .json, .pb or test_data_set folder; the rest is generated",
    )
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="a dynamic dimension (batch=32) or an input's shape (x=32x8); may be repeated",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the generated inputs (0)")
    add(
        "--backends",
        metavar="LIST",
        help="run only these, and require each: some of portable,cpu,cuda,tensorrt",
    )
    add("--json", action="store_true", help="print one JSON object")
    parser.epilog = "Exit status: 0 all agree, 1 bad input, 3 mismatch, 4 inconclusive."


def run(args: argparse.Namespace) -> int:
    result = validate(
        args.model,
        args.inputs,
        against=args.against,
        shapes=dict(map(_parse_shape, args.shape)),
        seed=args.seed,
        backends=None if args.backends is None else args.backends.replace(",", " ").split(),
    )
    print(json.dumps(result.to_dict()) if args.json else result)
    return _STATUSES[result.verdict]


def _parse_shape(flag: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+)=((?:[0-9]{1,18}(?:[x,][0-9]{1,18})*)?)", flag)):
        raise InputError(f"--shape: expected the like of batch=32 or x=32x8, got {flag!r}")
    return match[1], [int(size) for size in re.findall("[0-9]+", match[2])]
