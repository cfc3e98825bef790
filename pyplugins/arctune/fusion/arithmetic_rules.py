"""What arithmetic, comparisons and reductions do to sampled fields.

Samples speak for the values between them only where a function is continuous. So a comparison of
source values is noted as a branch, and labels and positions pass only through polynomials and
tests whose answer is the same for every valid label.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from arctune.fusion import formulas
from arctune.fusion.probe import Probe
from arctune.fusion.scope import FLOATS, HALVES
from arctune.fusion.sites import (
    OTHER,
    TARGET,
    Field,
    NotUnderstood,
    close,
    follows,
    merged,
)
from arctune.graph.nodes import attribute


def _folding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_POLYNOMIAL: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sum": _folding(np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Where": np.where,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_SMOOTH: dict[str, Callable[..., Any]] = {
    "Div": np.divide,
    "Reciprocal": np.reciprocal,
    "Pow": np.float_power,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Cos": np.cos,
    "Sin": np.sin,
    "Acos": np.arccos,
    "Asin": np.arcsin,
    "Atan": np.arctan,
}
_BENT: dict[str, Callable[..., Any]] = {
    "Max": _folding(np.maximum),
    "Min": _folding(np.minimum),
    "Relu": lambda x: np.maximum(x, 0),
    "Abs": np.abs,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


def _applied(node: NodeProto, function: Callable[..., Any], fields: list[Field]) -> Field:
    samples = np.asarray(function(*(field.samples for field in fields)))
    samples = samples.astype(np.int64) if samples.dtype == bool else samples
    steps = formulas.applied(node.op_type, [field.formula() for field in fields])
    return Field(samples, merged([field.tags for field in fields]), follows(fields), steps)


def _polynomial(p: Probe, node: NodeProto, _name: str) -> Field:
    fields = p.fields(node.input)
    if node.op_type == "Where" and "index" in fields[0].follows:
        raise NotUnderstood("tests a label's value")
    return _applied(node, _POLYNOMIAL[node.op_type], fields)


def _smooth(p: Probe, node: NodeProto, name: str) -> Field:
    fields = p.fields(node.input)
    if "index" in follows(fields) or p.type(name) not in FLOATS:
        raise NotUnderstood(f"takes {node.op_type} of a label or a position")
    return _applied(node, _SMOOTH[node.op_type], fields)


def _bent(p: Probe, node: NodeProto, _name: str) -> Field:
    fields = p.fields(filter(None, node.input))
    ceilings = fields if node.op_type == "Min" else []
    if node.op_type != "Clip":
        result = _applied(node, _BENT[node.op_type], fields)
    else:
        bounds = [*node.input[1:], "", ""]
        low, high = (
            p.field(name) if name else Field(np.asarray(default), ())
            for name, default in zip(bounds, (-math.inf, math.inf), strict=False)
        )
        result = _applied(
            node, lambda x, a, b: np.minimum(np.maximum(x, a), b), [fields[0], low, high]
        )
        lowest, highest, ceilings = low.number(), high.number(), [high]
        if lowest is not None and highest is not None:
            p.clamps.append((lowest, highest))
    if "index" in result.follows:
        label = next((field for field in fields if _is_label(p, field)), None)
        # A fixed ceiling may cut a dynamic number of classes, although not its stand-in.
        may_cut = p.is_dynamic(p.sites.classes) and any(
            (ceiling.number() or math.inf) < 2**31 - 1 for ceiling in ceilings
        )
        if label is None or may_cut or not (result.samples == label.samples).all():
            raise NotUnderstood("clamps a label or a position")
        p.label_uses.add("test")
        return result._replace(samples=label.samples)
    if "source" in result.follows and p.sites.kind != "margin":
        raise NotUnderstood("is clamped")
    return result


def _is_label(p: Probe, field: Field) -> bool:
    return "label" in field.follows and bool((field.samples == p.sites.label).all())


def _is_class(p: Probe, field: Field) -> bool:
    return "label" not in field.follows and bool(
        (field.samples == p.sites.positions[p.sites.axis]).all()
    )


def _branch(p: Probe, field: Field) -> Field:
    if "source" in field.follows:
        p.branches.append(field)
        raise NotUnderstood("changes formula with the value of an entry")
    return field


def _comparison(p: Probe, node: NodeProto, _name: str) -> Field:
    a, b = p.fields(node.input)
    result = _branch(p, _applied(node, _COMPARISONS[node.op_type], [a, b]))
    if "index" not in result.follows:
        return result
    result = result._replace(follows=result.follows - {"index"})
    for x, y in ((a, b), (b, a)):
        bound, is_label = y.number(), _is_label(p, x)
        if node.op_type == "Equal" and is_label and _is_class(p, y):
            p.label_uses.add("equal")
            return result
        is_position = any((x.samples == position).all() for position in p.sites.positions)
        if bound is None or not (is_label or is_position):
            continue
        is_past = is_label and bound >= p.sites.classes and not p.is_dynamic(p.sites.classes)
        if node.op_type == "Equal":
            if bound < 0 or is_past or (is_label and bound == p.ignored):
                p.label_uses.update(["test"] * is_label)
                return result._replace(samples=np.zeros((), np.int64))
        elif bound <= 0 or is_past:
            # From the lowest value to the highest, the answer must not change.
            ends = np.array([0, p.sites.classes - 1 if is_past else 2**62])
            answers = _COMPARISONS[node.op_type](*((ends, bound) if x is a else (bound, ends)))
            if answers[0] == answers[1]:
                p.label_uses.update(["test"] * is_label)
                return result
    raise NotUnderstood("tests a label's value")


def _floor(p: Probe, node: NodeProto, _name: str) -> Field:
    _branch(p, _applied(node, np.floor, p.fields(node.input)))
    raise NotUnderstood("goes through Floor")


def _cast(p: Probe, node: NodeProto, name: str) -> Field:
    field, old, new = p.field(node.input[0]), p.type(node.input[0]), p.type(name)
    if "source" in field.follows:
        if old != new and not (old in HALVES and new == TensorProto.FLOAT):
            raise NotUnderstood("changes precision")
        return field
    if "index" in field.follows:
        exact = (TensorProto.INT64, TensorProto.INT32, TensorProto.DOUBLE)
        if new not in exact and (new != TensorProto.FLOAT or max(p.sites.sizes) > 2**24):
            raise NotUnderstood("rounds a label or a position")
        return field
    if new == TensorProto.STRING:
        raise NotUnderstood("goes through text")
    rounded = field.samples.astype(helper.tensor_dtype_to_np_dtype(new))
    return field._replace(samples=rounded.astype(np.float64 if new in FLOATS else np.int64))


def _filled(p: Probe, node: NodeProto, name: str) -> Field:
    value = attribute(node, "value")
    number = 0.0 if value is None else numpy_helper.to_array(value).item()
    dtype = np.float64 if p.type(name) in FLOATS else np.int64
    return Field(np.asarray(number, dtype), ((),) * len(p.shape(name)))


def _along_classes(p: Probe, node: NodeProto, axes: list[int]) -> tuple[Field, int]:
    """The node's input, and the one axis of those named that is more than 1 long: its classes."""
    field, shape = p.field(node.input[0]), p.shape(node.input[0])
    long = {axis % len(shape) for axis in axes if shape[axis] > 1}
    if [field.tags[axis] for axis in long] != [(p.sites.axis,)]:
        raise NotUnderstood(f"takes {node.op_type} along something other than the classes")
    return field, long.pop()


