"""Deciding whether a back end agrees with the reference, and where it stops doing so."""

import bisect
import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from arctune.graph.nodes import all_nodes, described, needed, qualified, reads, subgraphs
from arctune.model.parity import is_quantised
from arctune.ops import DOMAIN
from arctune.validation.backends import Backend, NotRun
from arctune.validation.expectation import Expectation
from arctune.validation.interpreter import Interpreter, NodeError
from arctune.validation.randomness import draws_at_random, random_tensors
from arctune.validation.results import Difference, Divergence, Outcome
from arctune.validation.rounding import Rounding
from arctune.validation.subject import Subject
from arctune.validation.tensors import (
    HALVES,
    Values,
    as_array,
    has_nan,
    is_all_nan,
    is_float,
)

_COARSE = 1e-3  # Outputs with wider limits, as in half precision, could hide a wrong node.
_Nodes = Sequence[onnx.NodeProto]


class Judge:
    """One model and one set of inputs."""

    def __init__(self, subject: Subject, feeds: Values) -> None:
        self.subject, self.feeds, self.interpreter = subject, feeds, Interpreter(subject)
        self.random = random_tensors(subject.model.graph)
        self.outputs = [name for name in subject.outputs if name not in self.random]
        self.voids: list[str] = []  # inner tensors that hold nothing but NaN

        def watch(_: onnx.NodeProto, inputs: Mapping[str, Any]) -> None:
            self.voids += [name for name, x in inputs.items() if is_all_nan(x)]

        self.values = self.interpreter.run(feeds, self.outputs, watch=watch)
        self.expectation = functools.cache(lambda gpu: self.expect(self.values, gpu))

    def expect(self, values: Values, gpu: bool = False) -> Expectation:
        """Of tensors computed from the model's inputs."""
        nodes = needed(self.interpreter.nodes, values)
        compute = functools.partial(self.interpreter.run, self.feeds, values, nodes=nodes)
        return Expectation(values, compute, gpu, is_quantised(self.subject.model))

    def check(self, backend: Backend) -> Outcome:
        """Compares the outputs, then single nodes: ours always, and all if there is any doubt."""
        results = backend.run(self.feeds)
        expectation = self.expectation(backend.gpu)
        outcome = Outcome("agrees", backend.account, expectation.compare(results))
        wrong = [each for each in outcome.outputs if each.wrong]
        in_doubt = wrong or self.random or any(d.resolution > _COARSE for d in outcome.outputs)
        nodes = [
            node
            for node in self._live_nodes(self.subject.outputs)
            if in_doubt or any(inner.domain == DOMAIN for inner in all_nodes([node]))
        ]
        if not nodes:
            outcome.status = "differs" if wrong else "agrees"
            return outcome
        try:
            traced = backend.run(self.feeds, self._tensors_of(nodes))
        except NotRun as error:
            outcome.reason += f"; its nodes could not be checked alone: {error}"
            outcome.status = "differs" if wrong else "agrees"
            return outcome
        for node in nodes:
            outcome.nodes_checked += 1
            if fault := self._fault_of(node, self.feeds | traced, traced, backend):
                inside = self._look_inside(node, self.feeds | traced, backend)
                outcome.first_divergence = inside or self._divergence(node, *fault)
                outcome.status = "differs"
                return outcome
        if any(d.error is None for d in wrong) or _any_wrong(
            expectation.compare({d.name: results[d.name] for d in wrong}, centres=traced)
        ):
            outcome.status = "differs"
            outcome.first_divergence = self._bisect(backend, [d.name for d in wrong])
        elif wrong:
            outcome.reason += "; rounding has tipped a tie, and every node is right on its inputs"
            outcome.outputs = [each.but(wrong=0, detail="") for each in outcome.outputs]
        return outcome

    def first_difference(self, other: "Judge", outputs: list[str]) -> Divergence | None:
        """The first node whose result is not that of the same name in another model."""
        theirs = {name for node in other.interpreter.nodes for name in node.output}
        nodes = self._live_nodes(outputs)
        names = [name for node in nodes for name in node.output if name and name in theirs]
        mine, others = (judge.interpreter.run(judge.feeds, names) for judge in (self, other))
        names = [n for n in names if n in outputs or _layout(mine[n]) == _layout(others[n])]
        mine, others = ({name: side[name] for name in names} for side in (mine, others))
        found = self.expect(mine).compare(others, also=[other.expect(others)])
        makers = {name: node for node in nodes for name in node.output}
        first = next((each for each in found if each.wrong), None)
        return self._divergence(makers[first.name], first.name, first.detail) if first else None

    def first_nan(self) -> onnx.NodeProto | None:
        """The first node to give NaN, of those that lead to an output that holds one."""
        nodes = self._live_nodes([name for name, x in self.values.items() if has_nan(x)])
        values = self._tensors_of(nodes)
        return next((n for n in nodes if any(has_nan(values.get(o)) for o in n.output)), None)

    def _live_nodes(self, outputs: Iterable[str]) -> list[onnx.NodeProto]:
        return [
            node
            for node in needed(self.interpreter.nodes, outputs)
            if node.op_type != "Constant" and not draws_at_random(node)
        ]

    def _tensors_of(self, nodes: _Nodes) -> Values:
        """The reference's values of all that these nodes make, or read from other nodes."""
        names = {name for node in nodes for name in (*reads(node), *node.output) if name}
        names -= self.feeds.keys() | self.interpreter.weights.keys()
        return self.interpreter.run(self.feeds, sorted(names))

    def _fault_of(
        self, node: onnx.NodeProto, known: Values, results: Values, backend: Backend
    ) -> tuple[str, str] | None:
        """A wrong output of the node, and how it is wrong, given the very inputs that it had."""
        inputs = {name: known[name] for name in reads(node) if name in known}
        names = [name for name in node.output if name]
        # Between its own nodes, a runtime may hand on more digits than the tensor shows.
        is_kernel = node.domain == DOMAIN and backend.kernels
        halves = [
            n for n, x in inputs.items() if is_float(x) and x.dtype in HALVES and n in results
        ]

        def compute(rounding: Rounding | None = None) -> Values:
            loose = {n: rounding.unrounded(inputs[n]) for n in halves if rounding and not is_kernel}
            return self.interpreter.run(inputs | loose, names, rounding, [node])

        try:
            found = Expectation(compute(), compute, backend.gpu).compare(results)
        except NodeError as error:
            return names[0], str(error)
        return next(((each.name, each.detail) for each in found if each.wrong), None)

    def _look_inside(
        self, outer: onnx.NodeProto, known: Values, backend: Backend
    ) -> Divergence | None:
        """A subgraph shows no tensors, so its nodes run alone, on the first inputs they meet."""
        calls: dict[int, tuple[onnx.NodeProto, Values]] = {}

        def watch(node: onnx.NodeProto, inputs: Mapping[str, Any]) -> None:
            if node is not outer and not any(subgraphs(node)) and inputs:
                calls.setdefault(id(node), (node, dict(inputs)))

        with contextlib.suppress(NodeError):
            self.interpreter.run(known, [], nodes=[outer], watch=watch)
        for node, inputs in calls.values():
            with contextlib.suppress(NotRun):
                if fault := self._fault_of(node, inputs, backend.run_node(node, inputs), backend):
                    detail = f"it comes from {described(node)} in a subgraph"
                    return self._divergence(outer, fault[0], f"{detail}: {fault[1]}")
        return None

    def _bisect(self, backend: Backend, outputs: list[str]) -> Divergence | None:
        """For a fault that needs nodes together. Shows one at a time, so that the others fuse."""
        nodes = self._live_nodes(outputs)

        @functools.cache
        def wrong_at(position: int) -> Difference | None:
            values = self.interpreter.run(self.feeds, [n for n in nodes[position].output if n])
            found = self.expect(values, backend.gpu).compare(backend.run(self.feeds, values))
            return next((each for each in found if each.wrong), None)

        try:
            place = bisect.bisect_left(range(len(nodes) - 1), True, key=lambda i: bool(wrong_at(i)))
            if not nodes or not (found := wrong_at(place)):
                return None
        except NotRun:
            return None
        cause = "It is right when run alone, so the fault lies in how nodes are fused or rounded"
        return self._divergence(nodes[place], found.name, f"{found.detail}. {cause}")

    def _divergence(self, node: onnx.NodeProto, tensor: str, detail: str) -> Divergence:
        index = next(i for i, other in enumerate(self.interpreter.nodes) if other is node)
        return Divergence(node.name, qualified(node.op_type, node.domain), index, tensor, detail)


def _any_wrong(differences: list[Difference]) -> bool:
    return any(each.wrong for each in differences)


def _layout(value: object) -> tuple:
    return as_array(value).shape, as_array(value).dtype
