"""One-node models over the argument combinations of every op that has a rule."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Case:
    """An input is a shape or `Values`, which get a gradient; an array, which does not; or None."""

    op: str
    inputs: tuple
    attrs: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 18
    free: tuple | None = None  # The axes of the first input that may be dynamic; None for all.

    def __str__(self):
        shapes = [getattr(x, "shape", x) for x in self.inputs]
        text = f"{self.op}{shapes}" + "".join(f",{k}={v}" for k, v in self.attrs.items())
        return text.replace(" ", "")


@dataclass
class Values:
    shape: tuple
    low: float
    high: float


def case(op, *inputs, outputs=1, opset=18, free=None, **attrs):
    return Case(op, inputs, attrs, outputs, opset, free)


def ints(*values):
    return np.array(values, np.int64)


def positive(*shape):
    return Values(shape, 0.5, 2.5)


def elementwise():
    for op in ("Neg", "Abs", "Exp", "Sin", "Cos", "Atan", "Erf", "Identity", "Dropout"):
        yield case(op, (3, 4))
    for op in ("Relu", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid"):
        yield case(op, Values((3, 5), -4, 4))
    for op in ("Reciprocal", "Sqrt", "Log"):
        yield case(op, positive(3, 4))
    for op in ("Asin", "Acos"):
        yield case(op, Values((3, 4), -0.8, 0.8))
    yield case("HardSwish", Values((3, 5), -5, 5))
    yield case("HardSigmoid", Values((3, 5), -4, 4), alpha=0.25, beta=0.4)
    yield case("LeakyRelu", (3, 4), alpha=0.3)
    yield case("Elu", (3, 4), alpha=1.7)
    yield case("Cast", (3, 4), to=1)
    yield case("Clip", (3, 4), np.array(-0.5), np.array(1.0))
    yield case("Clip", (3, 4), None, np.array(0.5))
    yield case("Clip", (3, 4), np.array(0.0))
    for slope in ((3, 1, 1), (1,), (4,), (2, 3, 2, 4)):
        yield case("PRelu", (2, 3, 2, 4), slope)


def broadcasting():
    pairs = [((2, 3), (2, 3)), ((2, 3, 4), (4,)), ((), (2, 3)), ((2, 1, 4), (3, 1)), ((1,), (1, 1))]
    for left, right in pairs:
        for op in ("Add", "Sub", "Mul", "Max", "Min"):
            yield case(op, left, right)
        yield case("Div", left, positive(*right))
        yield case("Pow", positive(*left), right)
    for op in ("Sum", "Mean", "Max"):
        yield case(op, (2, 3), (3,), (2, 1))
    for exponent in (np.array(2.0), np.array([3.0]), np.array(3), np.array([0.0, 1, 2, 3])):
        yield case("Pow", (3, 4), exponent)
    yield case("Where", np.array([[True], [False], [True]]), (2, 3, 4), ())
    yield case("Where", np.arange(12).reshape(3, 4) % 3 == 0, (4,), (3, 1))


def products():
    for left, right in [
        ((3, 4), (4, 2)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 2)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((2, 2, 3, 4), (2, 2, 4, 3)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
    ]:
        yield case("MatMul", left, right)
    for flip_a, a in enumerate([(3, 4), (4, 3)]):
        for flip_b, b in enumerate([(4, 2), (2, 4)]):
            yield case("Gemm", a, b, (2,), transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0)
    for bias in ((), (3, 1), (3, 2)):
        yield case("Gemm", (3, 4), (4, 2), bias)
    yield case("Gemm", (3, 4), (4, 2))
    yield case("Einsum", (2, 3, 4), (2, 5, 4), equation="bqd,bkd->bqk")
    yield case("Einsum", (2, 3, 4), (2, 4, 2), equation="...ij,...jk->...ki")


def reductions():
    for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"):
        yield case(f"Reduce{kind}", (2, 3, 4), ints(-1))
        yield case(f"Reduce{kind}", (2, 3, 4), ints(2, 0), keepdims=0)
        yield case(f"Reduce{kind}", (2, 3), keepdims=0)
    yield case("ReduceSum", (2, 3), noop_with_empty_axes=1)
    for op in ("GlobalAveragePool", "GlobalMaxPool"):
        yield case(op, (2, 3, 2, 4))
        yield case(op, (2, 3, 4))
    for op in ("Softmax", "LogSoftmax", "LpNormalization"):
        yield case(op, (2, 3, 4))
        yield case(op, (2, 3, 4), axis=1)
    yield case("LpNormalization", (3, 4), p=1)
    yield case("CumSum", (3, 4), np.array(1))
    yield case("CumSum", (3, 4), np.array(0), reverse=1, exclusive=1)


def movements():
    yield case("Reshape", (2, 3, 4), ints(0, -1, 2))
    yield case("Flatten", (2, 3, 4), axis=2)
    yield case("Squeeze", (2, 1, 4), ints(1))
    yield case("Squeeze", (2, 1, 4))
    yield case("Unsqueeze", (2, 4), ints(0, -1))
    yield case("Transpose", (2, 3, 4))
    yield case("Transpose", (2, 3, 4), perm=[1, 2, 0])
    yield case("SpaceToDepth", (2, 2, 2, 4), blocksize=2)
    for mode in ("DCR", "CRD"):
        yield case("DepthToSpace", (2, 8, 1, 3), blocksize=2, mode=mode)
    yield case("Expand", (3, 1), ints(2, 1, 4))
    yield case("Tile", (2, 3, 2), ints(2, 1, 3))
    yield case("Concat", (2, 3), (2, 1), (2, 2), axis=-1)
    yield case("Concat", (2, 3), (1, 3), axis=0)
    yield case("Split", (2, 5), ints(1, 3, 1), axis=1, outputs=3)
    yield case("Split", (5, 2), num_outputs=2, outputs=2)
    yield case("Trilu", (2, 3, 3))
    yield case("Trilu", (3, 4), np.array(1), upper=0)


def indexing():
    end = np.iinfo(np.int64).max
    yield case("Slice", (4, 5), ints(1), ints(3))
    yield case("Slice", (4, 5), ints(-3, 1), ints(end, -1), ints(-1, 0))
    yield case("Slice", (4, 5), ints(-9), ints(9), ints(1), ints(1))
    yield case("Slice", (4, 5), ints(1), ints(end), ints(1), ints(2))
    yield case("Slice", (4, 5), ints(-1), ints(-end), ints(0), ints(-1))
    yield case("Gather", (5, 3), np.array([[1, 4], [1, -1]]))
    yield case("Gather", (2, 4, 3), np.array([3, 0, 3], np.int32), axis=1)
    yield case("Gather", (2, 4, 3), np.array(0), axis=1)
    yield case("Gather", (2, 4), ints(-1), axis=-1)
    yield case("GatherElements", (3, 4), np.array([[0, 0], [3, -1], [1, 2]]), axis=1)
    yield case("TopK", (4, 3), ints(2), axis=0, outputs=2)
    yield case("GatherND", (3, 4, 2), np.array([[0, 1], [2, 3], [0, 1]]))
    yield case("GatherND", (2, 4, 2), np.array([[1], [3]]), batch_dims=1)
    yield case("ScatterND", (4, 3), np.array([[2], [0]]), (2, 3))
    yield case("ScatterND", (4, 3), np.array([[2], [0]]), (2, 3), reduction="add")
    yield case("ScatterND", (3, 4, 2), np.array([[[2, -1], [-3, 1]]]), (1, 2, 2))
    yield case("Pad", (3, 4), ints(1, 0, 2, 1))
    yield case("Pad", (3, 4), ints(-1, 2), np.array(1.5), ints(1))
    for mode in ("reflect", "edge"):
        yield case("Pad", (2, 3, 4), ints(0, 1, 2, 0, 2, 1), mode=mode)
    scales = np.array([1, 1, 2, 1.5], np.float32)
    for mode in ("nearest", "linear", "cubic"):
        yield case("Resize", (2, 2, 3, 4), None, scales, mode=mode)
    corners = {"coordinate_transformation_mode": "align_corners"}
    yield case("Resize", (1, 2, 5, 3), None, None, ints(1, 2, 3, 4), mode="linear", **corners)


def normalizations():
    statistics = (np.array([0.3, -0.2, 0.1]), np.array([0.5, 1.0, 2.0]))
    for shape in ((4, 3), (2, 3, 4), (2, 3, 2, 2)):
        yield case("BatchNormalization", shape, (3,), (3,), *statistics, epsilon=0.1)
    yield case("LayerNormalization", (2, 3, 4), (4,), (4,), free=(0, 1))
    yield case("LayerNormalization", (2, 3, 4), (3, 4), axis=1, epsilon=0.1)
    yield case("InstanceNormalization", (2, 3, 2, 3), (3,), (3,), epsilon=0.1)


def windows():
    image, free = (2, 4, 6, 7), {"free": (0, 2, 3)}
    for weight, attrs in [
        ((3, 4, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((3, 4, 3, 3), {}),
        ((9, 4, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((3, 4, 1, 1), {}),
        ((3, 4, 1, 1), {"strides": [2, 2]}),
        ((3, 4, 1, 1), {"pads": [1, 0, 0, 2]}),
        ((3, 4, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((3, 4, 2, 3), {"strides": [3, 1], "pads": [0, 2, 1, 0]}),
        ((3, 4, 3, 2), {"dilations": [2, 3], "pads": [2, 1, 2, 1]}),
        ((3, 4, 2, 2), {"dilations": [2, 1], "strides": [1, 3]}),
        ((3, 4, 6, 7), {}),
        ((6, 2, 3, 3), {"group": 2, "pads": [1, 1, 1, 1]}),
        ((4, 2, 1, 1), {"group": 2}),
        ((4, 1, 5, 5), {"group": 4, "pads": [2, 2, 2, 2]}),
        ((8, 1, 3, 3), {"group": 4, "strides": [2, 1], "pads": [1, 1, 1, 1]}),
        ((3, 4, 2, 4), {"auto_pad": "SAME_LOWER"}),
        ((3, 4, 3, 3), {"auto_pad": "VALID", "strides": [2, 2]}),
    ]:
        yield case("Conv", image, weight, weight[:1], **free, **attrs)
    yield case("Conv", image, (3, 4, 3, 3), free=(0,), auto_pad="SAME_UPPER", strides=[2, 2])
    yield case("Conv", (2, 3, 9), (2, 3, 3), free=(0, 2), strides=[2], pads=[1, 1])
    yield case("Conv", (2, 3, 9), (2, 3, 3), free=(0, 2), dilations=[2], pads=[4, 0])
    yield case("Conv", (2, 2, 3, 4, 4), (2, 2, 2, 3, 2), free=(0, 2, 3, 4), strides=[1, 1, 2])
    small = (2, 4, 3, 4)
    yield case("ConvTranspose", small, (4, 3, 2, 2), (3,), **free, strides=[2, 2])
    uneven = {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 0]}
    yield case("ConvTranspose", small, (4, 1, 3, 3), **free, group=2, **uneven)
    for op in ("MaxPool", "AveragePool"):
        for attrs in [
            {"kernel_shape": [2, 2], "strides": [2, 2]},
            {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
            {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1]},
            {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
            {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER"},
        ]:
            yield case(op, (2, 2, 6, 7), **free, **attrs)
        yield case(op, (2, 2, 7), free=(0, 2), kernel_shape=[3], strides=[2])
    yield case("MaxPool", (2, 2, 6, 7), kernel_shape=[2, 2], dilations=[2, 1])
    counted = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "count_include_pad": 1}
    yield case("AveragePool", (2, 2, 6, 7), **free, **counted)
    yield case("AveragePool", (2, 2, 6, 7), **free, **counted, ceil_mode=1)


def composites():
    for op in ("Mish", "Selu", "Celu", "Softsign", "ThresholdedRelu"):
        yield case(op, (3, 4))
    for approximate in ("none", "tanh"):
        yield case("Gelu", (3, 4), opset=20, approximate=approximate)
    yield case("Swish", (3, 4), opset=24, alpha=1.5)
    yield case("GroupNormalization", (2, 4, 2, 3), (4,), (4,), opset=21, num_groups=2)
    yield case("RMSNormalization", (2, 3, 4), (4,), opset=23)
    heads = [(2, 2, 3, 4)] * 3
    yield case("Attention", *heads, opset=23, free=(0,))
    yield case("Attention", *heads, opset=23, free=(0,), is_causal=1)
    yield case("Attention", *[(2, 3, 4)] * 3, opset=23, free=(0,), q_num_heads=2, kv_num_heads=2)
    angles = np.arange(12.0).reshape(2, 3, 2)
    yield case("RotaryEmbedding", heads[0], np.cos(angles), np.sin(angles), opset=23, free=(0,))


FAMILIES = (
    *(elementwise, broadcasting, products, reductions, movements),
    *(indexing, normalizations, windows, composites),
)
CASES = [item for family in FAMILIES for item in family()]
