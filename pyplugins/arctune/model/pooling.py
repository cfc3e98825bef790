"""From a tensor of tokens or pixels to one vector for each row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.edits import unit_rows

# The weights of these sum to 1, so an affine map of the tokens is that map of the result.
_AVERAGES = ("mean", "first", "last", "weighted_mean")
_FAR_BELOW = 1e30


def _gelu(b: Builder, x: str) -> str:
    return b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", b.op("Erf", b.op("Mul", x, 0.5**0.5)), 1.0))


# By the names of PyTorch's modules, whose default settings are also ONNX's.
ACTIVATIONS: dict[str, Callable[[Builder, str], str]] = {
    "Identity": lambda b, x: x,
    "Tanh": lambda b, x: b.op("Tanh", x),
    "Sigmoid": lambda b, x: b.op("Sigmoid", x),
    "ReLU": lambda b, x: b.op("Relu", x),
    "LeakyReLU": lambda b, x: b.op("LeakyRelu", x),
    "ELU": lambda b, x: b.op("Elu", x),
    "Softplus": lambda b, x: b.op("Softplus", x),
    "SiLU": lambda b, x: b.op("Mul", x, b.op("Sigmoid", x)),
    "Mish": lambda b, x: b.op("Mul", x, b.op("Tanh", b.op("Softplus", x))),
    "GELU": _gelu,
}


@dataclass(frozen=True, eq=False)
class Dense:
    """activation(x @ weight.T + bias), and with `residual` also x, or x @ shortcut.T."""

    name: str
    weight: np.ndarray
    bias: np.ndarray | None
    activation: str
    residual: bool = False
    shortcut: np.ndarray | None = None

    def add(self, b: Builder, x: str) -> str:
        def weight(hint: str, value: np.ndarray) -> str:
            return b.initializer(b.name(f"{self.name}.{hint}"), np.ascontiguousarray(value))

        y = b.op("MatMul", x, weight("weight", self.weight.T))
        y = y if self.bias is None else b.op("Add", y, weight("bias", self.bias))
        y = ACTIVATIONS[self.activation](b, y)
        if self.shortcut is not None:
            x = b.op("MatMul", x, weight("residual", self.shortcut.T))
        return b.op("Add", y, x) if self.residual else y


@dataclass(frozen=True)
class Normalize:
    def add(self, b: Builder, x: str) -> str:
        return unit_rows(b, x)


@dataclass(frozen=True)
class Truncate:
    width: int

    def add(self, b: Builder, x: str) -> str:
        return b.op("Slice", x, [0], [self.width], [1])


Layer = Dense | Normalize | Truncate


@dataclass(frozen=True)
class Pooling:
    """`modes` side by side, then `layers`. The first `skipped` tokens are left out."""

    modes: tuple[str, ...] = ("mean",)
    skipped: int = 0
    layers: tuple[Layer, ...] = ()

    @property
    def is_average(self) -> bool:
        return len(self.modes) == 1 and self.modes[0] in _AVERAGES

    def add(self, b: Builder, tensor: str, feature_axis: int, mask: str | None) -> str:
        x = self.pool(b, tensor, feature_axis, mask)
        for layer in self.layers:
            x = layer.add(b, x)
        return x

    def pool(self, b: Builder, tensor: str, feature_axis: int, mask: str | None) -> str:
        """float32 [batch, width], before the layers. `mask` is [batch, tokens]."""
        x, rank = b.cast(tensor, np.float32), b.rank(tensor)
        if rank == 2:
            return x
        if rank == 3:
            x = b.op("Transpose", x, perm=[0, 2, 1]) if feature_axis == 1 else x
            parts = [_over_tokens(b, x, mode, mask, self.skipped) for mode in self.modes]
        elif set(self.modes) <= {"mean", "max"}:
            axes = [axis for axis in range(1, rank) if axis != feature_axis]
            parts = [b.op(f"Reduce{mode.title()}", x, axes, keepdims=0) for mode in self.modes]
        else:
            raise InputError(
                f"Pooling by '{self.modes[0]}' needs [batch, tokens, width]; '{tensor}' is a map."
            )
        return parts[0] if len(parts) == 1 else b.op("Concat", *parts, axis=1)


def _over_tokens(b: Builder, x: str, mode: str, mask: str | None, skipped: int) -> str:
    if not skipped and (mode == "first" or (mode == "last" and not mask)):
        return b.op("Gather", x, b.const(0 if mode == "first" else -1, np.int64), axis=1)
    if not skipped and not mask and mode in ("mean", "max"):
        return b.op(f"Reduce{mode.title()}", x, [1], keepdims=0)

    mask = mask or b.op("Expand", b.const(1, np.float32), b.op("Shape", x, end=2))
    present = b.op("Unsqueeze", b.cast(mask, np.float32), [2])
    weights = present
    if skipped or mode in ("last", "weighted_mean"):
        position = b.op("CumSum", present, np.array(1, np.int64))  # from 1

        def where(test: str, limit: str | float) -> str:
            return b.op("Mul", weights, b.cast(b.op(test, position, limit), np.float32))

        weights = where("Greater", float(skipped))
        if mode == "first":
            weights = where("Less", skipped + 1.5)
        elif mode == "last":
            weights = where("GreaterOrEqual", b.op("ReduceSum", present, [1]))
        elif mode == "weighted_mean":
            weights = b.op("Mul", weights, position)
    if mode == "max":
        penalty = b.op("Mul", b.op("Sub", weights, 1.0), _FAR_BELOW)
        return b.op("ReduceMax", b.op("Add", x, penalty), [1], keepdims=0)
    count = b.op("Max", b.op("ReduceSum", weights, [1], keepdims=0), 1.0)
    count = b.op("Sqrt", count) if mode == "mean_sqrt_length" else count
    return b.op("Div", b.op("ReduceSum", b.op("Mul", x, weights), [1], keepdims=0), count)