def _log_sum(p: Probe, field: Field) -> np.ndarray:
    """log sum exp over a row, of the source plus something that is the same for all classes."""
    if p.sites.kind == "logits":
        shift = field.samples - p.sites.entries
        if close(shift[TARGET], shift[OTHER]):
            return p.sites.log_sum + shift[TARGET]
    raise NotUnderstood("sums over the classes")


def _softmax(p: Probe, node: NodeProto, _name: str) -> Field:
    field, _ = _along_classes(p, node, [attribute(node, "axis", -1)])
    logs = field.samples - _log_sum(p, field)
    return field._replace(
        samples=logs if node.op_type == "LogSoftmax" else np.exp(logs), steps=None
    )


def _reduction(p: Probe, node: NodeProto, _name: str) -> Field:
    rank = len(p.shape(node.input[0]))
    axes = (p.integers(node.input[1]) if any(node.input[1:]) else []) or list(range(rank))
    if attribute(node, "noop_with_empty_axes") and len(axes) == rank:
        raise NotUnderstood(f"goes through {node.op_type}")
    field, _ = _along_classes(p, node, axes)
    steps = None
    if node.op_type == "ReduceLogSumExp":
        samples = _log_sum(p, field)
    elif node.op_type == "ReduceMax":
        samples = _log_sum(p, field) - p.sites.log_sum + p.sites.peak
    elif (field.at(OTHER) == 0).all():
        samples, steps = field.at(TARGET), field.steps
    else:
        samples = np.exp(_log_sum(p, field._replace(samples=np.log(field.samples))))
    gone = {axis % rank for axis in axes}
    keeps = attribute(node, "keepdims", 1)
    tags = [() if a in gone else tag for a, tag in enumerate(field.tags) if keeps or a not in gone]
    return Field(samples, tuple(tags), field.follows, steps)


RULES: dict[str, Callable[[Probe, NodeProto, str], Field]] = {
    **dict.fromkeys(_POLYNOMIAL, _polynomial),
    **dict.fromkeys(_SMOOTH, _smooth),
    **dict.fromkeys((*_BENT, "Clip"), _bent),
    **dict.fromkeys(_COMPARISONS, _comparison),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("ReduceSum", "ReduceMax", "ReduceLogSumExp"), _reduction),
    "Floor": _floor,
    "ConstantOfShape": _filled,
}
