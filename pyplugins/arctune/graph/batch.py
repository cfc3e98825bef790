"""Fixing and freeing the batch size of a model that was exported for one size."""

from collections import Counter

import onnx

from arctune.graph import symbolic
from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, attributes, qualified
from arctune.graph.shape_inference import sizes_of
from arctune.graph.symbolic import Shape

_LARGEST_TRACED_BATCH = 256


def traced_batch_sizes(model: onnx.ModelProto) -> list[int]:
    """The sizes that a graph may hold: 1, then the commonest that its reshapes begin with."""
    targets = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    firsts = Counter(
        int(size)
        for tensor in model.graph.initializer
        if tensor.name in targets
        for size in onnx.numpy_helper.to_array(tensor).flat[:1]
        if 1 < size <= _LARGEST_TRACED_BATCH
    )
    return [1, *(size for size, _ in firsts.most_common(2))]


def fix_batch(model: onnx.ModelProto, size: int) -> onnx.ModelProto:
    """A copy whose inputs state this batch size."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for value in result.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = size
    return result


def free_batch(model: onnx.ModelProto, size: str = "batch") -> onnx.ModelProto:
    """Returns a normalized model with a dynamic first axis wherever an input's was 1.

    Exporters write the 1 into the targets of Reshape and Resize, and into constants that are joined
    to the data. Which 1 was the batch is a guess, so compare the result with the original on a few
    samples.
    """
    original = Builder(model)
    b = Builder()
    skeleton = onnx.ModelProto(opset_import=model.opset_import)
    b.include(skeleton)
    for tensor in model.graph.initializer:
        b.initializer(tensor.name, tensor)
    for value in model.graph.input:
        sizes = sizes_of(value.type)
        if sizes and sizes[0] == 1:
            sizes[0] = size
        b.input(value.name, original.dtype(value.name), sizes)
    b.reserve(name for node in model.graph.node for name in node.output)
    for node in model.graph.node:
        inputs = _freed_inputs(b, node, original.info(node.output[0] or node.input[0]).shape, size)
        if inputs is None:
            b.add(node)
        else:
            settings = attributes(node)
            settings.pop("allowzero", None)
            b.multi(node.op_type, inputs, list(node.output), **settings)
    result = b.to_model([value.name for value in model.graph.output], model.graph.name)
    result.metadata_props.extend(model.metadata_props)
    return result


def _batch_axis(shape: Shape | None, size: str) -> int | None:
    axes = (axis for axis, dim in enumerate(shape or ()) if size in symbolic.factors(dim)[1])
    return next(axes, None)


def _freed_inputs(
    b: Builder, node: onnx.NodeProto, before: Shape | None, size: str
) -> list[str] | None:
    """New inputs for a node whose result had the shape `before`; None if it needs none."""
    op = qualified(node.op_type, node.domain)
    shapes = [b.info(name).shape if name else None for name in node.input]
    axes = [_batch_axis(shape, size) for shape in shapes]
    if op == "Concat" and any(axis is not None for axis in axes) and all(shapes):
        axis = next(axis for axis in axes if axis is not None)
        if axis != attribute(node, "axis") % b.rank(node.input[0]):
            return [_repeated(b, name, axis, size) for name in node.input]
    if not axes or axes[0] is None or before is None:
        return None
    if op == "Resize" and len(node.input) == 4 and node.input[3] and not attribute(node, "axes"):
        target = b.value(node.input[3])
        if target is not None:
            sizes = target.tolist()
            sizes[axes[0]] = b.shape(node.input[0])[axes[0]]
            return [*node.input[:3], b.sizes(sizes)]
    if op == "Reshape" and before:
        return _freed_reshape(b, node, before, axes[0], size)
    return None


def _repeated(b: Builder, name: str, axis: int, size: str) -> str:
    shape = b.shape(name)
    if shape[axis] != 1:
        return name
    return b.op("Expand", name, b.sizes(size if i == axis else 1 for i in range(len(shape))))


def _freed_reshape(
    b: Builder, node: onnx.NodeProto, before: Shape, axis: int, size: str
) -> list[str] | None:
    x, target = node.input
    entries = b.entries(target)
    if entries is None or None in entries.tolist() or _batch_axis(tuple(entries), size) is not None:
        return None
    place = _new_batch_axis(b.shape(x), axis, size, before)
    if place is None:
        return None
    sizes = entries.tolist()
    sizes[place] = symbolic.product([size, before[place]])
    if symbolic.is_concrete(before):
        sizes = [-1 if i == place else old for i, old in enumerate(before)]
    return [x, b.sizes(sizes)]


def _new_batch_axis(source: Shape, axis: int, size: str, target: Shape) -> int | None:
    """Where a Reshape to `target`, which is for one sample, puts the batch of `source[axis]`."""
    starts = [symbolic.product(target[:i]) for i in range(len(target) + 1)]
    first = symbolic.product(source[:axis])
    last = symbolic.quotient(symbolic.product(source[: axis + 1]), size)
    if first not in starts:
        return None
    begin = starts.index(first)
    ones = (i for i in range(begin, len(target)) if target[i] == 1 and starts[i] in (first, last))
    # With no 1 of its own, it is merged with the next axis, unless that holds the features.
    return next(ones, begin if begin == 0 or begin < len(target) - 1 else begin - 1)
