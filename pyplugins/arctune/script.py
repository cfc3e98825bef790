"""The ops for onnxscript: `from arctune.script import ops`, then `ops.Softmax(x, axis=1)`."""

import functools
from typing import Any

from onnx import TensorProto, helper
from onnx.defs import OpSchema

from arctune.errors import SetupError
from arctune.ops import description
from arctune.ops.node import DOMAIN, VERSION
from arctune.ops.table import OPS
from arctune.runtime import call

try:
    from onnxscript.tensor import Tensor
    from onnxscript.values import Op, Opset
except ModuleNotFoundError as error:
    raise SetupError("arctune.script needs onnxscript. Run `pip install onnxscript`.") from error

__all__ = ["ops"]


def _variable(op: description.Op, name: str) -> tuple[str, set[int]]:
    """A tensor's type variable and its types.

    onnxscript gives a Python number the type of another tensor with the same variable.
    """
    tensor = op.tensors[name]
    kinds = {kind for kind in tensor.types if isinstance(kind, int)}
    if like := tensor.like:
        variable, followed = _variable(op, like.input)
        kinds |= {description.resolved(like, {like.input: kind}) for kind in followed}
        if len(tensor.types) == 1:
            return variable + "_accumulator" * like.widened, kinds
    return f"T_{min(kinds)}" if len(kinds) == 1 else f"T_{name}", kinds


@functools.cache
def _schema(op: description.Op) -> OpSchema:
    """Never registered with onnx, whose checker would then pass over the portable bodies."""
    options = OpSchema.FormalParameterOption
    variables: dict[str, set[int]] = {}

    def formal(name: str) -> OpSchema.FormalParameter:
        variable, variables[variable] = _variable(op, name)
        option = options.Optional if name in op.optional else options.Single
        return OpSchema.FormalParameter(name, variable, param_option=option)

    def groups(name: str) -> OpSchema.FormalParameter:
        variables[name] = set().union(*(_variable(op, tensor)[1] for tensor in op.tensors))
        return OpSchema.FormalParameter(
            name, name, param_option=options.Variadic, is_homogeneous=False
        )

    inputs = [formal(name) for name, input in op.inputs.items() if not input.grouped]
    inputs += [groups("Groups")] if op.variadic else []
    outputs = [groups("GroupsOut")] if op.variadic else [formal(name) for name in op.outputs]
    return OpSchema(
        op.name,
        DOMAIN,
        VERSION,
        inputs=inputs,
        outputs=outputs,
        type_constraints=[
            (variable, [f"tensor({TensorProto.DataType.Name(k).lower()})" for k in kinds], "")
            for variable, kinds in variables.items()
        ],
        attributes=[
            OpSchema.Attribute(name, helper.make_attribute(name, default))
            for name, default in op.defaults.items()
        ],
    )


class _EagerOp(Op):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Eager mode runs our kernel and, as for standard ops, returns every output that it can."""
        op = OPS[self.name]
        by_name = [] if op.variadic else list(op.inputs)[len(args) :]
        inputs = [*args, *(kwargs.pop(name, None) for name in by_name)]
        arrays = [value.value if isinstance(value, Tensor) else value for value in inputs]
        count = None if op.needs or op.variadic else len(op.outputs)
        results = call(self.name, *arrays, outputs=count, **kwargs)
        return tuple(map(Tensor, results)) if isinstance(results, tuple) else Tensor(results)


class _ArctuneOpset(Opset):
    def __contains__(self, name: str) -> bool:
        return name in OPS

    def __getitem__(self, name: str) -> Op | None:
        return _EagerOp(self, name, _schema(OPS[name])) if name in self else None

    def __getattr__(self, name: str) -> Op:
        if (op := self[name]) is None:
            raise AttributeError(f"arctune has no op {name!r}; its ops are {', '.join(OPS)}")
        return op


ops = _ArctuneOpset(DOMAIN, VERSION)
