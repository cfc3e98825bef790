"""What reshaping, gathering and scattering do to sampled fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from arctune.fusion import formulas
from arctune.fusion.probe import Probe
from arctune.fusion.scope import RESHAPES
from arctune.fusion.sites import (
    OTHER,
    PARTS,
    TARGET,
    Field,
    NotUnderstood,
    Tag,
    follows,
    merged,
)
from arctune.graph.nodes import attribute

_COMBINE: dict[str, tuple[str, Callable[..., Any]]] = {
    "none": ("", lambda _old, new: new),
    "add": ("Add", np.add),
    "mul": ("Mul", np.multiply),
}
_ELSEWHERE = "reads or writes entries other than each row's label"


def _reshape(p: Probe, node: NodeProto, name: str) -> Field:
    field, old, new = p.field(node.input[0]), p.shape(node.input[0]), p.shape(name)
    long = [(size, tag) for size, tag in zip(old, field.tags, strict=True) if size > 1]
    if not any(field.tags):
        return field._replace(tags=((),) * len(new))
    if [size for size, _ in long] == [size for size in new if size > 1]:
        kept = (tag for _, tag in long)
        return field._replace(tags=tuple(next(kept) if size > 1 else () for size in new))
    if not all(tag and tag != PARTS for _, tag in long):
        raise NotUnderstood("is reshaped across its rows")
    axes, tags = [axis for _, tag in long for axis in tag], []
    for size in new:
        tag: Tag = ()
        while axes and p.sites.size(tag) < size:
            tag += (axes.pop(0),)
        if p.sites.size(tag) != size:
            raise NotUnderstood("is reshaped across its rows")
        tags.append(tag)
    return field._replace(tags=tuple(tags))


def _transpose(p: Probe, node: NodeProto, _name: str) -> Field:
    field = p.field(node.input[0])
    order = attribute(node, "perm") or reversed(range(len(field.tags)))
    return field._replace(tags=tuple(field.tags[axis] for axis in order))


def _repeat(p: Probe, node: NodeProto, name: str) -> Field:
    """Expand and Tile, of axes along which nothing changes."""
    field, old, new = p.field(node.input[0]), p.shape(node.input[0]), p.shape(name)
    if any(tag and a != b for tag, a, b in zip(field.tags, old, new[-len(old) :], strict=False)):
        raise NotUnderstood("repeats its rows")
    return field._replace(tags=((),) * (len(new) - len(old)) + field.tags)


def _range(p: Probe, node: NodeProto, name: str) -> Field:
    if (p.field(node.input[0]).number(), p.field(node.input[2]).number()) != (0, 1):
        raise NotUnderstood("counts something other than rows or classes")
    return p.counting(*p.shape(name))


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*map(np.atleast_2d, parts)))


def _parts(p: Probe, name: str, axis: int) -> list[Field]:
    """The coordinates that an index lists along `axis`, each without that axis."""
    field, count = p.field(name), p.shape(name)[axis]
    tags = list(field.tags)
    tag = tags.pop(axis)
    if tag not in (PARTS, ()) or PARTS in tags:
        raise NotUnderstood(_ELSEWHERE)
    samples = field.samples if field.samples.ndim == 3 else [field.samples] * count
    return [Field(part, tuple(tags), field.follows) for part in samples]


def _concat(p: Probe, node: NodeProto, name: str) -> Field:
    if len(node.input) == 1:
        return p.field(node.input[0])
    axis = attribute(node, "axis") % len(p.shape(name))
    if p.shape(name)[axis] > len(p.sites.sizes):
        raise NotUnderstood("joins tensors")
    parts = [part for each in node.input for part in _parts(p, each, axis)]
    if "source" in follows(parts):
        raise NotUnderstood("joins tensors")
    tags = merged([part.tags for part in parts])
    samples = _stacked([part.samples for part in parts])
    return Field(samples, (*tags[:axis], PARTS, *tags[axis:]), follows(parts))


def _one_part(p: Probe, name: str, axis: int, position: int, kept: int) -> Field:
    """One coordinate, with `kept` axes of length 1 in the place of `axis`."""
    axis %= len(p.shape(name))
    part = _parts(p, name, axis)[position]
    return part._replace(tags=(*part.tags[:axis], *[()] * kept, *part.tags[axis:]))


def _split(p: Probe, node: NodeProto, name: str) -> Field:
    axis = attribute(node, "axis", 0)
    if any(p.shape(output)[axis] != 1 for output in node.output):
        raise NotUnderstood("is split")
    return _one_part(p, node.input[0], axis, list(node.output).index(name), 1)


def _slice(p: Probe, node: NodeProto, name: str) -> Field:
    field, old, new = p.field(node.input[0]), p.shape(node.input[0]), p.shape(name)
    starts, ends = p.integers(node.input[1]), p.integers(node.input[2])
    axes = p.integers(node.input[3]) if any(node.input[3:4]) else list(range(len(starts)))
    if not any(node.input[4:]) or set(p.integers(node.input[4])) == {1}:
        # A fixed end may cut a dynamic axis, although it does not cut the size that stands in.
        if old == new and all(
            not p.is_dynamic(old[axis]) or (start == 0 and (end == old[axis] or end >= 2**31 - 1))
            for axis, start, end in zip(axes, starts, ends, strict=True)
        ):
            return field
        if len(axes) == 1 and field.tags[axes[0]] == PARTS and new[axes[0]] == 1:
            return _one_part(p, node.input[0], axes[0], max(starts[0], -old[axes[0]]), 1)
    raise NotUnderstood("is sliced")


def _non_zero(p: Probe, node: NodeProto, name: str) -> Field:
    """Of a mask that is set once in each row: at its label, or for the row as a whole."""
    mask, shape, sites = p.field(node.input[0]), p.shape(node.input[0]), p.sites
    axes = [axis for tag in mask.tags for axis in tag]
    is_whole = all(sites.size(tag) == size for tag, size in zip(mask.tags, shape, strict=True))
    if mask.follows & {"source", "index"} or PARTS in mask.tags or not is_whole:
        raise NotUnderstood(_ELSEWHERE)
    by_label = axes == [*sites.rows, sites.axis] and not mask.at(OTHER).any()
    if not (by_label or axes == [*sites.rows]) or not mask.at(TARGET).all():
        raise NotUnderstood(_ELSEWHERE)
    parts = [sites.index(tag) for tag in mask.tags]
    uses = frozenset({"index", "label"} if by_label else {"index"})
    if len(parts) == 1:
        return Field(parts[0], ((), sites.rows), uses)
    return Field(_stacked(parts), (PARTS, sites.rows), uses)


def _one_hot(p: Probe, node: NodeProto, name: str) -> Field:
    values = p.scope.constant(node.input[2])
    if values is None:
        values = np.array([part.number() for part in _parts(p, node.input[2], 0)], float)
    if np.isnan(values.astype(np.float64)).any():
        raise NotUnderstood(f"depends on '{node.input[2]}', which is known only at run time")
    axis = attribute(node, "axis", -1) % len(p.shape(name))
    mask = _marked(p, p.field(node.input[0]), axis, p.shape(name)[axis], "one_hot")
    off, on = values.astype(np.float64)
    return mask._replace(samples=np.where(mask.samples, on, off))


def _marked(p: Probe, label: Field, axis: int, classes: int, use: str) -> Field:
    """1 at the label and 0 elsewhere, along a new axis."""
    if p.sites.tag_of(label, classes) != (p.sites.axis,):
        raise NotUnderstood(_ELSEWHERE)
    p.label_uses.add(use)
    tags = (*label.tags[:axis], (p.sites.axis,), *label.tags[axis:])
    return Field(np.array([[1.0], [0.0]]), tags, frozenset({"label"}))


def _is_identity_matrix(p: Probe, name: str) -> bool:
    if (eye := p.scope.producer(name, "EyeLike")) is not None:
        return not attribute(eye, "k") and p.shape(name)[0] == p.shape(name)[1]
    if p.shape(name) != (p.sites.classes,) * 2 or (array := p.scope.constant(name)) is None:
        return False
    return bool((array.diagonal() == 1).all()) and np.count_nonzero(array) == len(array)


def _indexed(p: Probe, data: str, indices: Sequence[Field], first: int) -> tuple[Tag, ...]:
    """The tags of the axes of `data`, from `first` on, in which `indices` find a row or target."""
    shape, tags = p.shape(data)[first:], p.field(data).tags[first:]
    found = tuple(p.sites.tag_of(*pair) for pair in zip(indices, shape, strict=False))
    if any(old and old != new for old, new in zip(tags, found, strict=False)):
        raise NotUnderstood(_ELSEWHERE)
    p.label_uses.update("flat" if len(tag) > 1 else "index" for tag in found if p.sites.axis in tag)
    return found


def _picked(p: Probe, data: Field, found: Sequence[Tag], tags: Sequence[Tag]) -> Field:
    if not p.sites.has_classes(found):
        return data._replace(tags=tuple(tags))
    return Field(data.at(TARGET), tuple(tags), data.follows | {"label"}, data.steps)


def _gather(p: Probe, node: NodeProto, _name: str) -> Field:
    source, index = node.input[0], p.field(node.input[1])
    axis = attribute(node, "axis", 0) % len(p.shape(source))
    if axis == 0 and _is_identity_matrix(p, source):
        return _marked(p, index, len(index.tags), p.sites.classes, "index")
    data = p.field(source)
    if data.tags[axis] == PARTS and len(positions := p.integers(node.input[1])) == 1:
        return _one_part(p, source, axis, positions[0], len(index.tags))
    found = _indexed(p, source, [index], axis)
    return _picked(p, data, found, (*data.tags[:axis], *index.tags, *data.tags[axis + 1 :]))


def _elements(p: Probe, node: NodeProto) -> tuple[Field, Field, tuple[Tag, ...]]:
    """The data and index of GatherElements or ScatterElements, and the data's tags."""
    data, index = p.fields(node.input[:2])
    shape = list(p.shape(node.input[0]))
    axis = attribute(node, "axis", 0) % len(shape)
    (tag,) = _indexed(p, node.input[0], [index], axis)
    shape[axis] = 1
    if tuple(shape) != p.shape(node.input[1]):
        raise NotUnderstood(_ELSEWHERE)
    return data, index, merged([data.tags, (*index.tags[:axis], tag, *index.tags[axis + 1 :])])


