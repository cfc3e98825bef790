"""The ops for onnxscript: `from arctune.script import ops`, then `ops.Softmax(x, axis=1)`."""

import functools
from typing import Any

from onnx import helper
from onnx.defs import OpSchema

from arctune.errors import SetupError
from arctune.ops.node import DOMAIN, VERSION
from arctune.ops.signatures import SIGNATURES
from arctune.runtime import call

try:
    from onnxscript.tensor import Tensor
    from onnxscript.values import Op, Opset
except ModuleNotFoundError as error:
    raise SetupError("arctune.script needs onnxscript. Run `pip install onnxscript`.") from error

__all__ = ["ops"]

_FLOATS = ["tensor(float)", "tensor(double)", "tensor(float16)", "tensor(bfloat16)"]
_INTEGERS = ["tensor(int32)", "tensor(int64)"]
_TYPES = {"T": _FLOATS, "A": _FLOATS[:2], "I": _INTEGERS, "S": _INTEGERS[1:]}
_TYPES |= {"V": _FLOATS + _INTEGERS, "F": _FLOATS[:1]}
_ACCUMULATED = {"Loss", "dLoss", "Moment", "LearningRate", "GradScale", "MasterParam"}


def _type_variable(op_type: str, tensor: str) -> str:
    """onnxscript gives a Python number the type of another tensor with the same variable."""
    if op_type.startswith("Shuffle"):
        return "S" if tensor in ("Seed", "SeedOut", "ShuffleIdx") else "V"
    if tensor in ("Label", "Rows"):
        return "V" if op_type.startswith("CrossEntropy") else "I"
    if op_type.startswith("MarginHead"):
        return "F"
    return "A" if tensor.removesuffix("Out") in _ACCUMULATED else "T"


@functools.cache
def _schema(op_type: str) -> OpSchema:
    """Never registered with onnx, whose checker would then pass over the portable bodies."""
    signature, options = SIGNATURES[op_type], OpSchema.FormalParameterOption
    tensors = {
        name: OpSchema.FormalParameter(
            name,
            _type_variable(op_type, name),
            param_option=options.Optional if name in signature.optional else options.Single,
        )
        for name in (*signature.inputs, *signature.outputs)
    }
    variables = sorted({tensor.type_str for tensor in tensors.values()})
    return OpSchema(
        op_type,
        DOMAIN,
        VERSION,
        inputs=[tensors[name] for name in signature.inputs],
        outputs=[tensors[name] for name in signature.outputs],
        type_constraints=[(variable, _TYPES[variable], "") for variable in variables],
        attributes=[
            OpSchema.Attribute(name, helper.make_attribute(name, default))
            for name, default in signature.attributes.items()
        ],
    )


class _EagerOp(Op):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Eager mode runs our kernel and, as for standard ops, returns every output."""
        signature = SIGNATURES[self.name]
        inputs = [*args, *(kwargs.pop(name, None) for name in signature.inputs[len(args) :])]
        arrays = [value.value if isinstance(value, Tensor) else value for value in inputs]
        count = None if "MasterParam" in signature.inputs else len(signature.outputs)
        results = call(self.name, *arrays, outputs=count, **kwargs)
        return tuple(map(Tensor, results)) if isinstance(results, tuple) else Tensor(results)


class _ArctuneOpset(Opset):
    def __contains__(self, name: str) -> bool:
        return name in SIGNATURES

    def __getitem__(self, name: str) -> Op | None:
        return _EagerOp(self, name, _schema(name)) if name in self else None

    def __getattr__(self, name: str) -> Op:
        if (op := self[name]) is None:
            raise AttributeError(f"arctune has no op {name!r}; its ops are {', '.join(SIGNATURES)}")
        return op


ops = _ArctuneOpset(DOMAIN, VERSION)
