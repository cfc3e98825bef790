"""Finding the spelled-out forms of arctune's ops in ordinary ONNX models, and fusing them."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnx import ModelProto

from arctune import ops
from arctune.errors import InputError
from arctune.fusion import skeleton
from arctune.fusion.adagrad import fuse_adagrad
from arctune.fusion.findings import Finding, Findings
from arctune.fusion.losses import fuse_loss_nodes
from arctune.fusion.scope import Scope
from arctune.fusion.softmax import fuse_softmax, unflatten
from arctune.fusion.spelled_losses import fuse_spelled_losses
from arctune.graph import external_data, storage
from arctune.graph.nodes import subgraphs
from arctune.graph.opsets import version_of
from arctune.graph.weights import is_external
from arctune.utils.external_data import all_tensors, data_files
from arctune.utils.files import check_writable, same_file

SOFTMAX_POLICIES = ("faster", "always", "never")


@dataclass(frozen=True)
class Optimization:
    """The new model, what was fused in it, and what was left and why, and what else changed."""

    model: ModelProto
    fused: list[Finding]
    left: list[Finding]
    notes: list[str]


def optimize(
    model: storage.Model,
    out: str | os.PathLike[str] | None = None,
    *,
    softmax: str = "faster",
) -> Optimization:
    """Replaces softmax, cross-entropies, margin losses and Adagrad with arctune's ops.

    Only what is equivalent is fused. The result is portable: it runs in stock ONNX Runtime, and on
    the arctune kernels where they are registered. The model that is passed in does not change.

    Args:
        model: A model, or its path.
        out: Where to write the result. External weights then go from file to file, unloaded.
        softmax: Replace a softmax where arctune's is "faster", "always" or "never".
    """
    if softmax not in SOFTMAX_POLICIES:
        raise InputError(f"softmax: expected one of {', '.join(SOFTMAX_POLICIES)}, got {softmax!r}")
    source = Path(model) if isinstance(model, str | os.PathLike) else None
    if out is not None:
        _check_destination(Path(out), source)
    result = storage.as_model(model, weights=False)
    findings = _fuse(result, source, softmax)
    if out is not None:
        storage.save(result, Path(out), source=source)
        if any(map(is_external, all_tensors(result))):
            result = storage.load(out, weights=False)
    elif source:
        for tensor in result.graph.initializer:
            external_data.internalize(tensor, source)
    return Optimization(result, findings.fused, findings.left, findings.notes)


def _check_destination(out: Path, source: Path | None) -> None:
    """It may be the model itself, but none of the model's other files."""
    check_writable(out)
    if source and out.exists() and any(same_file(out, f) for f in data_files(source)):
        raise InputError(f"Cannot write {out}: it holds the weights of {source}.")


def _fuse(model: ModelProto, source: Path | None, softmax: str) -> Findings:
    """Changes the model, if anything in it is fused."""
    findings = Findings()
    if not skeleton.may_hold_patterns(model):
        return findings
    if model.training_info:
        findings.leave("model", model.graph.name, "its training graphs may read any of its values")
        return findings
    before, tensors = skeleton.stripped(model)
    try:
        light = skeleton.searchable(before)
    except skeleton.Unconvertible as error:
        findings.leave("model", model.graph.name, f"portable bodies need opset 18, but {error}")
        return findings

    weights = {
        tensor.name: partial(external_data.values, tensor, source)
        for tensor in tensors
        if source or not is_external(tensor)
    }
    opsets = {entry.domain: entry.version for entry in light.opset_import}
    old = version_of(before)
    is_converted = 0 < old < opsets[""]
    _search(Scope(light.graph, opsets, weights, None), findings, softmax, is_converted)
    if findings.fused:
        light = ops.make_portable(light)
        skeleton.check_loads(before, light)
        skeleton.restore(model, light)
        if is_converted:
            findings.notes.append(f"The opset went from {old} to 18, which portable bodies need.")
    return findings


def _search(scope: Scope, findings: Findings, softmax: str, is_converted: bool) -> None:
    for node in scope.nodes():
        for graph in subgraphs(node):
            _search(scope.inner(graph), findings, softmax, is_converted)
    findings.settled.clear()
    if is_converted:
        unflatten(scope)
    fuse_adagrad(scope, findings)
    fuse_loss_nodes(scope, findings)
    fuse_spelled_losses(scope, findings)
    fuse_softmax(scope, findings, softmax, is_converted)
    scope.store()
