"""Fusing cross-entropies that are written out: in logs, gathers, one-hot products and sums."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from arctune.fusion import loss_nodes
from arctune.fusion.findings import Findings
from arctune.fusion.loss_nodes import NO_LABEL
from arctune.fusion.losses import report
from arctune.fusion.margins import find_margin
from arctune.fusion.probe import MOST_NODES, Probe, probe_setup
from arctune.fusion.rules import BY_VALUE, probes
from arctune.fusion.scope import FLOATS, Scope
from arctune.fusion.sites import OTHER, TARGET, NotUnderstood, close
from arctune.fusion.softmax import exponent_of
from arctune.graph.nodes import attribute, op_of

_SUMS = ("ReduceSum", "ReduceMean")
_MASKS = {"one_hot", "equal"}  # uses of a label that take any value, as of padding
_INTEGERS = (
    *(TensorProto.INT64, TensorProto.INT32, TensorProto.INT16, TensorProto.INT8),
    *(TensorProto.UINT32, TensorProto.UINT16, TensorProto.UINT8),
)
_NEAR = 40  # A loss is a few nodes from its logarithm.


class _Loss(NamedTuple):
    """`result` is `factor` times each row's loss; or that at each label and 0 elsewhere."""

    probe: Probe
    result: str
    factor: float
    total: NodeProto | None  # the sum that alone reads a result of the second kind


def fuse_spelled_losses(scope: Scope, findings: Findings) -> None:
    for node in scope.nodes("LogSoftmax", "Softmax", "ReduceLogSumExp", "ReduceSum"):
        if node.output[0] not in findings.settled and (logits := _logits_of(scope, node)):
            _try(scope, findings, node, *logits, "logits")
    for node in scope.nodes("Log"):
        if node.output[0] in findings.settled:
            continue
        for source, axis in _probabilities_of(scope, node):
            if _try(scope, findings, node, source, axis, "probabilities"):
                break
        else:
            _fuse_soft_labels(scope, findings, node)
    for node in scope.nodes("LogSoftmax"):
        product = scope.only_reader(node.output[0])
        if node.output[0] not in findings.settled and _summed(scope, product):
            reason = "its labels are soft or smoothed, and arctune takes those with probabilities"
            findings.leave("cross-entropy", node.output[0], f"{reason} only, which can underflow")


def _logits_of(scope: Scope, node: NodeProto) -> tuple[str, int] | None:
    source, rank = node.input[0], len(scope.shape(node.input[0]) or ())
    if node.op_type in ("Softmax", "LogSoftmax"):
        return (source, attribute(node, "axis", -1) % rank) if rank else None
    axis = scope.reduced_axis(node)
    exponent = source if node.op_type == "ReduceLogSumExp" else exponent_of(scope, source)
    return None if axis is None or exponent is None else (exponent, axis)


def _probabilities_of(scope: Scope, log: NodeProto) -> Iterator[tuple[str, int]]:
    """What the logarithm is taken of, or what that was picked from, nearest first."""
    names = [log.input[0]]
    for node in reversed(scope.upstream(names, BY_VALUE, (), _NEAR)):
        names += node.input[:2]
    for name in list(dict.fromkeys(names))[:_NEAR]:
        shape = scope.shape(name) if name else None
        if shape and name not in scope.tensors:
            yield from ((name, axis) for axis in dict.fromkeys([len(shape) - 1, 1]))


