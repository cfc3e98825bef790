"""Replacing softmax where arctune's is faster."""

import numpy as np
from onnx import NodeProto, TensorProto

from arctune.fusion.findings import Findings
from arctune.fusion.probe import Probe, probe_setup
from arctune.fusion.rules import probes
from arctune.fusion.scope import FLOATS, RESHAPES, Scope
from arctune.fusion.sites import NotUnderstood, close
from arctune.graph.nodes import attribute, op_of

WIDE = 1000
"""Float32 rows narrower than this take as long as in ONNX Runtime: see benchmarks/fusion.py."""

_BEFORE_PRODUCT = (*RESHAPES, "Cast", "Dropout", "Where", "Mul", "Transpose", "Expand")
_PRODUCTS = {"MatMul", "Einsum", "Gemm", "com.microsoft.FusedMatMul", "DynamicQuantizeLinear"}
_RISK = (
    "it alone is not worth a newer opset, in which a runtime may not fuse this model's attention"
)


def unflatten(scope: Scope) -> None:
    """Undoes what ONNX's converter puts around an old softmax when it does not know the rank."""
    for node in scope.nodes("Softmax", "LogSoftmax"):
        flat, back = scope.producer(node.input[0], "Flatten"), scope.only_reader(node.output[0])
        if not flat or not back or op_of(back) != "Reshape" or attribute(node, "axis") != -1:
            continue
        x, shape = flat.input[0], scope.producer(back.input[1], "Shape")
        axis = attribute(flat, "axis", 1)
        is_last = axis in (-1, len(scope.shape(x) or ()) - 1)
        if is_last and shape and shape.input[0] == x and not shape.attribute:
            scope.replace({back.output[0]: scope.op(node.op_type, x, axis=axis)})


def fuse_softmax(scope: Scope, findings: Findings, policy: str, is_converted: bool) -> None:
    """`is_converted` says that fusing anything raises the model's opset."""
    for node in scope.nodes("ReduceSum", "ReduceLogSumExp"):
        if node.output[0] not in findings.settled:
            _fuse_spelled(scope, findings, node, policy)
    nodes = [node for node in scope.nodes("Softmax") if node.output[0] not in findings.settled]
    risk = None
    if is_converted and policy == "faster" and not findings.fused:
        has_attention = any(_users(scope, node.output[0]) & _PRODUCTS for node in nodes)
        risk = _RISK if has_attention else None
    for node in nodes:
        x, y = node.input[0], node.output[0]
        if reason := _obstacle(scope, x, y, policy) or _no_gain(scope, node, policy) or risk:
            findings.leave("softmax", y, reason)
        else:
            scope.replace({y: scope.fused("Softmax", x, axis=attribute(node, "axis", -1))[0]})
            findings.fuse("softmax", y, "Softmax")


def _users(scope: Scope, y: str) -> set[str]:
    """The ops that read probabilities, also after they are reshaped, cast or masked."""
    after = [y, *(node.output[0] for node in scope.downstream(y, _BEFORE_PRODUCT, 8))]
    return {op_of(node) for name in after for node in scope.readers(name)}


def exponent_of(scope: Scope, name: str) -> str | None:
    """x, if `name` is exp(x) or exp(x - max x)."""
    if (exp := scope.producer(name, "Exp")) is None:
        return None
    if (shift := scope.producer(exp.input[0], "Sub")) is not None:
        peak = shift.input[1]
        while (node := scope.producer(peak, "Expand", *RESHAPES)) is not None:
            peak = node.input[0]
        if (node := scope.producer(peak, "ReduceMax")) and node.input[0] == shift.input[0]:
            return shift.input[0]
    return exp.input[0]


def _fuse_spelled(scope: Scope, findings: Findings, total: NodeProto, policy: str) -> None:
    x = exponent_of(scope, total.input[0]) if total.op_type == "ReduceSum" else total.input[0]
    axis = scope.reduced_axis(total)
    if x is None or axis is None or not (setup := probe_setup(scope, x, axis, None)):
        return
    steps = (*RESHAPES, "Expand", "Reciprocal", "Div", "Mul", "Log", "Sub", "Exp")
    for node in scope.downstream(total.output[0], steps, 8):
        y = node.output[0]
        probe = next(probes(scope, setup, [y], "logits"))
        if not _is_softmax(probe, y):
            continue
        try:
            probe.check_unshared(y)
            reason = _obstacle(scope, x, y, policy, is_spelled=True)
        except NotUnderstood as error:
            reason = f"it {error}"
        if reason:
            findings.leave("spelled-out softmax", y, reason)
        else:
            replaced = probe.same_shaped(y) - {y}
            scope.replace({y: scope.cast(scope.fused("Softmax", x, axis=axis)[0], scope.type(y))})
            scope.release_shapes(replaced, x)
            findings.fuse("spelled-out softmax", y, "Softmax")
        return


def _is_softmax(probe: Probe, name: str) -> bool:
    field, sites = probe.find(name), probe.sites
    if field is None or field.tags != sites.tags or probe.shape(name) != sites.sizes:
        return False
    return close(field.samples / np.exp(sites.entries - sites.log_sum), np.ones(()))


def _obstacle(scope: Scope, x: str, y: str, policy: str, is_spelled: bool = False) -> str | None:
    if policy == "never":
        return "softmax is set to never be replaced"
    if scope.type(x) not in FLOATS:
        return "the type of its input is not known"
    if policy == "always" or is_spelled:
        return None
    if (users := _users(scope, y)) & _PRODUCTS:
        return "it feeds a matrix product, as in attention, which runtimes fuse as a whole"
    if scope.producer(x, "DequantizeLinear") or "QuantizeLinear" in users:
        return "it is quantised, and runtimes have an integer kernel for that"
    return None


def _no_gain(scope: Scope, node: NodeProto, policy: str) -> str | None:
    element_type, shape = scope.info(node.input[0])
    if policy == "always" or element_type != TensorProto.FLOAT:
        return None
    if not shape:
        return "the rank of its input is not known"
    axis = attribute(node, "axis", -1) % len(shape)
    if any(size != 1 for size in shape[axis + 1 :]):
        return None
    if not isinstance(width := shape[axis], int):
        return f"its width is dynamic, and arctune's is faster on float32 rows of {WIDE:,} or more"
    return None if width >= WIDE else f"arctune's is no faster on float32 rows of {width}"
