"""Rounding as a correct back end may do it, drawn at random and made a little worse.

How far a few such runs stray from the reference shows what rounding can do to each element of this
model on these inputs, through cancellation, long sums and ties. Sizes are in units of u, the
largest relative error of one rounding.
"""

import functools
import math
from typing import Any

import numpy as np
import onnx

from arctune.graph.nodes import attribute
from arctune.ops import DOMAIN
from arctune.ops.hints import growth
from arctune.validation.operators import MOVES
from arctune.validation.tensors import HALVES, Values, is_float, roundoff, widened
from arctune.validation.uses import kind_of, uses_of

_EXACT = MOVES | {
    *("GatherElements", "GatherND", "MaxPool", "GlobalMaxPool", "TopK", "Pad", "OneHot", "Range"),
    *("DepthToSpace", "SpaceToDepth", "Compress", "NonZero", "Unique", "Hardmax", "EyeLike"),
}
# IEEE 754 rounds these once, so they are exact wherever the result can be stored.
_ROUNDED_ONCE = {
    *("Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Cast", "CastLike", "Mod"),
    *("LeakyRelu", "PRelu", "DequantizeLinear", "Dropout"),
}
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
# These are exact on whole numbers, as when a mask is counted.
_SUMS = {*_PRODUCTS, "Sum", "CumSum", "ReduceSum", "ScatterND", "ScatterElements"}
_SOFTMAXES = {"Softmax", "LogSoftmax"}
# Runtimes approximate these to an absolute error: times 1, or times the input.
_SATURATING = {
    *("Sigmoid", "Tanh", "Erf", "Softplus", "Elu", "Selu", "Celu", "HardSigmoid", "Sin", "Cos"),
    *("Log", "LSTM", "GRU", "RNN", "SoftmaxCrossEntropyLoss", "ReduceLogSumExp"),
    *("HannWindow", "HammingWindow", "BlackmanWindow"),
}
_GATED = {"Gelu", "Mish", "Swish", "HardSwish", "QuickGelu", "FastGelu", "BiasGelu"}
# Their error follows the tensor's usual size and not each element's, from an angle or a coordinate.
_SPREADING = {"DFT", "STFT", "Resize", "Upsample", "GridSample", "RoiAlign", "AffineGrid"}
_HALF_STEP = 2.0**-25  # the largest error in rounding to a subnormal float16
_POOL = (
    262_147  # Slices of this much noise cost less than new noise. A prime fits no tensor's rows.
)