def _try(
    scope: Scope, findings: Findings, anchor: NodeProto, source: str, axis: int, kind: str
) -> bool:
    """Fuses the loss that follows `anchor`, or says why not. False if none does."""
    loss = _find(scope, anchor, source, axis, kind) if scope.type(source) in FLOATS else None
    if loss is None:
        return False
    probe, where = loss.probe, (loss.total.output[0] if loss.total else loss.result)
    label = str(probe.setup.label)
    try:
        probe.check_unshared(loss.result)
        _check_rows(scope, probe)
        is_masked = probe.label_uses <= _MASKS and loss.total is None
        if is_masked and op_of(anchor) in ("ReduceLogSumExp", "ReduceSum"):
            raise NotUnderstood("gives a row with no label its log-sum-exp, and arctune's does not")
    except NotUnderstood as reason:
        if op_of(anchor) != "Softmax":  # whose probabilities can still be fused
            findings.settled.add(anchor.output[0])
            findings.leave("cross-entropy", where, f"it {reason}")
        return True

    uses, replaced = probe.label_uses, probe.same_shaped(loss.result)
    # A negative index counts from the end, and a mask without a 1 leaves no term in the sum.
    wraps, skips = uses <= {"index", "one_hot"}, uses <= _MASKS and bool(loss.total)
    if kind == "logits":
        tail = {id(node) for node in probe.nodes}
        verdict = find_margin(scope, source, axis, label, None, tail)
        if verdict.is_variant:
            findings.settled.update(name for node in probe.nodes for name in node.output)
            findings.leave("margin loss", where, str(verdict.obstacle))
            return True
        source, replaced = verdict.margin.source, replaced | verdict.margin.replaces
        if wraps and not verdict.margin.label_uses <= {"index", "one_hot"}:
            wraps = skips = False  # The margin and the loss disagree on a negative label.
    rows = loss_nodes.classes_last(scope, source, axis)
    labels = loss_nodes.row_labels(scope, label, rows)
    labels = loss_nodes.within_range(scope, labels, rows, wraps, skips)
    if kind == "logits":
        losses = loss_nodes.margin_loss(scope, verdict.margin, rows, labels, NO_LABEL)
        report(findings, where, verdict)
    else:
        (losses,) = scope.fused("CrossEntropy", rows, labels, ignore_index=NO_LABEL)
        findings.fuse("cross-entropy", where, "CrossEntropy")
    _put_in_place(scope, loss, losses, rows)
    scope.release_shapes(replaced, source)
    return True


def _check_rows(scope: Scope, probe: Probe) -> None:
    """A gather takes fewer labels than rows, as when a sequence's last step has none."""
    source, axis, label, _ = probe.setup
    rows = [size for a, size in enumerate(scope.shape(source) or ()) if a != axis and size != 1]
    labels = [size for size in scope.shape(str(label)) or () if size != 1]
    unequal = [size for pair in zip(rows, labels, strict=True) if len({*pair}) > 1 for size in pair]
    if probe.label_uses & {"index", "flat"} and not all(map(scope.is_given, unequal)):
        raise NotUnderstood(f"may have fewer labels in '{label}' than '{source}' has rows")


def _find(scope: Scope, anchor: NodeProto, source: str, axis: int, kind: str) -> _Loss | None:
    after = scope.downstream(anchor.output[0], BY_VALUE, _NEAR)
    results = [anchor.output[0], *(node.output[0] for node in after)]
    results = [name for name in results if scope.type(name) in FLOATS]
    before = scope.upstream(results, BY_VALUE, [source], MOST_NODES)
    names = dict.fromkeys(name for node in before for name in node.input if name)
    for label in (name for name in names if scope.type(name) in _INTEGERS):
        if (setup := probe_setup(scope, source, axis, label)) is None:
            continue
        for result in results:
            if not any(label in node.input for node in _feeding(scope, result, source)):
                continue
            for probe in probes(scope, setup, [result], kind):
                if loss := _as_loss(probe, result):
                    return loss
    return None


def _feeding(scope: Scope, result: str, source: str) -> list[NodeProto]:
    return scope.upstream([result], BY_VALUE, [source], MOST_NODES)


def _as_loss(probe: Probe, result: str) -> _Loss | None:
    field, sites = probe.find(result), probe.sites
    if field is None or "test" in probe.label_uses or "index" in field.follows:
        return None
    total = probe.scope.only_reader(result)
    if sites.has_classes(field.tags):
        fits = (
            field.tags == sites.tags and not field.at(OTHER).any() and _sums_classes(probe, total)
        )
    else:
        total, fits = None, sum(field.tags, ()) == sites.rows
    if not fits or tuple(map(sites.size, field.tags)) != probe.shape(result):
        return None
    target = sites.entries[:1]
    losses = sites.log_sum - target if sites.kind == "logits" else -np.log(target)
    values = np.broadcast_to(field.at(TARGET), losses.shape)
    factor = float(f"{values[0, -1] / losses[0, -1]:.12g}")
    if not factor or not np.isfinite(factor) or not close(values / factor, losses):
        return None
    return _Loss(probe, result, factor, total)


