"""`arctune import-paddle`."""

import argparse
import json
from collections import Counter
from pathlib import Path

from arctune.importers.paddle import import_paddle
from arctune.ops import DOMAIN
from arctune.report import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a .json or .pdmodel file, its prefix or its folder")
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="the converted model")
    add("--params", metavar="FILE", help="the weights (PROGRAM.pdiparams)")
    add("--python", metavar="ENV", help="the interpreter or environment that has paddle2onnx")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    graph = import_paddle(args.program, args.out, params=args.params, python=args.python).graph
    nodes = Counter(node.op_type for node in graph.node if node.domain == DOMAIN)
    inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
    if args.json:
        print(json.dumps({"inputs": inputs, "outputs": outputs, "arctune_nodes": nodes}))
        return
    counts = ", ".join(f"{count} {op_type}" for op_type, count in sorted(nodes.items()))
    print(printable(f"Wrote {args.out}: {', '.join(inputs)} -> {', '.join(outputs)}"))
    print(f"arctune nodes: {counts or 'none'}")
