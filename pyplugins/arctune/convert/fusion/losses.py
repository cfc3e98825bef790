"""Fusing the standard loss nodes, with the scale and the margin that come before them."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto

from arctune.autodiff import symbolic
from arctune.autodiff.nodes import attribute
from arctune.convert.fusion import loss_nodes
from arctune.convert.fusion.findings import Findings
from arctune.convert.fusion.loss_nodes import NO_LABEL
from arctune.convert.fusion.margins import Margin, Verdict, find_margin
from arctune.convert.fusion.scope import FLOATS, RESHAPES, Scope

_UNKNOWN = "the type or the rank of its input is not known"


class _Classes(NamedTuple):
    """A tensor, and the axis of its classes."""

    name: str
    axis: int


def fuse_loss_nodes(scope: Scope, findings: Findings) -> None:
    for node in scope.nodes("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
        try:
            logits, tail = _logits_of(scope, node, findings)
        except _Left as reason:
            findings.leave("cross-entropy", node.output[0], str(reason))
            continue
        ignored, label = attribute(node, "ignore_index"), node.input[1]
        verdict = find_margin(scope, *logits, raw_label(scope, label), ignored, tail)
        if verdict.is_variant:
            findings.leave("margin loss", node.output[0], str(verdict.obstacle))
            continue
        output, margin = node.output[0], verdict.margin
        rows = loss_nodes.classes_last(scope, margin.source, logits.axis)
        labels = loss_nodes.row_labels(scope, label, rows)
        loss = loss_nodes.margin_loss(
            scope, margin, rows, labels, NO_LABEL if ignored is None else ignored
        )
        loss = loss_nodes.reduced(scope, node, loss, labels)
        if attribute(node, "reduction") == "none" and labels != label:
            loss = loss_nodes.shaped_like(scope, loss, label)
        scope.replace({output: scope.cast(loss, scope.type(node.input[0]))})
        scope.release_shapes(margin.replaces, margin.source)
        report(findings, output, verdict)


class _Left(Exception):
    """Why a loss node stays."""


def _logits_of(scope: Scope, node: NodeProto, findings: Findings) -> tuple[_Classes, set[int]]:
    """The logits, and the ids of the nodes from there to the loss."""
    if any(map(scope.is_used, node.output[1:])):
        raise _Left("its log-probabilities are used too, and no arctune op returns those")
    if scope.type(node.input[0]) not in FLOATS:
        raise _Left(_UNKNOWN)
    logits, tail = _Classes(node.input[0], 1), [node]
    if node.op_type == "NegativeLogLikelihoodLoss":
        logits = _under_log_softmax(scope, logits, tail, findings)
    if not scope.shape(logits.name):
        raise _Left(_UNKNOWN)
    if len(scope.shape(logits.name) or ()) > 2:  # Spare a transpose where an earlier form allows.
        moves: list[NodeProto] = []
        for earlier in _earlier(scope, logits, moves):
            if _is_last(scope, earlier) or not _is_last(scope, logits):
                logits, tail = earlier, tail + moves
    return logits, set(map(id, tail))


def _under_log_softmax(
    scope: Scope, logs: _Classes, tail: list[NodeProto], findings: Findings
) -> _Classes:
    *_, found = logs, *_earlier(scope, logs, tail)
    node = scope.producer(found.name, "LogSoftmax", "Log")
    if node is not None and node.op_type == "Log":
        tail.append(node)
        node = scope.producer(node.input[0], "Softmax")
    rank = len(scope.shape(found.name) or ())
    if node is None or not rank or attribute(node, "axis", -1) % rank != found.axis:
        raise _Left("its input is not the logarithm of a softmax over the classes")
    tail.append(node)
    findings.settled.add(node.output[0])
    for name in (step.output[0] for step in tail[1:]):
        if user := scope.other_user(name, set(map(id, tail))):
            raise _Left(f"it shares '{name}' with {user}, so that is computed anyway")
    return _Classes(node.input[0], found.axis)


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
            axis = fitting[-1]
        name = node.input[0]
        moves.append(node)
        yield _Classes(name, axis)


def raw_label(scope: Scope, label: str) -> str:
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
    if margin.assumes_cosines:
        detail += f"; '{margin.source}' is taken to hold cosines, within [-1, 1]"
    findings.fuse("margin loss" if margin.moves_target else "cross-entropy", where, detail)
    if verdict.obstacle:
        findings.leave("margin", where, verdict.obstacle)
