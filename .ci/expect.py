"""Stops a stage of CI that tests something other than what it means to."""

import sys
from pathlib import Path

from onnx import helper

from arctune.ops.description import resolved
from arctune.ops.table import OPS
from arctune.runtime import import_onnxruntime


def data_types(op: str) -> list[str]:
    """What the op's first input may hold, or the first of a variadic op's group."""
    first = next(x for x in OPS[op].inputs.values() if x.grouped == OPS[op].variadic)
    return [helper.tensor_dtype_to_np_dtype(resolved(kind, {})).name for kind in first.types]


subject, argument = sys.argv[1:]
if subject == "calls":
    calls = Path(argument).read_text().splitlines()
    kernels = {f"{op} {dtype}" for op in OPS for dtype in data_types(op)}
    if missing := kernels - set(calls):
        sys.exit(f"The emulator never ran: {', '.join(sorted(missing))}")
    print(f"The emulator ran {len(calls)} calls, of all {len(kernels)} pairs of op and type.")
elif (found := import_onnxruntime().__version__) != argument:
    sys.exit(f"{subject}: expected {argument}, found {found}")
