"""What each input must be for the nodes that it reaches: a label, a cosine, a moment..."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from arctune.graph.nodes import attribute, subgraphs
from arctune.ops import DOMAIN
from arctune.ops.hints import Demand
from arctune.validation.tensors import is_float
from arctune.validation.uses import kind_of, uses_of

# Ops whose outputs hold the values of their first input, or of all.
_KEEP_FIRST = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Cast", "CastLike", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress"),
    *("Clip", "Pad", "Dropout", "ScatterElements", "ScatterND", "ReduceMax", "ReduceMin"),
    *("SplitToSequence", "SequenceAt"),
}
_KEEP_ALL = {"Concat", "Where", "Min", "Max"}
_POSITIVE_AT = {
    **dict.fromkeys(("Sqrt", "Log", "Reciprocal", "Pow", "ReduceLogSum"), 0),
    **{"Div": 1, "Mod": 1, "BatchNormalization": 4},
}


class Survey:
    """Watches a run, in which every tensor's size is known, and traces demands to their source."""

    def __init__(self) -> None:
        self._asked: list[tuple[str, Demand]] = []
        # tensor -> (a tensor that it comes from, what is added to that, or None for a factor)
        self._sources: dict[str, list[tuple[str, float | None]]] = defaultdict(list)

    def watch(self, node: onnx.NodeProto, values: Mapping[str, Any]) -> None:
        inputs = [values.get(name) for name in node.input]
        try:
            if node.domain == DOMAIN:
                self._asked += [ask for ask in _arctune(node, values) if ask[0] in node.input]
            else:
                self._asked += [(node.input[i], demand) for i, demand in _standard(node, inputs)]
            self._link(kind_of(node), node, inputs)
        except (IndexError, KeyError, AttributeError, TypeError, ValueError):
            return  # The node is malformed, as running it will say.

    def demands(self) -> dict[str, Demand]:
        found: dict[str, Demand] = {}
        seen, waiting = set(), [(*asked, 0) for asked in dict.fromkeys(self._asked)]
        while waiting:
            name, demand, depth = waiting.pop(0)
            if (name, demand) in seen or depth > 64:
                continue
            seen.add((name, demand))
            found[name] = found[name].meet(demand) if name in found else demand
            for source, added in self._sources.get(name, ()):
                if passed := _before(demand, added):
                    waiting.append((source, passed, depth + 1))
        return found

    def _link(self, op: str, node: onnx.NodeProto, inputs: list[Any]) -> None:
        links: list[tuple[str, float | None]] = []
        if op in _KEEP_FIRST or op in _KEEP_ALL:
            names = node.input[:1] if op in _KEEP_FIRST else node.input[op == "Where" :]
            links = [(name, 0) for name in names]
        elif op in ("Add", "Sub", "Mul", "Div"):
            for place in (0, 1) if op in ("Add", "Mul") else (0,):
                other = inputs[1 - place]
                if op in ("Add", "Sub") and other.size:
                    most = float(other.max()) if op == "Add" else min(-float(other.min()), 0)
                    links.append((node.input[place], most or 1e-30))
                elif other.size == 1 and other.item() > 0:
                    links.append((node.input[place], None))
        for name in node.output if op == "Split" else node.output[:1]:
            self._sources[name] += [link for link in links if link not in self._sources[name]]
        for graph in subgraphs(node):
            for inner, outer in zip(graph.input, node.input, strict=False):
                self._sources[inner.name] = [(outer, 0)]
            if op == "If":
                for inner, outer in zip(graph.output, node.output, strict=False):
                    self._sources[outer].append((inner.name, 0))


def _before(demand: Demand, added: float | None) -> Demand | None:
    """The demand on x, given one on x + added, or on x times a positive factor."""
    if added == 0:
        return demand
    if demand.kind in ("index", "distinct") and added is not None:
        return Demand(demand.kind, max(demand.size - int(max(added, 0)), 1), demand.axis)
    return demand if demand.kind in ("positive", "rate", "logits") else None


def _standard(node: onnx.NodeProto, inputs: list[Any]) -> Iterator[tuple[int, Demand]]:
    op, axis = node.op_type, attribute(node, "axis", 0)
    if op in ("Gather", "GatherElements", "GatherBlockQuantized"):
        yield 1, Demand("index", inputs[0].shape[axis])
    elif op in ("Scatter", "ScatterElements"):
        yield 1, Demand("distinct", inputs[0].shape[axis], axis)
    elif op in ("GatherND", "ScatterND"):
        sizes = inputs[0].shape[attribute(node, "batch_dims", 0) :][: inputs[1].shape[-1]]
        yield 1, Demand("index" if op == "GatherND" else "distinct", min(sizes), 0)
    elif op == "OneHot":
        yield 0, Demand("index", int(inputs[1].item()))
    elif op == "Equal":  # one-hot, as label == arange(classes)
        for place, other in enumerate(inputs[::-1]):
            if other.size > 2 and np.array_equal(other.ravel(), np.arange(other.size)):
                yield place, Demand("index", other.size)
    elif op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
        yield 0, Demand("logits", axis=1)
        yield 1, Demand("index", inputs[0].shape[1], ignored=attribute(node, "ignore_index"))
        yield from [(2, Demand("positive"))][: len(inputs) - 2]
    elif op in ("Softmax", "LogSoftmax"):
        yield 0, Demand("logits", axis=attribute(node, "axis", -1))
    elif op in ("Acos", "Asin", "Atanh"):
        yield 0, Demand("cosines")
    elif op in _POSITIVE_AT and not (op == "Pow" and np.all(inputs[1] % 1 == 0)):
        yield _POSITIVE_AT[op], Demand("positive")
    elif op in ("MatMul", "Gemm"):
        yield 1, Demand("weights", inputs[0].shape[0 if attribute(node, "transA", 0) else -1])
    elif op == "Conv":
        yield 1, Demand("weights", inputs[1][0].size)
    elif op in ("LSTM", "GRU", "RNN") and len(inputs) > 4:
        yield 4, Demand("length", inputs[0].shape[attribute(node, "layout", 0)])
    elif op == "EmbedLayerNormalization":
        yield 0, Demand("index", len(inputs[2]))
        yield 1, Demand("index", len(inputs[4]))
    elif op == "Adagrad":  # of ai.onnx.preview.training: R, T, then weights, gradients and moments
        yield 0, Demand("rate")
        moments = range(len(inputs) - (len(inputs) - 2) // 3, len(inputs))
        yield from ((place, Demand("positive")) for place in moments)
    elif (
        op == "Cast" and not is_float(inputs[0]) and attribute(node, "to") == onnx.TensorProto.BOOL
    ):
        yield 0, Demand("flag")


def _arctune(node: onnx.NodeProto, values: Mapping[str, Any]) -> Iterator[tuple[str, Demand]]:
    for hints, use, names in uses_of(node, values):
        wanted = hints.demands(use)
        yield from ((name, wanted[formal]) for formal, name in names.items() if formal in wanted)