def _gather_elements(p: Probe, node: NodeProto, _name: str) -> Field:
    data, index, tags = _elements(p, node)
    return _picked(p, data, tags, index.tags)


def _gather_nd(p: Probe, node: NodeProto, _name: str) -> Field:
    parts, batch = _parts(p, node.input[1], -1), attribute(node, "batch_dims", 0)
    if (len(parts), batch) == (1, 0) and _is_identity_matrix(p, node.input[0]):
        return _marked(p, parts[0], len(parts[0].tags), p.sites.classes, "index")
    data = p.field(node.input[0])
    found = _indexed(p, node.input[0], parts, batch)
    shared = merged([data.tags[:batch], parts[0].tags[:batch]])
    rest = data.tags[batch + len(parts) :]
    return _picked(p, data, found, (*shared, *parts[0].tags[batch:], *rest))


def _written(
    p: Probe, node: NodeProto, tags: Sequence[Tag], index_tags: Sequence[Tag], at_label: bool
) -> Field:
    """The result of a scatter that reaches each row once."""
    data, updates = p.fields([node.input[0], node.input[2]])
    sizes = zip(merged([index_tags, updates.tags]), index_tags, p.shape(node.input[2]), strict=True)
    reached = {axis for tag in tags for axis in tag}
    op_type, combine = _COMBINE.get(attribute(node, "reduction", "none"), ("", None))
    if not combine or not reached >= {*p.sites.rows} or PARTS in (*tags, *updates.tags):
        raise NotUnderstood(_ELSEWHERE)
    if at_label and any(size > 1 and not tag for _, tag, size in sizes):
        raise NotUnderstood(_ELSEWHERE)
    steps = updates.formula()
    steps = formulas.applied(op_type, [data.formula(), steps]) if op_type else steps
    if not at_label:
        samples = np.asarray(combine(data.samples, updates.samples))
        return Field(samples, tuple(tags), follows([data, updates]), steps)
    target = combine(data.at(TARGET), updates.at(TARGET))
    samples = _stacked([target, data.at(OTHER)])[:, 0]
    return Field(samples, tuple(tags), follows([data, updates]) | {"label"}, steps)


def _scatter_elements(p: Probe, node: NodeProto, _name: str) -> Field:
    _, index, tags = _elements(p, node)
    if not p.sites.has_classes(tags):
        raise NotUnderstood(_ELSEWHERE)
    return _written(p, node, tags, index.tags, True)


def _scatter_nd(p: Probe, node: NodeProto, _name: str) -> Field:
    data, parts = p.field(node.input[0]), _parts(p, node.input[1], -1)
    found, listed = _indexed(p, node.input[0], parts, 0), parts[0].tags
    if any(size > 1 and not tag for size, tag in zip(p.shape(node.input[1]), listed, strict=False)):
        raise NotUnderstood(_ELSEWHERE)
    rest = merged([data.tags[len(parts) :], p.field(node.input[2]).tags[len(listed) :]])
    return _written(p, node, (*found, *rest), (*listed, *rest), p.sites.has_classes(found))


def _refuse(_p: Probe, node: NodeProto, _name: str) -> Field:
    raise NotUnderstood(f"goes through {node.op_type}")


RULES: dict[str, Callable[[Probe, NodeProto, str], Field]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    "Transpose": _transpose,
    "Range": _range,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "EyeLike": _refuse,  # Gather reads it whole.
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