class Rounding:
    """The draw of that number. `gpu` adds a GPU's shortcuts."""

    def __init__(self, number: int, gpu: bool = False) -> None:
        self._random, self._gpu = np.random.default_rng(number), gpu
        self._by_value = number % 2 == 1
        self._skips_halves = number % 4 == 2  # A runtime may keep half precision in float32.

    def disturbed(self, node: onnx.NodeProto, inputs: Values, outputs: int) -> Values:
        """A node's inputs, moved as much as the rounding inside the node amounts to.

        `outputs` counts the elements that the node makes.
        """
        op, floats = kind_of(node), _floats(node, inputs)
        if not floats or op in _EXACT | _SOFTMAXES or _rounds_once(op, floats):
            return inputs
        u = _arithmetic_roundoff(floats)
        if node.domain == DOMAIN:
            given = {name: inputs[name] for name in node.input if name}
            return inputs | self._disturbed_by_hints(node, given, u)
        sizes: Values = dict.fromkeys(floats, u * growth(_terms(node, floats, outputs)))
        if op in _PRODUCTS:  # Moving one factor moves every term.
            sizes = {(name := min(list(floats)[:2], key=lambda n: floats[n].size)): sizes[name]}
        elif op not in ("Sum", "Mean") and "Normalization" not in op and "." not in op:
            sizes = {(name := next(iter(floats))): sizes[name]}  # The others are parameters.
        moved = {name: self._scaled(widened(floats[name]), size) for name, size in sizes.items()}
        if op in ("Acos", "Asin", "Atanh"):
            moved = {n: np.where(abs(floats[n]) <= 1, x.clip(-1, 1), x) for n, x in moved.items()}
        return inputs | moved

    def stored(self, node: onnx.NodeProto, tensors: Values, name: str, dtype: Any) -> np.ndarray:
        """An output, with the error of its arithmetic, rounded to `dtype` or near it.

        `tensors` holds the node's inputs and its unrounded outputs.
        """
        op, floats, y = kind_of(node), _floats(node, tensors), tensors[name]
        if self._skips_halves and dtype in HALVES:
            dtype = np.dtype(np.float32)
        if op in _EXACT:
            return y.astype(dtype, copy=False)
        y = widened(y)
        if _rounds_once(op, floats):
            nearest = np.rint(y) if dtype == np.float64 else y.astype(dtype)
            return np.where(y == nearest, nearest, self._near(y, dtype).astype(dtype))
        u = max(_arithmetic_roundoff(floats), min(roundoff(dtype), 2.0**-24))
        terms, floor = self._terms_and_floor(node, tensors, name, y, u)
        error = u * growth(terms)
        if op in _SOFTMAXES and op != "LogSoftmax":  # exp() magnifies its argument's error.
            error = error + u * np.abs(np.log(np.maximum(y, 1e-300)))
        moved = self._near(y, dtype, error)
        moved *= 1 + error * self._noise(
            ()
        )  # common to all elements, as an approximation's bias is
        if np.any(floor):
            moved += floor * self._noise(y.shape)
            if op in ("Sigmoid", "Softplus", "HardSigmoid", "Tanh", "Erf"):
                moved = moved.clip(-1 if op in ("Tanh", "Erf") else 0, np.maximum(y, 1))
        result = np.asarray(moved).astype(dtype)
        if dtype not in (np.float16, np.float64):  # Subnormal numbers may be flushed to 0.
            result[np.abs(result) < np.finfo(np.float32).tiny] = 0
        return result

    def unrounded(self, x: np.ndarray) -> np.ndarray:
        """A value that `x` may be the rounding of."""
        wide = widened(x)
        size = np.maximum(roundoff(x.dtype) * np.abs(wide), _HALF_STEP * (x.dtype == np.float16))
        is_exact = (wide == np.rint(wide)) & (wide != 0)
        moved = np.abs(np.abs(wide) + size / 2 * self._half_noise(x))
        return np.where(is_exact, wide, np.copysign(moved, wide)).astype(np.float32)

    def _near(self, y: np.ndarray, dtype: np.dtype, error: Any = 0) -> np.ndarray:
        """`y` with a relative error, and moved far enough to round to a neighbour in `dtype`."""
        size = roundoff(dtype)
        if dtype == np.float16:  # Its subnormal numbers, which are common, lie further apart.
            size = np.clip(_HALF_STEP / np.abs(y), size, 0.5)
        if dtype in HALVES:
            return np.asarray(y * (1 + (error + size) * self._half_noise(y)))
        return self._scaled(y, error + size)

    def _half_noise(self, x: np.ndarray) -> np.ndarray:
        """Copies of one value round alike, and their errors add up. Every other draw does so."""
        if not self._by_value:
            return self._noise(x.shape)
        return self._noise((_POOL,))[np.asarray(x, np.float32).view(np.uint32) % _POOL]

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        start, size = int(self._random.integers(_POOL)), math.prod(shape)
        noise = _pool()[start : start + min(size, _POOL)]
        return noise.reshape(shape) if size <= _POOL else np.resize(noise, shape)

    def _scaled(self, x: np.ndarray, size: Any) -> np.ndarray:
        factors = np.asarray(size * self._noise(x.shape))
        factors += 1
        factors *= x
        return factors

    def _disturbed_by_hints(self, node: onnx.NodeProto, inputs: Values, u: float) -> Values:
        moved = {}
        for hints, use, names in uses_of(node, inputs):
            floats = (formal for formal, x in use.tensors.items() if is_float(x))
            sizes = dict.fromkeys(floats, u * growth(hints.cancelling_terms(use)))
            sizes |= hints.relative_input_errors(use, u, self._gpu)
            for formal, size in sizes.items():
                moved[names[formal]] = self._scaled(widened(use.tensors[formal]), size)
            for formal, size in hints.absolute_input_errors(use, u).items():
                moved[names[formal]] += size * self._noise(use.tensors[formal].shape)
        return moved

    def _terms_and_floor(
        self, node: onnx.NodeProto, tensors: Values, name: str, y: np.ndarray, u: float
    ) -> tuple[int, Any]:
        """The longest sum in an output, and its absolute error."""
        for hints, use, names in uses_of(node, tensors):
            if output := next((formal for formal in names if names[formal] == name), None):
                return hints.terms(use), hints.absolute_error(use, output, u, self._gpu)
        floats = _floats(node, tensors)
        return _terms(node, floats, y.size), self._absolute_error(node, floats, y, u)

    def _absolute_error(self, node: onnx.NodeProto, floats: Values, y: np.ndarray, u: float) -> Any:
        op = node.op_type
        if op in _SATURATING or op == "LogSoftmax":
            return u * growth(_terms(node, floats, y.size))
        if op in _GATED:
            return 2 * u * np.abs(widened(next(iter(floats.values()))))
        if op in ("Conv", "ConvTranspose") and self._gpu and y.size:
            # Winograd's and Fourier's methods spread each element's error over its neighbours.
            return 8 * u * math.sqrt(np.mean(y * y))
        if (
            op in _SPREADING
            and y.size
            and attribute(node, "mode", "nearest" * (op == "Resize")) != "nearest"
        ):
            return u * max(*_shape(floats), 16) / 2 * math.sqrt(np.mean(y * y))
        return 0


