"""Stops a stage of CI that tests something other than what it means to."""

import sys
from pathlib import Path

from arctune.ops.signatures import SIGNATURES
from arctune.runtime import import_onnxruntime

FLOATS = ["float32", "float64", "float16", "bfloat16"]


def data_types(op: str) -> list[str]:
    if op.startswith(("MarginHead", "AllReduce")):
        return ["float32"]
    return [*FLOATS, "int32", "int64"] if op.startswith("Shuffle") else FLOATS


subject, argument = sys.argv[1:]
if subject == "calls":
    calls = Path(argument).read_text().splitlines()
    kernels = {f"{op} {dtype}" for op in SIGNATURES for dtype in data_types(op)}
    if missing := kernels - set(calls):
        sys.exit(f"The emulator never ran: {', '.join(sorted(missing))}")
    print(f"The emulator ran {len(calls)} calls, of all {len(kernels)} pairs of op and type.")
elif (found := import_onnxruntime().__version__) != argument:
    sys.exit(f"{subject}: expected {argument}, found {found}")
