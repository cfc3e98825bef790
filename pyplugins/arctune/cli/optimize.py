"""`arctune optimize`."""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from arctune.fusion import SOFTMAX_POLICIES, optimize
from arctune.fusion.findings import Finding
from arctune.report import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="IN.onnx")
    add("--out", type=Path, required=True, metavar="OUT.onnx", help="where to write the result")
    add(
        "--softmax",
        choices=SOFTMAX_POLICIES,
        default="faster",
        help="when to replace a softmax that is no part of a loss (default: where ours is faster)",
    )
    add("--json", action="store_true", help="print one JSON object, which lists every finding")


def run(args: argparse.Namespace) -> None:
    result = optimize(args.model, args.out, softmax=args.softmax)
    if args.json:
        fused, left = ([asdict(each) for each in side] for side in (result.fused, result.left))
        print(
            json.dumps({"out": str(args.out), "fused": fused, "left": left, "notes": result.notes})
        )
        return
    _show("Fused", result.fused)
    _show("Left alone", result.left)
    for note in result.notes:
        print(note)
    if result.fused:
        print(f"Wrote {printable(str(args.out))}. It runs anywhere, and fast with arctune's ops.")
    else:
        print(f"Nothing was fused. Wrote the model as it was to {printable(str(args.out))}.")


def _show(title: str, findings: list[Finding]) -> None:
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.what, finding.detail].append(finding.where)
    if alike:
        print(f"{title}:")
    for (what, detail), places in alike.items():
        more = f" and {len(places) - 1} more" if places[1:] else ""
        print(" ", printable(f"{what} at '{places[0]}'{more}: {detail}"))
