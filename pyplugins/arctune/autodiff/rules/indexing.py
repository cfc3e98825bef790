"""Rules for ops that select elements by position."""

from collections.abc import Mapping

import numpy as np

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.rules.common import (
    constant,
    expanded,
    masked,
    non_negative,
    scatter_add,
    size_product,
    static,
    transposed,
    zeros,
)
from arctune.graph.builder import Builder
from arctune.graph.nodes import attributes
from arctune.graph.symbolic import Shape


def _count_to(b: Builder, count: str, dtype: type) -> str:
    return b.op("Range", 0, b.cast(b.reshape(count, []), dtype), 1)


@register_rule("GatherND", inputs=[0])
def by_position(b: Builder, call: Call) -> list[str]:
    """For any op that copies elements: runs it on their positions, and adds dy up there."""
    shape = b.shape(call.x)
    total = (size_product(shape),)
    # The CUDA provider's Pad takes no integers, and TensorRT has no float64.
    dtype = np.float64 if call.device == "cuda" else np.int64
    positions = b.reshape(_count_to(b, b.sizes(total), dtype), shape)
    rest = [None if call.node.op_type == "Pad" and i == 2 else x for i, x in enumerate(call.inputs)]
    sources = b.op(call.node.op_type, positions, *rest[1:], **attributes(call.node))
    flat = (b.reshape(b.cast(sources, np.int64), [-1]), b.reshape(call.dy, [-1]))
    return [b.reshape(scatter_add(b, call, total, *flat, axis=0), shape)]


def _placed(b: Builder, block: str, shape: Shape, starts: Mapping[int, int]) -> str:
    """Pads a block with zeros to `shape`, given its start on each axis (< 0: from the end)."""
    whole, part = b.sizes(shape), b.sizes(b.shape(block))
    offsets = [starts.get(axis, 0) for axis in range(len(shape))]
    before = b.op("Add", b.op("Mul", whole, [int(offset < 0) for offset in offsets]), offsets)
    if not all(isinstance(shape[axis], int) for axis in starts):
        before = b.op("Min", b.op("Max", before, 0), whole)
    after = b.op("Sub", b.op("Sub", whole, part), before)
    sliced = [int(axis in starts) for axis in range(len(shape))] * 2
    return b.op("Pad", block, b.op("Mul", b.op("Concat", before, after, axis=0), sliced))


@register_rule("Slice", inputs=[0])
def slice_(b: Builder, call: Call) -> list[str]:
    starts = b.value(call.inputs[1])
    axes, steps = call.input(3), call.input(4)
    given = [b.value(name) if name else np.ones(1) for name in (axes, steps)]
    if starts is None or given[0] is None or given[1] is None or (given[1] != 1).any():
        return by_position(b, call)
    shape = b.shape(call.x)
    offsets = {}
    named = map(int, given[0] if axes else range(len(starts)))
    for axis, start in zip(named, starts.tolist(), strict=True):
        size = shape[axis]
        offsets[axis % len(shape)] = (
            max(-size, min(start, size)) if isinstance(size, int) else start
        )
    return [_placed(b, call.dy, shape, offsets)]


@register_rule("Gather", inputs=[0])
def gather(b: Builder, call: Call) -> list[str]:
    shape, indices = b.shape(call.x), call.inputs[1]
    axis = call.attr("axis", 0) % len(shape)
    index = b.value(indices)
    if index is not None and index.size == 1:
        block = b.reshape(call.dy, [*shape[:axis], 1, *shape[axis + 1 :]])
        return [_placed(b, block, shape, {axis: index.item()})]
    return [_ungathered(b, call, call.dy, indices, shape, axis)]


def _ungathered(b: Builder, call: Call, dy: str, indices: str, shape: Shape, axis: int) -> str:
    outer, inner = size_product(shape[:axis]), size_product(shape[axis + 1 :])
    count = size_product(b.shape(indices))
    values = b.reshape(dy, [outer, count, inner])
    places = expanded(b, b.reshape(indices, [1, count, 1]), (outer, count, inner))
    total = scatter_add(b, call, (outer, shape[axis], inner), places, values, axis=1)
    return b.reshape(total, shape)


@register_rule("GatherElements", inputs=[0])
def gather_elements(b: Builder, call: Call) -> list[str]:
    return [scatter_add(b, call, b.shape(call.x), call.inputs[1], call.dy, call.attr("axis", 0))]


