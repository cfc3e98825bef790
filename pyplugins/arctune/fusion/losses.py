"""Fusing the standard loss nodes, with the scale and the margin that come before them."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto

from arctune.fusion import loss_nodes
from arctune.fusion.findings import Findings
from arctune.fusion.loss_nodes import NO_LABEL
from arctune.fusion.margins import Margin, Verdict, find_margin
from arctune.fusion.scope import FLOATS, RESHAPES, Scope
from arctune.graph import symbolic
from arctune.graph.nodes import attribute

_UNKNOWN = "the type or the rank of its input is not known"


class _Classes(NamedTuple):
    """A tensor, and the axis of its classes."""

    name: str
    axis: int


class _Input(NamedTuple):
    """What a loss is taken of, and the ids of the nodes from there to the loss."""

    classes: _Classes
    tail: set[int]
    holds_logits: bool
    same_shapes: list[tuple[str, str]]  # a value on the way, and an earlier one of its shape


class _Left(Exception):
    """Why a loss node stays."""


def fuse_loss_nodes(scope: Scope, findings: Findings) -> None:
    for node in scope.nodes("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
        try:
            _fuse(scope, findings, node, _input_of(scope, node, findings))
        except _Left as reason:
            findings.leave("cross-entropy", node.output[0], str(reason))


def _fuse(scope: Scope, findings: Findings, node: NodeProto, given: _Input) -> None:
    (source, axis), label, output = given.classes, node.input[1], node.output[0]
    ignored = attribute(node, "ignore_index", NO_LABEL)
    verdict = Verdict(Margin(source))
    if given.holds_logits:
        verdict = find_margin(scope, source, axis, _raw_label(scope, label), ignored, given.tail)
    if verdict.is_variant:
        findings.leave("margin loss", output, str(verdict.obstacle))
        return
    margin = verdict.margin
    rows = loss_nodes.classes_last(scope, margin.source, axis)
    labels = loss_nodes.row_labels(scope, label, rows)
    if given.holds_logits:
        loss = loss_nodes.margin_loss(scope, margin, rows, labels, ignored)
        report(findings, output, verdict)
    else:
        (loss,) = scope.fused("CrossEntropy", rows, labels, ignore_index=ignored)
        findings.fuse("cross-entropy", output, "CrossEntropy")
    loss = loss_nodes.reduced(scope, node, loss, labels)
    if attribute(node, "reduction") == "none" and labels != label:
        loss = loss_nodes.shaped_like(scope, loss, label)
    scope.replace({output: scope.cast(loss, scope.type(node.input[0]))})
    for name, earlier in given.same_shapes:
        scope.release_shapes([name], earlier)
    scope.release_shapes(margin.replaces, margin.source)


def _input_of(scope: Scope, node: NodeProto, findings: Findings) -> _Input:
    if any(map(scope.is_used, node.output[1:])):
        raise _Left("its log-probabilities are used too, and no arctune op returns those")
    if scope.type(node.input[0]) not in FLOATS:
        raise _Left(_UNKNOWN)
    classes, tail, holds_logits = _Classes(node.input[0], 1), [node], True
    if node.op_type == "NegativeLogLikelihoodLoss":
        *_, classes = classes, *_earlier(scope, classes, tail)
        classes, holds_logits = _under_logarithm(scope, classes, tail, findings)
    if len(scope.shape(classes.name) or ()) < 2:
        raise _Left(_UNKNOWN)
    if len(scope.shape(classes.name) or ()) > 2:  # An earlier form may spare a transpose.
        moves: list[NodeProto] = []
        for earlier in _earlier(scope, classes, moves):
            if _is_last(scope, earlier) or not _is_last(scope, classes):
                classes, tail = earlier, tail + moves
    steps = [step for step in tail if step.op_type in ("Log", "Softmax", "LogSoftmax")]
    same_shapes = [(step.output[0], step.input[0]) for step in steps]
    return _Input(classes, set(map(id, tail)), holds_logits, same_shapes)


def _under_logarithm(
    scope: Scope, logs: _Classes, tail: list[NodeProto], findings: Findings
) -> tuple[_Classes, bool]:
    """The logits whose log-softmax this is, and True; or else the probabilities, and False."""

    def is_along_classes(node: NodeProto) -> bool:
        rank = len(scope.shape(logs.name) or ())
        return rank > 0 and attribute(node, "axis", -1) % rank == logs.axis

    log = scope.producer(logs.name, "LogSoftmax", "Log")
    if log is None or (log.op_type == "LogSoftmax" and not is_along_classes(log)):
        raise _Left("its input is not made by Log, or by LogSoftmax over the classes")
    tail.append(log)
    findings.settled.add(logs.name)
    for name in (step.output[0] for step in tail[1:]):
        if user := scope.other_user(name, set(map(id, tail))):
            raise _Left(f"it shares '{name}' with {user}, so that is computed anyway")
    softmax = scope.producer(log.input[0], "Softmax") if log.op_type == "Log" else None
    if softmax and is_along_classes(softmax) and not scope.other_user(log.input[0], [id(log)]):
        tail.append(softmax)
        findings.settled.add(log.input[0])
    return _Classes(tail[-1].input[0], logs.axis), tail[-1].op_type != "Log"


def _is_last(scope: Scope, classes: _Classes) -> bool:
    return classes.axis == len(scope.shape(classes.name) or ()) - 1


def _earlier(scope: Scope, classes: _Classes, moves: list[NodeProto]) -> Iterator[_Classes]:
    """The same rows in the same order, before each reshape or transpose, which `moves` gains."""
    name, axis = classes
    while (node := scope.producer(name, "Transpose", *RESHAPES)) is not None:
        new, old = scope.shape(name), scope.shape(node.input[0])
        if not new or not old:
            return
        if node.op_type == "Transpose":
            order = list(attribute(node, "perm") or range(len(new))[::-1])
            axis = order.pop(axis)
            if order != sorted(order):
                return
        else:
            before, after = symbolic.product(new[:axis]), symbolic.product(new[axis + 1 :])
            fitting = [
                a
                for a, size in enumerate(old)
                if size == new[axis]
                and (symbolic.product(old[:a]) == before or symbolic.product(old[a + 1 :]) == after)
            ]
            if not fitting:
                return
            axis = axis if axis in fitting else fitting[-1]
        name = node.input[0]
        moves.append(node)
        yield _Classes(name, axis)


def _raw_label(scope: Scope, label: str) -> str:
    """The labels before any reshape or cast, where the margin's use of them starts too."""
    while (node := scope.producer(label, "Cast", *RESHAPES)) is not None:
        if scope.type(node.input[0]) not in symbolic.INDEX_TYPES:
            break
        if scope.type(label) not in symbolic.INDEX_TYPES:
            break
        label = node.input[0]
    return label


def report(findings: Findings, where: str, verdict: Verdict) -> None:
    margin = verdict.margin
    usual = Margin(margin.source).attributes
    values = [f"{key} {value:g}" for key, value in margin.attributes.items() if value != usual[key]]
    detail = "MarginCrossEntropy" + ("" if margin.moves_target else " with no margin")
    detail += f" ({', '.join(values)})" if values else ""
    if margin.clamp:
        detail += ", after the original's clamp of the target"
    if margin.formula:
        detail += ", after the original's margin, which is not arctune's, on the targets alone"
    if margin.assumes_cosines:
        detail += f"; '{margin.source}' is taken to hold cosines, within [-1, 1]"
    findings.fuse("margin loss" if margin.moves_target else "cross-entropy", where, detail)
    if verdict.obstacle:
        findings.leave("margin", where, verdict.obstacle)