@functools.cache
def _pool() -> np.ndarray:
    """From 1 to 2 in size, of either sign: never so small that rounding takes it back."""
    noise = np.random.default_rng(0).uniform(-1, 1, 2 * _POOL)
    return noise + np.copysign(1, noise)


def _floats(node: onnx.NodeProto, inputs: Values) -> Values:
    return {name: inputs[name] for name in node.input if is_float(inputs.get(name))}


def _arithmetic_roundoff(floats: Values) -> float:
    """Half precision is stored, but computed in float32."""
    return 2.0**-53 if any(x.dtype == np.float64 for x in floats.values()) else 2.0**-24


def _rounds_once(op: str, floats: Values) -> bool:
    if op in _SUMS:
        return all(_is_whole(x.ravel()[:64]) and _is_whole(x) for x in floats.values())
    return op in _ROUNDED_ONCE


def _is_whole(x: np.ndarray) -> bool:
    return bool(np.all(x == np.rint(x)))


def _shape(floats: Values, position: int = 0) -> tuple[int, ...]:
    """Of a float input, or of the last if there are fewer."""
    shapes = [x.shape for x in floats.values()]
    return (shapes[min(position, len(shapes) - 1)] if shapes else ()) or (1,)


def _terms(node: onnx.NodeProto, floats: Values, outputs: int) -> int:
    """The length of the longest sum in a node that makes `outputs` elements, or a bound on it."""
    op, shape = node.op_type, _shape(floats)
    if op.startswith("Reduce") or op.endswith("Loss"):
        return math.prod(shape) // max(outputs, 1) + op.endswith("Loss") * shape[1 % len(shape)]
    if op == "MatMul":
        return shape[-1]
    if op == "Gemm":
        return shape[0 if attribute(node, "transA", 0) else -1]
    if op in ("Conv", "ConvTranspose"):
        kernel = _shape(floats, 1)
        return math.prod(kernel[2:]) * (kernel[1] if op == "Conv" else kernel[0])
    if "Softmax" in op:
        return max(shape[attribute(node, "axis", -1)], shape[-1])
    if op.endswith("Pool") and (kernel := attribute(node, "kernel_shape")):
        return math.prod(kernel)
    if op.startswith(("Global", "Instance", "GroupNorm")):
        return math.prod(shape[2:])
    if op in _SATURATING | _GATED or op in ("Exp", "Pow", "Adagrad", "BatchNormalization"):
        return 1 if op not in ("LSTM", "GRU", "RNN") else _shape(floats, 1)[-1]
    if op == "LayerNormalization":
        return math.prod(shape[attribute(node, "axis", -1) :])
    if op in ("Sum", "Mean", "Acos", "Asin", "Atan", "Tan", "Resize"):
        return 16
    return max(shape)
