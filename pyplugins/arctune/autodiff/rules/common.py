"""What the rules share."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, numpy_helper

from arctune.autodiff.registry import Call, NoRuleError
from arctune.graph import symbolic
from arctune.graph.builder import Builder, Operand
from arctune.graph.symbolic import Dim, Shape

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def zeros(b: Builder, shape: Iterable[Dim], dtype: npt.DTypeLike) -> str:
    zero = numpy_helper.from_array(np.zeros(1, dtype))
    return b.op("ConstantOfShape", b.sizes(shape), value=zero)


def widened(b: Builder, x: str) -> str:
    """`x` in the type that sums over it need: float32 for half precision."""
    return b.cast(x, np.float32) if b.dtype(x).itemsize < 4 else x


def constant(b: Builder, name: str, what: str) -> np.ndarray:
    value = b.value(name)
    if value is None:
        raise NoRuleError(f"with {what} computed at run time")
    return value


def static(shape: Iterable[Dim], what: str) -> list[int]:
    sizes = [size for size in shape if isinstance(size, int)]
    if sizes != list(shape):
        raise NoRuleError(f"with {what} of dynamic size")
    return sizes


def size_product(shape: Iterable[Dim]) -> Dim:
    size = symbolic.product(shape)
    assert size is not None
    return size


def scaled(b: Builder, x: str, factor: float) -> str:
    return x if factor == 1 else b.op("Mul", x, factor)


def divided_by_count(b: Builder, x: str, shape: Iterable[Dim]) -> str:
    """`x` over the number of elements in `shape`, which may not fit in float16."""
    count = size_product(shape)
    if count == 1:
        return x
    wide = widened(b, x)
    divisor = b.cast(b.reshape(b.sizes([count]), []), b.dtype(wide))
    return b.cast(b.op("Div", wide, divisor if isinstance(count, str) else count), b.dtype(x))


def masked(b: Builder, x: str, condition: str) -> str:
    """`x` where the condition holds, else 0. The CPU's Where is several times slower than this."""
    return b.op("Mul", x, b.cast(condition, b.dtype(x)))


def transposed(b: Builder, x: str, perm: Sequence[int]) -> str:
    perm = [int(axis) for axis in perm]
    return x if perm == sorted(perm) else b.op("Transpose", x, perm=perm)


def summed(b: Builder, x: str, axes: Iterable[int], keepdims: bool = True) -> str:
    axes = list(axes)
    return b.op("ReduceSum", x, axes, keepdims=int(keepdims)) if axes else x


def expanded(b: Builder, x: str, shape: Shape) -> str:
    return x if b.shape(x) == shape else b.op("Expand", x, b.sizes(shape))


def non_negative(b: Builder, indices: str, size: Dim) -> str:
    """Indices with those that count from the end made to count from the start."""
    limit: Operand = size if isinstance(size, int) else b.reshape(b.sizes([size]), [])
    from_end = b.cast(b.op("Less", indices, 0), np.int64)
    return b.op("Add", indices, b.op("Mul", from_end, limit))


def unbroadcast(b: Builder, gradient: str, shape: Shape) -> str:
    """Sums a gradient over the axes along which a value of this shape was broadcast."""
    full = b.shape(gradient)
    padded = (1,) * (len(full) - len(shape)) + shape
    differing = [axis for axis, size in enumerate(padded) if size != full[axis] and full[axis] != 1]
    gradient = summed(b, gradient, [axis for axis in differing if padded[axis] == 1])
    for axis in differing:
        if isinstance(padded[axis], str):
            # Whether this size is 1 shows only at run time: fold the axis to [1 or all, size].
            sizes = b.shape(gradient)
            folded = b.reshape(gradient, [*sizes[:axis], -1, padded[axis], *sizes[axis + 1 :]])
            gradient = summed(b, folded, [axis], keepdims=False)
    return b.reshape(gradient, shape)


def channel_sum(b: Builder, x: str) -> str:
    """[N, C, ...] summed to [C]."""
    return summed(b, summed(b, x, range(2, b.rank(x)), keepdims=False), [0], keepdims=False)


def per_channel(b: Builder, vector: str, rank: int) -> str:
    """[C] shaped to broadcast against [N, C, ...] of the given rank."""
    return b.reshape(vector, [*b.shape(vector), *[1] * (rank - 2)])


def scatter_add(b: Builder, call: Call, shape: Shape, indices: str, values: str, axis: int) -> str:
    """Adds values into zeros. ScatterElements, unlike ScatterND, keeps its order on the CPU."""
    if call.node.op_type in ("Slice", "TopK") and call.device != "cuda":
        # No index repeats, and TensorRT needs a plugin only for a scatter that adds.
        return b.op("ScatterElements", zeros(b, shape, b.dtype(values)), indices, values, axis=axis)
    terms = values if call.device == "cuda" else widened(b, values)
    start = zeros(b, shape, b.dtype(terms))
    total = b.op("ScatterElements", start, indices, terms, axis=axis, reduction="add")
    return b.cast(total, b.dtype(values))
