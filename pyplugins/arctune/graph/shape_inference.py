"""Types, shapes and small integer values, inferred one node at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from arctune.errors import InputError
from arctune.graph import symbolic
from arctune.graph.domains import DOMAINS
from arctune.graph.nodes import attribute, described, op_of, reads, subgraphs
from arctune.graph.symbolic import Entry, Shape

# What ONNX's inference raises, and what ours does on operands that the standard does not allow.
_MISFITS = (
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError),
    *(ValueError, TypeError, LookupError, ArithmeticError),
)


class Info(NamedTuple):
    """A value's element type (0 if unknown) and shape (None if even its rank is unknown)."""

    element_type: int = TensorProto.UNDEFINED
    shape: Shape | None = None


def sizes_of(proto: onnx.TypeProto) -> list[Entry] | None:
    if not proto.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in proto.tensor_type.shape.dim
    ]


def _without_empty_windows(node: onnx.NodeProto, source: Shape, sizes: list[Entry]) -> list[Entry]:
    """Runtimes drop a last window that starts in the padding; older inference counts it."""
    rank = len(source) - 2
    strides, pads = attribute(node, "strides") or [1] * rank, attribute(node, "pads") or [0] * rank
    for axis, (size, count) in enumerate(zip(source[2:], sizes[2:], strict=True)):
        if isinstance(size, int) and isinstance(count, int):
            sizes[axis + 2] = min(count, (size + pads[axis] - 1) // strides[axis] + 1)
    return sizes


def _control_flow_types(
    node: onnx.NodeProto,
    types: Mapping[str, onnx.TypeProto],
    opsets: Sequence[onnx.OperatorSetIdProto],
) -> dict[str, onnx.TypeProto]:
    """By way of a model of this one node, on which onnx 1.19's `infer_node_outputs` can crash."""
    inputs = [helper.make_value_info(name, proto) for name, proto in types.items()]
    model = helper.make_model(helper.make_graph([node], "node", inputs, []), opset_imports=opsets)
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # A branch that is never taken need not fit.
    return {value.name: value.type for value in graph.value_info}


class Inference:
    """What is known about each value of a graph before it runs."""

    def __init__(self, opsets: Mapping[str, int], tensors: Mapping[str, TensorProto]) -> None:
        self._opsets = opsets
        self._tensors = tensors
        self._non_tensors: dict[str, onnx.TypeProto] = {}
        self._entries: dict[str, np.ndarray] = {}
        self.info: dict[str, Info] = {}
        self.folded: dict[str, TensorProto] = {}  # Node outputs whose whole value is known.
        self.origin: dict[str, tuple[str, int]] = {}  # The value and axis that first had each size.
        self.obstacles: dict[str, str] = {}  # Why a value's rank is unknown.
        self.is_exact = True  # No shape rests on a model's own statement, which may be wrong.

    def declare(self, name: str, element_type: int, sizes: Sequence[Entry] | None) -> None:
        """Records a value. Each unknown size gets a name, so that its copies are known equal."""
        if sizes is None:
            self.info[name] = Info(element_type)
            return
        self.obstacles.pop(name, None)
        shape = []
        for axis, size in enumerate(sizes):
            if size is None:
                size = f"{name}[{axis}]".replace("*", "%2A")
            if isinstance(size, str):
                self.origin.setdefault(size, (name, axis))
            shape.append(size if isinstance(size, str) else int(size))
        self.info[name] = Info(element_type, tuple(shape))

    def entries(self, name: str) -> np.ndarray | None:
        """The elements of a small integer tensor, as far as they are known."""
        if name in self._entries:
            return self._entries[name]
        shape = self._small_integer_shape(name)
        if shape is None:
            return None
        if name in self._tensors:
            return numpy_helper.to_array(self._tensors[name]).astype(object)
        return np.full(shape, None, object)

    def add(self, node: onnx.NodeProto, strict: bool = False) -> None:
        """Records a node's outputs, as unknown if ONNX refuses the node and not `strict`.

        Runtimes take attributes and types that ONNX does not. None takes shapes that do not fit.
        """
        obstacle = next(filter(None, map(self.obstacles.get, node.input)), None)
        try:
            if node.domain in DOMAINS:
                self._add_registered(node)
            else:
                self._add_standard(node)
        except _MISFITS as error:
            label = f"{node.op_type} node '{node.name or node.output[0]}'"
            shapes = [self.info.get(name, Info()).shape for name in node.input if name]
            obstacle = f"{label} does not fit its inputs, of shapes {shapes}: {error}"
            if strict or (self.is_exact and isinstance(error, onnx.shape_inference.InferenceError)):
                raise InputError(obstacle) from error
        for name in filter(None, node.output):
            if self.info.setdefault(name, Info()).shape is None:
                self.obstacles[name] = obstacle or f"ONNX cannot tell what {described(node)} gives"

    def _add_registered(self, node: onnx.NodeProto) -> None:
        inputs = [self.info[name] if name else Info() for name in node.input]
        outputs = DOMAINS[node.domain].output_types(node, inputs)
        for name, (element_type, sizes) in zip(node.output, outputs, strict=False):
            if name:
                self.declare(name, element_type, sizes)

    def _add_standard(self, node: onnx.NodeProto) -> None:
        op = op_of(node)
        types = self._standard_types(node)
        for name in filter(None, node.output):
            proto = types.get(name, onnx.TypeProto())
            if proto.WhichOneof("value") not in (None, "tensor_type"):
                self._non_tensors[name] = proto
            sizes = sizes_of(proto)
            self.declare(name, proto.tensor_type.elem_type, self._refine(op, node, sizes))
        if op == node.op_type and len(node.output) == 1:
            self._follow(node)

    def _small_integer_shape(self, name: str) -> tuple[int, ...] | None:
        element_type, shape = self.info[name]
        if element_type not in (*symbolic.INDEX_TYPES, TensorProto.BOOL) or shape is None:
            return None
        sizes = tuple(size for size in shape if isinstance(size, int))
        return sizes if sizes == shape and math.prod(sizes) <= symbolic.LONGEST else None

    def _standard_types(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        version = self._opsets.get(node.domain, 1)
        if not onnx.defs.has(node.op_type, version, node.domain):
            return {}
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        types, data = {}, {}
        for name in reads(node):
            element_type, shape = self.info[name]
            if name in self._non_tensors:
                types[name] = self._non_tensors[name]
            elif element_type := element_type or self._implied_type(node, schema, name):
                types[name] = helper.make_tensor_type_proto(element_type, shape)
            else:
                return {}
            tensor = self.folded.get(name) or self._tensors.get(name)
            if tensor is not None and math.prod(tensor.dims) <= symbolic.LONGEST:
                data[name] = tensor
        opsets = [helper.make_opsetid(*item) for item in self._opsets.items()]
        if any(subgraphs(node)):
            return _control_flow_types(node, types, opsets)
        return onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=opsets
        )

    def _implied_type(self, node: onnx.NodeProto, schema: onnx.defs.OpSchema, name: str) -> int:
        """For an input of unknown type: that of another which must match it, or 0."""
        if node.op_type in ("Cast", "Shape", "Size"):
            return TensorProto.FLOAT  # any type gives the same result
        formals = list(zip(node.input, schema.inputs, strict=False))
        kinds = {formal.type_str for actual, formal in formals if actual == name}
        peers = (actual for actual, formal in formals if actual and formal.type_str in kinds)
        return next(filter(None, (self.info[peer].element_type for peer in peers)), 0)

    def _refine(
        self, op: str, node: onnx.NodeProto, sizes: list[Entry] | None
    ) -> list[Entry] | None:
        """Adds what named sizes tell to the result of ONNX's own inference."""
        source = self.info[node.input[0]].shape if node.input and node.input[0] else None
        if op in ("MaxPool", "AveragePool") and sizes and source and attribute(node, "ceil_mode"):
            return _without_empty_windows(node, source, sizes)
        if sizes is not None and None not in sizes:
            return sizes
        if op in ("Add", "Sub", "Mul", "Div") and source is not None:
            other = self.info[node.input[1]].shape
            return None if other is None else symbolic.broadcast(source, other)
        if op == "Conv" and sizes is None and source is not None:
            filters = self.info[node.input[1]].shape
            return [source[0], filters[0] if filters else None, *[None] * (len(source) - 2)]
        if op == "Resize" and source is not None and not attribute(node, "axes"):
            return self._resized(node, source, sizes or [None] * len(source))
        if op in ("Reshape", "Expand", "ConstantOfShape"):
            target = self.entries(node.input[-1])
            if target is None:
                return sizes
            if op == "Reshape":
                return symbolic.reshaped(source, list(target), attribute(node, "allowzero", 0))
            if op == "Expand":
                return None if source is None else symbolic.broadcast(source, list(target))
            return list(target)
        if op == "Flatten" and source is not None:
            axis = attribute(node, "axis", 1)
            return [symbolic.product(source[:axis]), symbolic.product(source[axis:])]
        if op == "Range":
            bounds = [self.entries(name) for name in node.input]
            start, limit, step = (None if bound is None else bound.item() for bound in bounds)
            return [limit if (start, step) == (0, 1) and isinstance(limit, str) else None]
        if op == "Slice" and source is not None:
            return self._sliced(node, source, sizes)
        return sizes

    def _sliced(
        self, node: onnx.NodeProto, source: Shape, sizes: list[Entry] | None
    ) -> list[Entry] | None:
        """Axes that a Slice does not name keep their size, whatever its bounds are."""
        named = len(node.input) > 3 and node.input[3]
        entries = self.entries(node.input[3] if named else node.input[1])
        if entries is None or (named and not symbolic.is_concrete(entries)):
            return sizes
        axes = {axis % len(source) for axis in (entries if named else range(len(entries)))}
        sizes = sizes or [None] * len(source)
        bounds = [self.entries(name) for name in node.input[1:] if name]
        if len(axes) == 1 and all(bound is not None for bound in bounds):
            (axis,) = axes
            start, end, *rest = (bound.item() for bound in bounds if bound is not None)
            limit, from_zero = source[axis], start == 0 and rest[bool(named) :] in ([], [1])
            if from_zero and isinstance(limit, int) and isinstance(end, str) and "*" not in end:
                sizes[axis] = symbolic.clipped(end, limit)
        return [sizes[axis] if axis in axes else size for axis, size in enumerate(source)]

    def _resized(self, node: onnx.NodeProto, source: Shape, sizes: list[Entry]) -> list[Entry]:
        if len(node.input) > 3 and node.input[3]:
            target = self.entries(node.input[3])
            return sizes if target is None else list(target)
        if node.input[2] not in self._tensors:
            return sizes
        scales = numpy_helper.to_array(self._tensors[node.input[2]]).tolist()
        return [
            symbolic.product([old, int(scale)]) if scale.is_integer() else new
            for old, new, scale in zip(source, sizes, scales, strict=True)
        ]

    def _follow(self, node: onnx.NodeProto) -> None:
        name = node.output[0]
        shape = self._small_integer_shape(name)
        if shape is None:
            return
        if node.op_type in ("Shape", "Size"):
            source = self.info[node.input[0]].shape
            if source is None:
                return
            window = slice(attribute(node, "start"), attribute(node, "end"))
            result = source[window] if node.op_type == "Shape" else symbolic.product(source)
        else:
            args = [self.entries(source) for source in node.input if source]
            known = [arg for arg in args if arg is not None]
            if len(known) < len(args) or (result := symbolic.evaluate(node, known, shape)) is None:
                return
        entries = self._entries[name] = np.array(result, object).reshape(shape)
        if symbolic.is_concrete(entries.flat):
            dtype = helper.tensor_dtype_to_np_dtype(self.info[name].element_type)
            self.folded[name] = numpy_helper.from_array(
                entries.astype(np.int64).astype(dtype), name
            )