def _sums_classes(probe: Probe, node: NodeProto | None) -> bool:
    if node is None or op_of(node) not in _SUMS or attribute(node, "noop_with_empty_axes"):
        return False
    if not any(node.input[1:]):
        return True
    axes = probe.scope.constant(node.input[1])
    rank = len(probe.sites.sizes)
    return axes is not None and (not axes.size or probe.sites.axis in axes % rank)


def _put_in_place(scope: Scope, loss: _Loss, losses: str, rows: str) -> None:
    probe, result, factor, total = loss
    sites, element_type = probe.sites, scope.type(result)
    if total is not None:  # It sums one column, of the labels' terms, in the place of them all.
        terms = loss_nodes.times(scope, losses, factor)
        column = scope.op("Unsqueeze", terms, scope.const([sites.axis]))
        if total.op_type == "ReduceMean":
            classes = scope.cast(scope.op("Shape", rows, start=-1), scope.type(losses))
            column = scope.op("Div", column, classes)
        scope.redirect(total, scope.cast(column, element_type))
        return
    tags = probe.field(result).tags
    result, factor = _past_negation(scope, result, factor)
    losses = scope.cast(loss_nodes.times(scope, losses, factor), element_type)
    own = [tag for axis, tag in enumerate(sites.tags) if axis != sites.axis]
    if list(tags) != own:
        if sum(map(bool, tags)) <= 1:
            shape = scope.const([-1 if tag else 1 for tag in tags])
        else:
            shape = scope.op("Concat", *(_size(scope, rows, own, tag) for tag in tags), axis=0)
        losses = scope.op("Reshape", losses, shape)
    scope.replace({result: losses})


def _past_negation(scope: Scope, result: str, factor: float) -> tuple[str, float]:
    reader = scope.only_reader(result)
    return (reader.output[0], -factor) if reader and op_of(reader) == "Neg" else (result, factor)


def _size(scope: Scope, rows: str, own: list[tuple[int, ...]], tag: tuple[int, ...]) -> str:
    if not tag:
        return scope.const([1])
    sizes = scope.op("Shape", rows, start=own.index(tag[:1]), end=own.index(tag[-1:]) + 1)
    return sizes if len(tag) == 1 else scope.op("ReduceProd", sizes)


def _summed(scope: Scope, product: NodeProto | None) -> NodeProto | None:
    """The sum that alone reads a product of two tensors of one shape."""
    if product is None or op_of(product) != "Mul":
        return None
    a, b = (scope.shape(name) for name in product.input)
    total = scope.only_reader(product.output[0])
    return total if a and a == b and op_of(total) == "ReduceSum" else None


def _fuse_soft_labels(scope: Scope, findings: Findings, log: NodeProto) -> None:
    """sum(labels * log(x)) along the last axis."""
    x, product = log.input[0], scope.only_reader(log.output[0])
    total = _summed(scope, product)
    if product is None or total is None:
        return
    labels = [name for name in product.input if name != log.output[0]]
    if not labels or scope.reduced_axis(total) != len(scope.shape(x) or ()) - 1:
        return
    result, factor = _past_negation(scope, total.output[0], -1.0)
    (losses,) = scope.fused("CrossEntropy", x, labels[0], soft_label=1)
    if attribute(total, "keepdims", 1):
        losses = scope.op("Unsqueeze", losses, scope.const([-1]))
    findings.fuse("cross-entropy", result, "CrossEntropy with soft labels")
    scope.replace({result: scope.cast(loss_nodes.times(scope, losses, factor), scope.type(x))})
