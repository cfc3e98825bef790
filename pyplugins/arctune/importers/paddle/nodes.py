"""Paddle's ops as arctune nodes, with the casts and reshapes that keep Paddle's outputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from arctune.errors import InputError
from arctune.importers.paddle.pir import Value
from arctune.ops import make_node

_NO_MARGIN = {"margin1": 1.0, "margin2": 0.0, "margin3": 0.0, "scale": 1.0}


@dataclass(frozen=True)
class Taken:
    """A Paddle op. None stands for an optional tensor that it lacks."""

    kind: str
    operands: list[Any]
    results: list[Any]
    attributes: dict[str, Any]


class Writer:
    """Collects nodes. Those whose results nothing reads are dropped later."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.wanted = wanted

    def op(self, op_type: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        out = out or f"arctune.{op_type}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [out], **attributes))
        return out

    def ours(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[str]:
        name = f"arctune.{op_type}.{len(self.nodes)}"
        names = [f"{name}.{position}" for position in range(outputs)]
        self.nodes.append(make_node(op_type, inputs, names, name, **attributes))
        return names

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def constant(self, value: Any) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def cast(self, value: Value, element_type: int) -> str:
        if value.element_type == element_type:
            return value.name
        return self.op("Cast", value.name, to=element_type)

    def swap_with_last(self, name: str, axis: int, rank: int) -> str:
        order = list(range(rank))
        order[axis], order[-1] = order[-1], order[axis]
        return name if order == sorted(order) else self.op("Transpose", name, perm=order)

    def give(self, result: Value, name: str, element_type: int) -> None:
        """Defines `result` from a value of the given type."""
        if result.element_type == element_type:
            self.op("Identity", name, out=result.name)
        else:
            self.op("Cast", name, to=result.element_type, out=result.name)


def _accumulator(value: Value) -> int:
    return TensorProto.DOUBLE if value.element_type == TensorProto.DOUBLE else TensorProto.FLOAT


def _hard(w: Writer, label: Value) -> str:
    return (
        label.name if label.element_type == TensorProto.INT32 else w.cast(label, TensorProto.INT64)
    )


def _softmax(w: Writer, op: Taken) -> None:
    (x,) = op.operands
    (y,) = w.ours("Softmax", x.name, axis=op.attributes["axis"])
    w.give(op.results[0], y, x.element_type)


def _cross_entropy(w: Writer, op: Taken) -> None:
    """Paddle's loss keeps the class axis, with size 1."""
    (x, label), (softmax, loss), given = op.operands, op.results, op.attributes
    axis, rank, wide = given["axis"], len(x.shape), _accumulator(x)
    soft, from_logits = given["soft_label"], given["use_softmax"]
    rows = w.swap_with_last(x.name, axis, rank)
    labels = w.cast(label, x.element_type) if soft else _hard(w, label)
    if len(label.shape) == rank:
        labels = w.swap_with_last(labels, axis, rank)
    probabilities, ignore = x.name, {"ignore_index": given["ignore_index"]}
    if not from_logits:
        (losses,) = w.ours("CrossEntropy", rows, labels, soft_label=soft, **ignore)
    elif soft:  # The logarithm of a softmax would lose the probabilities that underflow.
        logits, weights = (w.op("Cast", name, to=wide) for name in (rows, labels))
        terms = w.op("Mul", weights, w.op("LogSoftmax", logits, axis=-1))
        losses = w.op("Neg", w.op("ReduceSum", terms, w.integers(-1), keepdims=0))
        (probabilities,) = w.ours("Softmax", x.name, axis=axis)
    else:
        count = 1 + (softmax.name in w.wanted)
        losses, *rest = w.ours(
            "MarginCrossEntropy", rows, labels, outputs=count, **_NO_MARGIN, **ignore
        )
        probabilities = w.swap_with_last(rest[0], axis, rank) if rest else x.name
    w.give(softmax, probabilities, x.element_type)
    w.give(loss, w.swap_with_last(w.op("Unsqueeze", losses, w.integers(-1)), axis, rank), wide)


def _label_smooth(w: Writer, op: Taken) -> None:
    """A part of cross_entropy(label_smoothing=...) that paddle2onnx lacks."""
    label, prior = op.operands
    epsilon, dtype = op.attributes["epsilon"], label.element_type
    kept, spread = (w.op("Cast", w.constant(x), to=dtype) for x in (1 - epsilon, epsilon))
    if prior:
        floor = w.op("Mul", spread, w.op("Reshape", prior.name, w.integers(-1)))
    else:
        floor = w.op("Div", spread, w.op("Cast", w.op("Shape", label.name, start=-1), to=dtype))
    w.give(op.results[0], w.op("Add", w.op("Mul", label.name, kept), floor), dtype)


def _margin_cross_entropy(w: Writer, op: Taken) -> None:
    (x, label), (softmax, loss), given = op.operands, op.results, op.attributes
    if given["nranks"] != 1:
        raise InputError(
            f"margin_cross_entropy was saved on rank {given['rank']} of {given['nranks']}, so the "
            "program holds only some of the classes. Save it from one process, with all of them."
        )
    count, margins = 1 + (softmax.name in w.wanted), {name: given[name] for name in _NO_MARGIN}
    losses, *rest = w.ours("MarginCrossEntropy", x.name, _hard(w, label), outputs=count, **margins)
    if rest:
        w.give(softmax, rest[0], x.element_type)
    w.give(loss, w.op("Unsqueeze", losses, w.integers(-1)), _accumulator(x))


def _shuffle_batch(w: Writer, op: Taken) -> None:
    """To Paddle, a vector is one row."""
    x, seed = op.operands
    is_vector = len(x.shape) == 1
    out, order, next_seed = w.ours(
        "ShuffleBatch",
        w.op("Unsqueeze", x.name, w.integers(0)) if is_vector else x.name,
        seed and w.cast(seed, TensorProto.INT64),
        outputs=3,
        startup_seed=op.attributes["startup_seed"],
    )
    w.give(op.results[0], w.op("Squeeze", out, w.integers(0)) if is_vector else out, x.element_type)
    w.give(op.results[1], order, TensorProto.INT64)
    w.give(op.results[2], next_seed, TensorProto.INT64)


def _adagrad(w: Writer, op: Taken) -> None:
    param, grad, moment, rate, master = op.operands
    master, wide = master if op.attributes["multi_precision"] else None, _accumulator(param)
    results = w.ours(
        "Adagrad",
        param.name,
        w.cast(grad, param.element_type),
        w.cast(moment, wide),
        w.cast(rate, wide),
        None,
        master and w.cast(master, wide),
        outputs=3 if master else 2,
        epsilon=op.attributes["epsilon"],
    )
    types = (param.element_type, wide, wide)
    for result, name, element_type in zip(op.results, results, types, strict=False):
        w.give(result, name, element_type)
    if op.results[2] and op.operands[4] and not master:
        w.give(op.results[2], op.operands[4].name, op.operands[4].element_type)


CONVERTERS: dict[str, Callable[[Writer, Taken], None]] = {
    "softmax": _softmax,
    "cross_entropy_with_softmax": _cross_entropy,
    "label_smooth": _label_smooth,
    "margin_cross_entropy": _margin_cross_entropy,
    "shuffle_batch": _shuffle_batch,
    "adagrad": _adagrad,
}
