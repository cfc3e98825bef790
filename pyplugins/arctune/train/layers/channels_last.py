"""Moves convolutions, and what lies between them, to the layout that tensor cores read."""

from collections.abc import Sequence

import onnx

from arctune.autodiff.registry import Call
from arctune.autodiff.rules.windows import Window, window_of
from arctune.graph import symbolic
from arctune.graph.builder import Builder
from arctune.graph.nodes import ELEMENTWISE, attribute, attributes
from arctune.ops.layers import LAYER_DOMAIN, MOST_TAPS, layer
from arctune.train.layers.wiring import Wiring

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def put_channels_last(b: Builder, outputs: Sequence[str]) -> None:
    """Each image that moves keeps its name as a Transpose, which goes if nothing reads it."""
    mover = _Mover(b)
    methods = {
        "Conv": mover.conv,
        "MaxPool": mover.max_pool,
        "BatchNormalization": mover.batch_normalization,
        "GlobalAveragePool": mover.mean,
        "ReduceMean": mover.mean,
        "Concat": mover.concat,
        "Transpose": mover.transpose,
    } | dict.fromkeys(ELEMENTWISE, mover.elementwise)
    for node in Wiring(b, outputs).find(*methods):
        follows = any(name in mover.moved for name in node.input)
        known = all(b.info(name).shape is not None for name in node.input if name)
        if known and len(node.output) == 1 and (follows or node.op_type in ("Conv", "Transpose")):
            shape = b.shape(node.output[0])
            with b.replacing(node):
                if not methods[node.op_type](node, shape):
                    b.add(node)


def _permuted(b: Builder, x: str, perm: Sequence[int]) -> str:
    """A Reshape, which copies nothing, where only axes of size 1 move."""
    shape = b.shape(x)
    long = [axis for axis in perm if shape[axis] != 1]
    if long == sorted(long):
        return b.reshape(x, [shape[axis] for axis in perm])
    return b.op("Transpose", x, perm=perm)


def _attributes(window: Window, sizes: Sequence, **more: Sequence[int]) -> dict:
    pairs = {"size": sizes, "stride": window.strides, "pad": window.before, **more}
    return {
        f"{name}_{axis}": int(value)
        for name, pair in pairs.items()
        for axis, value in zip("yx", pair, strict=True)
    }


def _convolved(b: Builder, x: str, weight: str, w: Window, sizes: Sequence) -> str:
    pads = list(map(min, w.before, w.after))
    if w.before != w.after:  # cuDNN pads both ends alike
        rest = [[0, side[0] - pads[0], side[1] - pads[1], 0] for side in (w.before, w.after)]
        x = b.op("Pad", x, rest[0] + rest[1])
    return layer(
        b, "Convolution", x, weight, **_attributes(w, sizes, pad=pads, dilation=w.dilations)
    )


class _Mover:
    """Each method defines its node's output and returns its name, or declines with None."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.moved: dict[str, str] = {}  # an image's channels-last form
        self._unbiased: dict[str, tuple[str, str]] = {}  # that form before its bias, and the bias

    def conv(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str | None:
        """Of those along one axis, only the depthwise move: their standard gradient is slow."""
        b, (x, weight), bias = self.b, node.input[:2], "".join(node.input[2:])
        filters, channels, *taps = b.shape(weight)
        is_depthwise, is_line = channels == 1 and filters == b.shape(x)[1], len(taps) == 1
        static = symbolic.is_concrete(b.shape(x)[1:] + b.shape(weight) + shape[1:])
        if not (static and (len(taps) == 2 or (is_line and is_depthwise))):
            return None
        w = window_of(b, Call(node, (), (), "cuda"), [int(size) for size in taps])
        if is_line:
            x, weight = (b.op("Unsqueeze", name, [2]) for name in (x, weight))
            w = Window(
                [1, *w.kernel], [1, *w.strides], [1, *w.dilations], [0, *w.before], [0, *w.after]
            )
        x, sizes = self._last(x), (1, *shape[2:])[-2:]
        if is_depthwise and max(w.dilations) == 1:
            weight = _permuted(b, weight, [1, 2, 3, 0])
            y = layer(b, "Depthwise", x, weight, **_attributes(w, sizes))
        else:
            y = _convolved(b, x, _permuted(b, weight, _TO_LAST), w, sizes)
        if bias:
            self._unbiased[node.output[0]] = y, bias
            y = b.op("Add", y, bias)
        if is_line:
            return b.op("Squeeze", _permuted(b, y, _TO_FIRST), [2], out=node.output[0])
        return self._define(node, y)

    def max_pool(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str | None:
        b, x, taps = self.b, node.input[0], attribute(node, "kernel_shape")
        if attribute(node, "auto_pad", "").startswith("SAME") or max(taps) > MOST_TAPS:
            return None
        window = window_of(b, Call(node, (), (), "cuda"), taps)
        if max(window.dilations) > 1 or not symbolic.is_concrete(b.shape(x)[1:] + shape[1:]):
            return None
        x, bias = self._unbiased.get(x, (self.moved[x], ""))  # which is cheaper to add afterwards
        settings = _attributes(window, shape[2:], taps=taps)
        y, _ = b.multi("MaxPooling", [x], 2, LAYER_DOMAIN, **settings)
        return self._define(node, b.op("Add", y, bias) if bias else y)

    def batch_normalization(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str | None:
        b, (x, scale, bias, mean, variance) = self.b, node.input
        if attribute(node, "training_mode") or any(b.dtype(v) != "float32" for v in node.input):
            return None
        deviation = b.op("Sqrt", b.op("Add", variance, attribute(node, "epsilon", 1e-5)))
        scaled = b.op("Mul", b.op("Sub", self.moved[x], mean), b.op("Div", scale, deviation))
        return self._define(node, b.op("Add", scaled, bias))

    def mean(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str | None:
        if node.op_type == "ReduceMean":
            axes = self.b.value(node.input[1]) if any(node.input[1:]) else None
            if axes is None or sorted(axes % 4) != [2, 3]:
                return None
        x = self.moved[node.input[0]]
        if len(shape) == 4:
            return self._define(node, self.b.op("ReduceMean", x, [1, 2]))
        return self.b.op("ReduceMean", x, [1, 2], keepdims=0, out=node.output[0])

    def concat(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str:
        axis = _TO_LAST.index(attribute(node, "axis") % 4)
        return self._define(node, self.b.op("Concat", *map(self._last, node.input), axis=axis))

    def transpose(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str | None:
        x, perm = node.input[0], attribute(node, "perm")
        if perm == _TO_FIRST:
            return self._define(node, x)
        if perm == _TO_LAST and x in self.moved:
            return self.b.op("Identity", self.moved[x], out=node.output[0])
        return None

    def elementwise(self, node: onnx.NodeProto, shape: symbolic.Shape) -> str | None:
        b = self.b
        if len(shape) != 4:
            return None
        operands = [self._last(name) if name and b.rank(name) else name for name in node.input]
        return self._define(node, b.op(node.op_type, *operands, **attributes(node)))

    def _last(self, name: str) -> str:
        if name in self.moved:
            return self.moved[name]
        shape = self.b.shape(name)
        if set(shape) == {1}:
            return name
        return _permuted(self.b, self.b.reshape(name, (1,) * (4 - len(shape)) + shape), _TO_LAST)

    def _define(self, node: onnx.NodeProto, last: str) -> str:
        self.moved[node.output[0]] = last
        return self.b.op("Identity", _permuted(self.b, last, _TO_FIRST), out=node.output[0])
