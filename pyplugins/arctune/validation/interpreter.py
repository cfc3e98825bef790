"""The reference: a graph run node by node, each result computed in float64 and rounded once."""

import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from arctune.errors import InputError
from arctune.graph.nodes import attribute, described, qualified, reads
from arctune.validation.operators import Operator
from arctune.validation.rounding import Rounding
from arctune.validation.subject import Subject
from arctune.validation.tensors import Values, is_float

Watcher = Callable[[onnx.NodeProto, Mapping[str, Any]], None]
Scope = MutableMapping[str, Any]


class NodeError(InputError):
    """A node cannot run on the values that reached it."""

    def __init__(self, node: onnx.NodeProto, inputs: Mapping[str, Any], reason: str) -> None:
        self.node = node
        self.shapes = [x.shape for x in inputs.values() if isinstance(x, np.ndarray)]
        shapes = ", ".join(str(list(shape)) for shape in self.shapes)
        where = f" on inputs shaped {shapes}" if shapes else ""
        super().__init__(f"{described(node)} cannot run{where}: {reason.rstrip('.')}.")


class Interpreter:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.graph = subject, subject.model.graph
        self.nodes = list(self.graph.node)
        # By the id of a message, which stays the same for as long as the entry holds it.
        self._operators: dict[int, Operator] = {}
        self._subgraphs: dict[int, tuple[onnx.GraphProto, list[onnx.NodeProto], Values]] = {}
        self._rounding: Rounding | None = None
        self._watch: Watcher | None = None
        self.weights = self._weights(self.graph)

    def run(
        self,
        feeds: Mapping[str, Any],
        names: Collection[str],
        rounding: Rounding | None = None,
        nodes: Sequence[onnx.NodeProto] | None = None,
        watch: Watcher | None = None,
    ) -> Values:
        """The values `names`, from all nodes or from `nodes`. `watch` sees each before it runs."""
        self._rounding, self._watch = rounding, watch
        scope = {**self.weights, **feeds}
        nodes = self.nodes if nodes is None else nodes
        readers = Counter(name for node in nodes for name in reads(node))
        with np.errstate(all="ignore"):
            for node in nodes:
                self._step(node, scope)
                readers.subtract(read := reads(node))
                for name in {*read, *node.output}:
                    if not readers[name] and name not in names:
                        scope.pop(name, None)
        return {name: scope[name] for name in names}

    def borrowed_ops(self) -> list[str]:
        """The ops that ONNX Runtime has computed in NumPy's place."""
        return sorted({each.op for each in self._operators.values() if not each.in_numpy})

    def _weights(self, graph: onnx.GraphProto) -> Values:
        weights = {}
        try:
            for tensor in graph.initializer:
                weights[tensor.name] = self.subject.weight(tensor)
            for sparse in graph.sparse_initializer:
                tensor = sparse.values
                values, places = map(self.subject.weight, (tensor, sparse.indices))
                dense = weights[tensor.name] = np.zeros(tuple(sparse.dims), values.dtype)
                if places.ndim == 2:
                    places = np.ravel_multi_index(tuple(places.T), dense.shape)
                dense.flat[places] = values
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"{self.subject.name}: the weight {tensor.name!r} is damaged: {error}"
            ) from error
        return weights

    def _step(self, node: onnx.NodeProto, scope: Scope) -> None:
        inputs = {name: scope[name] for name in reads(node)}
        if self._watch:
            self._watch(node, inputs)
        control = {"If": self._if, "Loop": self._loop, "Scan": self._scan}
        try:
            if flow := control.get(qualified(node.op_type, node.domain)):
                results = flow(node, scope, [inputs.get(name) for name in node.input])
                scope.update(zip(node.output, results, strict=True))
            elif any(node.output):
                scope.update(self._compute(node, inputs))
        except NodeError:
            raise
        except (ValueError, IndexError, TypeError, AttributeError, KeyError) as error:
            raise NodeError(node, inputs, str(error)) from error

    def _compute(self, node: onnx.NodeProto, inputs: Values) -> Values:
        if id(node) not in self._operators:
            self._operators[id(node)] = Operator(node, self.subject.model.opset_import)
        operator, rounding = self._operators[id(node)], self._rounding
        exact = rounding.disturbed(node, inputs, operator.output_size) if rounding else inputs
        results, types = operator(exact, inputs)
        tensors = inputs | results
        for name, y in results.items():
            if is_float(y) and rounding:
                results[name] = rounding.stored(node, tensors, name, types[name])
            elif is_float(y):
                results[name] = y.astype(types[name], copy=False)
        return results

    def _call(self, graph: onnx.GraphProto, outer: Scope, arguments: Iterable[Any]) -> list[Any]:
        if id(graph) not in self._subgraphs:
            self._subgraphs[id(graph)] = graph, list(graph.node), self._weights(graph)
        _, nodes, weights = self._subgraphs[id(graph)]
        given = dict(zip((value.name for value in graph.input), arguments, strict=False))
        scope = ChainMap(weights | given, outer)
        for node in nodes:
            self._step(node, scope)
        return [scope[value.name] for value in graph.output]

    def _if(self, node: onnx.NodeProto, scope: Scope, inputs: list[Any]) -> list[Any]:
        branch = "then_branch" if inputs[0].item() else "else_branch"
        return self._call(attribute(node, branch), scope, [])

    def _loop(self, node: onnx.NodeProto, scope: Scope, inputs: list[Any]) -> list[Any]:
        count, condition, *state = inputs
        body, rows = attribute(node, "body"), []
        again = np.array(True) if condition is None else condition
        for turn in itertools.count() if count is None else range(count.item()):
            if not again.item():
                break
            again, *results = self._call(body, scope, [np.array(turn), again, *state])
            state, scanned = results[: len(state)], results[len(state) :]
            rows.append(scanned)
        return [*state, *_stacked(rows, body.output[1 + len(state) :])]

    def _scan(self, node: onnx.NodeProto, scope: Scope, inputs: list[Any]) -> list[Any]:
        body, carried = attribute(node, "body"), len(inputs) - attribute(node, "num_scan_inputs")

        def layout(side: str, arrays: list[Any]) -> Iterable[tuple[Any, int, int]]:
            axes, flips = (
                attribute(node, f"scan_{side}_{key}") or [0] * len(arrays)
                for key in ("axes", "directions")
            )
            return zip(arrays, axes, (-1 if flip else 1 for flip in flips), strict=True)

        state, rows = inputs[:carried], []
        runs = [
            np.moveaxis(x, axis, 0)[::way] for x, axis, way in layout("input", inputs[carried:])
        ]
        for items in zip(*runs, strict=True):
            results = self._call(body, scope, [*state, *map(np.asarray, items)])
            state = results[:carried]
            rows.append(results[carried:])
        stacks = layout("output", _stacked(rows, body.output[carried:]))
        return [*state, *(np.moveaxis(x[::way], 0, axis) for x, axis, way in stacks)]


def _stacked(rows: list[list[Any]], declared: Sequence[onnx.ValueInfoProto]) -> list[np.ndarray]:
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    return [
        np.empty(
            [0, *(dim.dim_value for dim in kind.shape.dim)],
            helper.tensor_dtype_to_np_dtype(kind.elem_type or onnx.TensorProto.FLOAT),
        )
        for kind in (value.type.tensor_type for value in declared)
    ]
