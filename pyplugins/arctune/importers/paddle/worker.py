"""The script that Paddle's interpreter runs. It cannot import arctune.

usage: worker.py translate PROGRAM.pdmodel OUT.json
       worker.py export PROGRAM.json WEIGHTS OUT.onnx
       worker.py find_refused PROGRAM.json OUT.txt
"""

import bisect
import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

_NOT_INSTALLED = 3
_OPSET = 18
_SECONDS_PER_TRY = 60


def translate(source: str, destination: str) -> None:
    import paddle
    from paddle.base import core

    paddle.enable_static()
    program = core.ProgramDesc(Path(source).read_bytes())
    for block in map(program.block, range(program.num_blocks())):
        ops = [block.op(position) for position in range(block.op_size())]
        for position, op in reversed(list(enumerate(ops))):
            if op.type() in ("cross_entropy", "cross_entropy2"):
                _modernise_cross_entropy(block, op)
            elif op.type() == "shuffle_batch":
                _modernise_shuffle(block, position, ops)
    core.serialize_pir_program(paddle.pir.translate_to_pir(program), destination)


def _modernise_cross_entropy(block: Any, op: Any) -> None:
    """Paddle 3 has dropped these ops, but its fused one can leave the softmax out."""
    (x,), (loss,) = op.input("X"), op.output("Y")
    for name in op.output_names():
        op.remove_output(name)
    op.remove_input("X")
    op.set_type("softmax_with_cross_entropy")
    op.set_input("Logits", [x])
    op.set_output("Softmax", [_variable_like(block, x, f"{loss}.softmax")])
    op.set_output("Loss", [loss])
    soft = op.has_attr("soft_label") and op.attr("soft_label")
    _set_attributes(op, soft_label=soft, use_softmax=False, numeric_stable_mode=True, axis=-1)


def _modernise_shuffle(block: Any, position: int, ops: list[Any]) -> None:
    """Paddle 3's op cannot overwrite its seed, and takes an empty one for one never written."""
    op = ops[position]
    (name,) = op.input("Seed")
    if op.output("SeedOut") == [name]:
        next_seed = _variable_like(block, name, f"{op.output('Out')[0]}.seed")
        block.find_var(next_seed.encode()).set_shape([1])
        op.set_output("SeedOut", [next_seed])
        _insert(block, position + 1, "assign", name).set_input("X", [next_seed])
    seed = block.find_var_recursive(name.encode())
    written = any(name in earlier.output_arg_names() for earlier in ops[:position])
    if not (seed.persistable() or written or block.parent >= 0):
        seed.set_shape([0])
        fill = _insert(block, position, "fill_constant", name)
        _set_attributes(fill, shape=[0], value=0.0, dtype=int(seed.dtype()))


def _insert(block: Any, position: int, op_type: str, out: str) -> Any:
    op = block._insert_op(position)
    op.set_type(op_type)
    op.set_output("Out", [out])
    return op


def _set_attributes(op: Any, **values: Any) -> None:
    for name, value in values.items():
        op._set_attr(name, value)


def _variable_like(block: Any, other: str, name: str) -> str:
    like, variable = block.find_var_recursive(other.encode()), block.var(name.encode())
    variable.set_type(like.type())
    variable.set_shape(like.shape())
    variable.set_dtype(like.dtype())
    return name


def export(program: str, weights: str, destination: str) -> None:
    import paddle2onnx

    # Its optimizer would fold weights that the program updates.
    model = paddle2onnx.export(program, weights, opset_version=_OPSET, enable_optimize=False)
    Path(destination).write_bytes(model)


def find_refused(program: str, destination: str) -> None:
    """Writes the position of the first op that paddle2onnx refuses, which it does not name."""
    document = json.loads(Path(program).read_bytes())
    block = document["program"]["regions"][0]["blocks"][0]
    ops, start, log = block["ops"], Path("start.json"), Path("start.log")

    def is_refused(last: int) -> bool:
        block["ops"] = ops[: last + 1]
        start.write_text(json.dumps(document))
        if not (child := os.fork()):
            try:
                signal.alarm(_SECONDS_PER_TRY)
                file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                os.dup2(file, 1)
                os.dup2(file, 2)
                export(str(start), "", "start.onnx")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return b"unsupported operators" in log.read_bytes()

    Path(destination).write_text(str(bisect.bisect(range(len(ops)), False, key=is_refused)))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # paddle2onnx fails by aborting
    try:
        import paddle2onnx

        if int(paddle2onnx.__version__.split(".")[0]) < 2:
            raise ImportError(f"paddle2onnx is at {paddle2onnx.__version__}")
    except Exception as error:
        cause = error.__context__ or error
        print(f"\n{' '.join(str(cause).split())}")
        sys.exit(_NOT_INSTALLED)
    command: Any = {"translate": translate, "export": export, "find_refused": find_refused}[
        sys.argv[1]
    ]
    command(*sys.argv[2:])


if __name__ == "__main__":
    main()
