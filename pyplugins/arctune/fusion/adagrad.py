"""Fusing Adagrad: ONNX's preview op, and the same step in plain arithmetic."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from arctune.fusion import loss_nodes
from arctune.fusion.findings import Findings
from arctune.fusion.scope import Scope, is_single
from arctune.graph.nodes import attribute, op_of, reads

PREVIEW = "ai.onnx.preview.training"
_WIDE = (TensorProto.FLOAT, TensorProto.DOUBLE)
# The powers of its inputs that each op multiplies.
_PRODUCTS: dict[str, tuple[int, ...]] = {
    "Mul": (1, 1),
    "Div": (1, -1),
    "Neg": (1,),
    "Reciprocal": (-1,),
    "Identity": (1,),
    "Pow": (),
}


def fuse_adagrad(scope: Scope, findings: Findings) -> None:
    for node in scope.nodes(f"{PREVIEW}.Adagrad"):
        _fuse_preview(scope, findings, node)
    for node in scope.nodes("Sqrt", "Pow"):
        if node.op_type == "Sqrt" or scope.scalar(node.input[1]) == 0.5:
            _fuse_arithmetic(scope, findings, node)


def _fuse_preview(scope: Scope, findings: Findings, node: NodeProto) -> None:
    """rate = R / (1 + T * decay_factor), and each gradient gains norm_coefficient * X."""
    (rate, step), tensors, count = node.input[:2], node.input[2:], len(node.output) // 2
    epsilon, where = attribute(node, "epsilon", 1e-6), node.output[0]
    reason = None
    if len(tensors) != 3 * count or not all(node.input):
        reason = "it does not have a gradient and a moment for each tensor"
    elif not 0 <= epsilon < math.inf:
        reason = f"its epsilon is {epsilon:g}"
    elif any(scope.type(name) not in _WIDE for name in (rate, *tensors)):
        reason = "its tensors are not known to be float32 or float64"
    if reason:
        findings.leave("Adagrad", where, reason)
        return

    if decay := attribute(node, "decay_factor", 0.0):
        wide = TensorProto.DOUBLE if TensorProto.DOUBLE in map(scope.type, tensors) else None
        rate = scope.cast(rate, wide or scope.type(rate))
        steps = loss_nodes.times(scope, scope.cast(step, scope.type(rate)), decay)
        rate = scope.op("Div", rate, scope.op("Add", steps, scope.const(1, scope.type(rate))))
    replacements: dict[str, str] = {}
    for index in range(count):
        param, grad, moment = tensors[index::count]
        if norm := attribute(node, "norm_coefficient", 0.0):
            grad = scope.op("Add", loss_nodes.times(scope, param, norm), grad)
        operands = _broadcast(scope, [param, grad, moment])
        rate_here = _as_scalar(scope, scope.cast(rate, scope.type(param)))
        results = scope.fused("Adagrad", *operands, rate_here, outputs=2, epsilon=epsilon)
        replacements.update(zip(node.output[index::count], results, strict=True))
    replacements.pop("", None)
    scope.replace(replacements)
    findings.fuse("Adagrad", where, "Adagrad" if count == 1 else f"{count} Adagrad nodes")


def _may_differ(scope: Scope, names: list[str]) -> bool:
    """Whether the shapes differ in more than the names of their dynamic sizes."""
    shapes = [scope.shape(name) for name in names]
    fixed = {tuple(n if isinstance(n, int) else None for n in shape or ()) for shape in shapes}
    return None in shapes or len(fixed) > 1


def _broadcast(scope: Scope, names: list[str]) -> list[str]:
    if not _may_differ(scope, names):
        return names
    shapes = [scope.op("Shape", name) for name in names]
    for shape in shapes:
        names = [scope.op("Expand", name, shape) for name in names]
    return names


def _as_scalar(scope: Scope, name: str) -> str:
    return name if scope.shape(name) in ((), (1,)) else scope.op("Reshape", name, scope.const([1]))


class _Product(NamedTuple):
    number: float
    powers: Counter[str]


def _product(scope: Scope, name: str, whole: Collection[str] = ()) -> _Product:
    """A value as a number times powers of other values. Those in `whole` are not taken apart."""
    number, powers, factors = 1.0, Counter[str](), [(name, 1)]
    for name, power in factors:
        node = scope.producer(name, *_PRODUCTS)
        exponents = node and _exponents(scope, node)
        if value := scope.scalar(name):
            number *= math.prod([value if power > 0 else 1 / value] * abs(power))
        elif not exponents or name in whole or is_single(scope.shape(name)) or len(factors) > 16:
            powers[name] += power
        elif node:
            number *= (-1) ** power if node.op_type == "Neg" else 1
            factors += [(a, power * e) for a, e in zip(node.input, exponents, strict=False)]
    return _Product(number, powers)


def _exponents(scope: Scope, node: NodeProto) -> tuple[int, ...] | None:
    if node.op_type != "Pow":
        return _PRODUCTS[node.op_type]
    exponent = scope.scalar(node.input[1])
    return (int(exponent),) if exponent is not None and exponent in (2, -1) else None


def _accumulation(scope: Scope, name: str) -> tuple[str, str] | None:
    """The moment and the gradient, if `name` is moment + gradient²."""
    node = scope.producer(name, "Add", "Sum")
    if node is None or len(node.input) != 2:
        return None
    for moment, square in (node.input, node.input[::-1]):
        # The gradient may be a product itself, as when it is clipped: try the nearest values first.
        for step in reversed(scope.upstream([square], _PRODUCTS, (), 4)):
            for grad in step.input:
                if _product(scope, square, [grad]) == (1, {grad: 2}):
                    return moment, grad
    return None


def _shifted(scope: Scope, node: NodeProto | None, name: str) -> str | None:
    """The single number that `node` adds to `name`."""
    if node is None or op_of(node) != "Add" or len(set(node.input) - {name}) != 1:
        return None
    (other,) = set(node.input) - {name}
    return other if is_single(scope.shape(other)) else None


def _fuse_arithmetic(scope: Scope, findings: Findings, root: NodeProto) -> None:
    """param - rate * grad / (sqrt(moment + grad²) + epsilon), in any order of the factors."""
    moment_out, divisor, epsilon, reason = root.input[0], root.output[0], 0.0, None
    if not (found := _accumulation(scope, moment_out)):
        inner = scope.producer(moment_out, "Add")
        sums = [name for name in inner.input if _shifted(scope, inner, name)] if inner else []
        if not sums or not (found := _accumulation(scope, sums[0])):
            return
        reason = "its epsilon is under the root, and arctune's is added to the root"
    moment, grad = found
    reader = scope.only_reader(divisor)
    if reader is not None and (added := _shifted(scope, reader, divisor)):
        divisor, value = reader.output[0], scope.scalar(added)
        if value is None or not (value == 0 or 1e-37 < value < 1e37):
            reason = "its epsilon is not a constant of 0 or more that float32 holds"
        epsilon = value or 0.0
    if not (update := _update(scope, divisor, grad)):
        return
    param, param_out, rate = update
    tensors, element_type = [param, grad, moment], scope.type(param)
    ranks = [len(scope.shape(name) or ()) for name in (param, param_out, moment_out)]
    if element_type not in _WIDE:
        reason = "its moment is not float32 or float64, as arctune's is"
    elif _may_differ(scope, tensors) or len(set(ranks)) > 1:
        reason = "its parameter, gradient and moment may differ in shape"
    elif _depends_on(scope, [param, *rate.powers], moment_out):
        reason = "its parameter or rate is computed from the new moment"
    if reason:
        findings.leave("Adagrad", param_out, reason)
        return

    factor = scope.const(rate.number, element_type)
    for name, power in rate.powers.items():
        for _ in range(abs(power)):
            factor = scope.op("Mul" if power > 0 else "Div", factor, name)
    new = scope.fused("Adagrad", *tensors, _as_scalar(scope, factor), outputs=2, epsilon=epsilon)
    scope.replace(dict(zip((param_out, moment_out), new, strict=True)))
    findings.fuse("Adagrad arithmetic", param_out, f"Adagrad (epsilon {epsilon:g})")


def _update(scope: Scope, divisor: str, grad: str) -> tuple[str, str, _Product] | None:
    """The parameter, its new value and the rate of the step that divides by `divisor`."""
    for step in scope.downstream(divisor, _PRODUCTS, 8):
        term = step.output[0]
        number, powers = _product(scope, term, [divisor, grad])
        if (powers.pop(grad, 0), powers.pop(divisor, 0)) != (1, -1) or not math.isfinite(number):
            continue
        node = scope.only_reader(term)
        if node is None or not all(is_single(scope.shape(name)) for name in powers):
            continue
        others = [name for name in node.input if name != term]
        if op_of(node) == "Sub" and node.input[1] == term and others:
            return others[0], node.output[0], _Product(number, powers)
        if op_of(node) == "Add" and others:
            return others[0], node.output[0], _Product(-number, powers)
    return None


def _depends_on(scope: Scope, names: list[str], source: str) -> bool:
    seen, stack = set(names), list(names)
    while stack:
        node = scope.producer(stack.pop())
        earlier = set(reads(node)) - seen if node is not None else set()
        seen |= earlier
        stack += earlier
    return source in seen
