"""One graph of a model, indexed for searching and rewriting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from arctune import ops
from arctune.graph import symbolic
from arctune.graph.nodes import (
    all_graphs,
    attribute,
    constant_tensor,
    needed,
    op_of,
    reads,
    set_nodes,
)
from arctune.graph.passes import in_order
from arctune.graph.shape_inference import Inference, Info, sizes_of
from arctune.graph.symbolic import Shape

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")

Weights = Mapping[str, Callable[[], np.ndarray]]
"""Readers of the large initializers, which the graph holds as inputs in their place."""

_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
}


def accumulator(element_type: int) -> int:
    return TensorProto.DOUBLE if element_type == TensorProto.DOUBLE else TensorProto.FLOAT


def _leading_to(nodes: Mapping[int, NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    return needed(in_order(list(nodes.values())), outputs)


class Scope:
    """A sorted graph at opset 18 or later. A pattern lies within one, but for its constants."""

    def __init__(
        self, graph: GraphProto, opsets: dict[str, int], weights: Weights, outer: Scope | None
    ) -> None:
        self.graph, self.opsets, self._weights = graph, opsets, weights
        self.outputs = {value.name for value in graph.output}
        self.tensors: dict[str, TensorProto] = dict(outer.tensors) if outer else {}
        self._taken: set[str] = outer._taken if outer else _names(graph)
        self._known = Inference(opsets, self.tensors)
        self._known.is_exact = False
        self._known.info.update(outer._known.info if outer else {})
        self._given_sizes: set[symbolic.Dim] = set(outer._given_sizes) if outer else set()
        self._stated = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        self._nodes: dict[int, NodeProto] = {}
        self._producers: dict[str, NodeProto] = {}
        self._readers: dict[str, dict[int, NodeProto]] = defaultdict(dict)

        for tensor in graph.initializer:
            self.tensors[tensor.name] = tensor
            self._known.declare(tensor.name, tensor.data_type, tensor.dims)
        for value in graph.input:  # An initializer that is also an input is only a default.
            self.tensors.pop(value.name, None)
            self._known.declare(value.name, value.type.tensor_type.elem_type, _sizes(value.type))
            self._given_sizes.update(self.shape(value.name) or ())
        for node in graph.node:
            self.add(node)

    def inner(self, graph: GraphProto) -> Scope:
        return Scope(graph, self.opsets, self._weights, self)

    def nodes(self, *op_types: str) -> Iterator[NodeProto]:
        """The nodes of these types, or of any, but for those that are replaced on the way."""
        for key, node in list(self._nodes.items()):
            if key in self._nodes and (not op_types or op_of(node) in op_types):
                yield node

    def producer(self, name: str, *op_types: str) -> NodeProto | None:
        node = self._producers.get(name)
        return node if not op_types or op_of(node) in op_types else None

    def readers(self, name: str) -> list[NodeProto]:
        return list(self._readers[name].values())

    def is_used(self, name: str) -> bool:
        return bool(name) and (name in self.outputs or bool(self._readers[name]))

    def only_reader(self, name: str) -> NodeProto | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def other_user(self, name: str, nodes: Collection[int]) -> str | None:
        """Names something, other than the nodes with these ids, that needs a tensor's values."""
        for key, node in self._readers[name].items():
            if key not in nodes and op_of(node) not in ("Shape", "Size"):
                return f"{node.op_type} '{node.name or node.output[0]}'"
        return "the model's outputs" if name in self.outputs else None

    def info(self, name: str) -> Info:
        return self._known.info[name]

    def type(self, name: str) -> int:
        return self.info(name).element_type

    def shape(self, name: str) -> Shape | None:
        return self.info(name).shape

    def is_given(self, size: symbolic.Dim) -> bool:
        """Whether a size is fixed, or that of an input, rather than computed in the graph."""
        return symbolic.factors(size)[1].keys() <= self._given_sizes

    def is_constant(self, name: str) -> bool:
        return name in self.tensors or name in self._weights

    def constant(self, name: str) -> np.ndarray | None:
        tensor = self.tensors.get(name) or self._known.folded.get(name)
        if tensor is not None:
            return numpy_helper.to_array(tensor)
        return self._weights[name]() if name in self._weights else None

    def scalar(self, name: str) -> float | None:
        """The value of a constant of one element, also behind casts and plain arithmetic."""
        node = self.producer(name)
        if not is_single(self.shape(name)) or self.type(name) == TensorProto.STRING:
            return None
        if (array := self.constant(name)) is not None:
            return float(array.item())
        if node is None or self.type(name) not in FLOATS:
            return None
        if op_of(node) in (*RESHAPES, "Cast", "CastLike"):
            value = self.scalar(node.input[0])
        elif op_of(node) in _SCALAR_OPS:
            operands = [self.scalar(operand) for operand in node.input]
            with np.errstate(all="ignore"):
                value = None if None in operands else _SCALAR_OPS[op_of(node)](*operands)
        else:
            return None
        dtype = helper.tensor_dtype_to_np_dtype(self.type(name))
        return None if value is None else float(np.asarray(value).astype(dtype))

    def reduced_axis(self, node: NodeProto) -> int | None:
        """The one axis that a reduction takes, counted from 0."""
        shape = self.shape(node.input[0])
        axes = self.constant(node.input[1]) if any(node.input[1:]) else None
        if shape and axes is not None and axes.size == 1:
            return int(axes.item()) % len(shape)
        whole = not any(node.input[1:]) and not attribute(node, "noop_with_empty_axes")
        return 0 if whole and shape and len(shape) == 1 else None

    def upstream(
        self, names: Iterable[str], through: Collection[str], stop: Collection[str], most: int
    ) -> list[NodeProto]:
        """The nearest nodes of the types `through` that lead to `names`, sorted."""
        names = list(names)
        found: dict[int, NodeProto] = {}
        queue = list(names)
        for name in queue:
            node = self._producers.get(name)
            if node is None or name in stop or id(node) in found or len(found) == most:
                continue
            if op_of(node) in through:
                found[id(node)] = node
                queue += node.input
        return _leading_to(found, names)

    def downstream(self, name: str, through: Collection[str], most: int) -> list[NodeProto]:
        """The nearest nodes of the types `through` that follow from `name`, sorted."""
        found: dict[int, NodeProto] = {}
        queue = [name]
        for value in queue:
            for key, node in self._readers[value].items():
                if key not in found and op_of(node) in through and len(found) < most:
                    found[key] = node
                    queue += filter(None, node.output)
        return _leading_to(found, queue)

    def name(self, hint: str) -> str:
        name, count = f"arctune/{hint}", len(self._taken)
        while name in self._taken:
            name, count = f"arctune/{hint}.{count}", count + 1
        self._taken.add(name)
        return name

    def const(self, value: Any, element_type: int = TensorProto.INT64) -> str:
        array = np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(element_type))
        return self.op("Constant", value=numpy_helper.from_array(array))

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.name(op_type)
        self.add(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def fused(self, op_type: str, *inputs: str, outputs: int = 1, **attributes: Any) -> list[str]:
        """Adds an arctune node, and returns its outputs."""
        names = [self.name(op_type) for _ in range(outputs)]
        self.add(ops.make_node(op_type, inputs, names, names[0], **attributes))
        # A portable body is chosen by its input's type, which ONNX's inference may not reach.
        if self.producer(inputs[0]) and inputs[0] not in self._stated:
            stated = helper.make_tensor_value_info(inputs[0], self.type(inputs[0]), None)
            self.graph.value_info.append(stated)
            self._stated[inputs[0]] = stated.type
        return names

    def cast(self, name: str, element_type: int) -> str:
        return name if self.type(name) == element_type else self.op("Cast", name, to=element_type)

    def add(self, node: NodeProto) -> None:
        self._link(node)
        self._infer(node)

    def redirect(self, node: NodeProto, name: str) -> None:
        """Gives a node another first input, and drops what only the old one needed."""
        old = node.input[0]
        self._unlink(node)
        node.input[0] = name
        self._link(node)
        self._prune([old])

    def replace(self, replacements: dict[str, str]) -> None:
        """Gives each old name to a newly added value, and drops what nothing needs any more."""
        retired = []
        for old, new in replacements.items():
            retired.append(self.name("replaced"))
            self._rename(old, retired[-1])
            if self.is_used(new):
                new = self.op("Identity", new)
            self._rename(new, old)
            if old in self._stated and old not in self.outputs:
                # PyTorch states a scalar for an unreduced loss, which a portable body contradicts.
                self._stated[old].tensor_type.ClearField("shape")
        self._prune([*retired, *replacements])

    def release_shapes(self, replaced: Iterable[str], source: str) -> None:
        """Lets go of tensors that only their shape, which is the source's, still keeps."""
        for name in sorted(replaced):
            for node in self.readers(name):
                if op_of(node) in ("Shape", "Size") and id(node) in self._nodes:
                    self.redirect(node, source)

    def store(self) -> None:
        """Writes the nodes back to the graph. The scope is of no use afterwards."""
        set_nodes(self.graph, _leading_to(self._nodes, self.outputs))

    def _rename(self, old: str, new: str) -> None:
        node = self._producers[new] = self._producers.pop(old)
        node.output[list(node.output).index(old)] = new

    def _prune(self, names: list[str]) -> None:
        while names:
            node = self._producers.get(names.pop())
            if node is not None and not any(map(self.is_used, node.output)):
                self._unlink(node)
                del self._nodes[id(node)]
                names += reads(node)

    def _link(self, node: NodeProto) -> None:
        self._nodes[id(node)] = node
        self._producers.update((name, node) for name in node.output if name)
        for name in reads(node):
            self._readers[name][id(node)] = node

    def _unlink(self, node: NodeProto) -> None:
        for name in node.output:
            self._producers.pop(name, None)
        for name in reads(node):
            self._readers[name].pop(id(node), None)

    def _infer(self, node: NodeProto) -> None:
        if (tensor := constant_tensor(node)) is not None:
            self.tensors[node.output[0]] = tensor
            self._known.declare(node.output[0], tensor.data_type, tensor.dims)
            return
        self._known.add(node)
        for name in filter(None, node.output):
            element_type, shape = self.info(name)
            if shape is None and name in self._stated:
                stated = self._stated[name]
                element_type = element_type or stated.tensor_type.elem_type
                self._known.declare(name, element_type, _sizes(stated))


def is_single(shape: Shape | None) -> bool:
    return shape is not None and all(size == 1 for size in shape)


def _sizes(proto: onnx.TypeProto) -> list[int | str | None] | None:
    """Declared sizes, without the names that exporters give to any free size."""
    sizes = sizes_of(proto)
    return sizes and [
        None
        if isinstance(size, str)
        and (size in ("?", "None", "-1") or "*" in size or size.isdigit() or sizes.count(size) > 1)
        else size
        for size in sizes
    ]


def _names(graph: GraphProto) -> set[str]:
    names: set[str] = set()
    for inner in all_graphs(graph):
        names.update(value.name for value in (*inner.input, *inner.initializer, *inner.node))
        names.update(name for node in inner.node for name in node.output)
    return names
