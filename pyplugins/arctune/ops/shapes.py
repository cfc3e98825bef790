"""The types and shapes of the ops' outputs, for the graph layer."""

from collections.abc import Sequence

from onnx import NodeProto, TensorProto

from arctune.graph import domains, symbolic
from arctune.graph.domains import TensorType
from arctune.ops.node import DOMAIN, VERSION, make_node

# For each output of these ops, the input whose type and shape it has, or its kind.
_SHAPED_LIKE: dict[str, tuple[int | str, ...]] = {
    "Softmax": (0,),
    "SoftmaxGrad": (0,),
    "CrossEntropy": ("loss",),
    "CrossEntropyGrad": (0,),
    "MarginCrossEntropy": ("loss", 0),
    "MarginCrossEntropyGrad": (0, "loss"),
    "ShuffleBatch": (0, "order", "seed"),
    "ShuffleBatchGrad": (0,),
    "Adagrad": (0, 2, 5),
    "SparseAdagrad": (0, 3, 6),
    "MarginHead": ("loss", 0, "loss", "one"),
    "MarginHeadAdagrad": (0, 1),
    "AllReduce": (0,),
}


def output_types(node: NodeProto, inputs: Sequence[TensorType]) -> list[TensorType]:
    kinds = _SHAPED_LIKE.get(node.op_type, ())
    return [_type_of(kind, inputs) for kind in kinds]


def _type_of(kind: int | str, inputs: Sequence[TensorType]) -> TensorType:
    if isinstance(kind, int):
        return inputs[kind] if kind < len(inputs) else (0, None)
    element_type, shape = inputs[0]
    if kind == "loss":
        wide = element_type if element_type == TensorProto.DOUBLE else TensorProto.FLOAT
        return wide, None if shape is None else shape[:-1]
    if kind == "one":
        return element_type, [1]
    if kind == "order":
        return TensorProto.INT64, [symbolic.product(shape[:-1] or shape) if shape else None]
    return TensorProto.INT64, [1]


domains.register(DOMAIN, domains.Domain(VERSION, make_node, output_types))