@register_rule("TopK", inputs=[0])
def top_k(b: Builder, call: Call) -> list[str]:
    chosen, axis = call.node.output[1], call.attr("axis", -1)
    return [scatter_add(b, call, b.shape(call.x), chosen, call.dy, axis)]


@register_rule("ScatterND", inputs=[0, 2])
def scatter_nd(b: Builder, call: Call) -> list[str | None]:
    reduction, indices = call.attr("reduction", "none"), call.inputs[1]
    if reduction not in ("none", "add"):
        raise NoRuleError(f"with reduction {reduction}")
    # GatherND would do, but its CUDA kernel may read freed host memory when a graph replays it.
    shape, (depth,) = b.shape(call.x), static(b.shape(indices)[-1:], "indices")
    rows = b.const(0, np.int64)
    for axis, size in enumerate(shape[:depth]):
        index = non_negative(b, b.op("Gather", indices, np.array(axis), axis=-1), size)
        rows = b.op("Add", b.op("Mul", rows, b.sizes([size])), index)
    rows, count = b.reshape(rows, [-1]), size_product(shape[:depth])
    table = b.reshape(call.dy, [count, size_product(shape[depth:])])
    written = b.reshape(b.op("Gather", table, rows), b.shape(call.inputs[2]))
    if reduction == "add":
        return [call.dy, None, written]
    none, marks = zeros(b, [count], np.float32), b.op("Add", zeros(b, b.shape(rows), np.float32), 1)
    kept = b.op("Equal", b.op("ScatterElements", none, rows, marks), 0)
    return [b.reshape(masked(b, table, b.reshape(kept, [count, 1])), shape), None, written]


@register_rule("Pad", inputs=[0])
def pad(b: Builder, call: Call) -> list[str]:
    mode, pads = call.attr("mode", "constant"), b.value(call.inputs[1])
    if mode == "constant":
        return [b.op("Pad", call.dy, b.op("Mul", call.inputs[1], -1), None, call.input(3))]
    shape, gradient = b.shape(call.x), call.dy
    axes = b.value(call.inputs[3]) if call.input(3) else np.arange(len(shape))
    if pads is None or axes is None or call.device == "cuda":
        return by_position(b, call)
    # On each axis this is a Gather, whose gradient TensorRT can take as a small product.
    for axis, ends in zip((axes % len(shape)).tolist(), pads.reshape(2, -1).T, strict=True):
        if ends.any():
            sources = b.op("Pad", _count_to(b, b.sizes([shape[axis]]), np.int64), ends, mode=mode)
            sizes = b.shape(gradient)
            before = (*sizes[:axis], shape[axis], *sizes[axis + 1 :])
            gradient = _ungathered(b, call, gradient, sources, before, axis)
    return [gradient]


@register_rule("Resize", inputs=[0])
def resize(b: Builder, call: Call) -> list[str]:
    """Resizing is a matrix product on each axis. Resizing an identity gives that matrix."""
    settings = attributes(call.node)
    if settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoRuleError("with tf_crop_and_resize")
    if settings.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRuleError("that keeps the aspect ratio")
    shape, resized = b.shape(call.x), b.shape(call.y)
    axes = [axis % len(shape) for axis in settings.pop("axes", range(len(shape)))]
    scales = None if call.input(3) else constant(b, call.inputs[2], "scales")
    gradient = call.dy
    for position, axis in enumerate(axes):
        if shape[axis] == resized[axis] if scales is None else scales[position] == 1:
            continue
        count = _count_to(b, b.sizes([shape[axis]]), np.int64)
        column = b.reshape(count, [1, 1, shape[axis], 1])
        identity = b.cast(b.op("Equal", column, count), np.float32)
        if scales is None:
            target = [None, b.sizes([1, 1, resized[axis], shape[axis]])]
        else:
            target = [b.const([1, 1, scales[position], 1], np.float32)]
        matrix = b.cast(b.op("Resize", identity, None, *target, **settings), b.dtype(gradient))
        matrix = b.reshape(matrix, [resized[axis], shape[axis]])
        order = [*range(axis), *range(axis + 1, len(shape)), axis]
        product = b.op("MatMul", transposed(b, gradient, order), matrix)
        gradient = transposed(b, product, np.argsort(order).tolist())
    return [gradient]
