"""Checks each op, then times it beside the memory floor and its peers.

python benchmarks/ops.py --device cuda --out results
"""

import argparse
import dataclasses
import json
from pathlib import Path

import torch
from harness import clock, machine, shapes
from harness.contenders import CONTENDERS
from harness.results import Result, draw_chart, table_head, table_row
from harness.workloads import WORKLOADS, Workload

# Of the error's norm to the result's: a few roundings of the type.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def expected_output(work: Workload) -> torch.Tensor:
    """PyTorch's result in float32, on copies of the inputs."""
    if work.expected:
        return work.expected().float()
    inputs = [
        x.to(torch.float32, copy=True) if x is not None and x.is_floating_point() else x
        for x in work.inputs
    ]
    return work.in_torch(*inputs)


def check(work: Workload, run, dtype: torch.dtype) -> None:
    if work.in_place:
        expected = expected_output(work)
    else:
        work.outputs[0].fill_(float("nan"))
    got = run()
    if not work.in_place:
        expected = expected_output(work)
    error = (got - expected.to(got.dtype)).float().norm() / expected.norm()
    if not error <= TOLERANCES[dtype]:
        raise ArithmeticError(f"{work.op}: the result is off by {error:.2g} of its norm")


def measure(work: Workload, result: Result, contenders: list[str], device: str) -> None:
    for name in contenders:
        try:
            run = CONTENDERS[name](work)
            if run is None:
                continue
            if name == "arctune" or not work.expected:
                check(work, run, getattr(torch, result.dtype))
            result.times[name] = clock.time_on(device, run)
        except Exception as error:
            if name == "arctune":
                raise
            result.failures[name] = str(error)[:200]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    machine.add_arguments(parser)
    parser.add_argument("--sweep", action="store_true", help="widths 8 to 4 million, inner axes")
    parser.add_argument("--ops", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    peers = list(CONTENDERS)[1:]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--out", type=Path, help="stem of the .md, .json and .png to write")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    on_gpu = args.device == "cuda"
    rate, title = machine.prepare(args)
    contenders = ["arctune", *args.peers]
    types = args.types or (["float32", "float16", "bfloat16"] if on_gpu else ["float32"])

    lines = [f"{title}. Times in microseconds.\n", table_head(contenders)]
    print(*lines, sep="\n")
    results = []
    for op in args.ops:
        for dtype in types:
            for shape in (shapes.sweep if args.sweep else shapes.headline)(op, args.device):
                with torch.device(args.device):
                    work = WORKLOADS[op](shape, getattr(torch, dtype))
                results.append(Result(op, dtype, shape, work.moved_bytes / rate))
                measure(work, results[-1], contenders, args.device)
                lines.append(table_row(results[-1], contenders))
                print(lines[-1], flush=True)

    if args.out:
        args.out.with_suffix(".md").write_text("\n".join(lines) + "\n")
        args.out.with_suffix(".json").write_text(json.dumps([*map(dataclasses.asdict, results)]))
        draw_chart(results, title, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
