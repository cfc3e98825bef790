"""The graphs that keep a device's examples: `add` and `forget`."""

import numpy as np
import onnx

from arctune.device.layout import Graph, Layout, kept
from arctune.device.names import (
    EMBEDDING,
    EXAMPLES,
    INHERITED,
    LABELS,
    LENGTHS,
    MEMORY,
    PROJECTED,
    SLOTS,
    TRAINED,
)
from arctune.model.geometry import SAME_ROW
from arctune.tensorrt.model import PADDED_LENGTH
from arctune.train.frozen import BATCH


def add_graph(layout: Layout) -> onnx.ModelProto:
    """A row replaces its earlier copies, so the newest label holds."""
    b, network = Graph(layout), layout.network
    new = {
        EXAMPLES: b.input(EMBEDDING, np.float32, [BATCH, layout.width]),
        EXAMPLES + LABELS: b.input(SLOTS, np.int64, [BATCH]),
    }
    for feature in network.features if network.weights else ():
        value = feature.declare(b)
        flat = b.op("Reshape", value, [-1, *feature.shape]) if feature.ragged else value
        new[kept(feature.name)] = flat
    starts = None
    if network.mask:
        tokens = b.op("Shape", network.mask, start=1, end=2)
        present = b.cast(b.cast(network.mask, np.bool_), np.int64)
        ends = b.op("Mul", present, b.op("Add", b.arange(tokens), 1))
        new[EXAMPLES + LENGTHS] = b.op("Max", b.op("ReduceMax", ends, [1], keepdims=0), 1)
        first = b.count(b.state(kept(network.mask)))
        added = b.op("Add", first, b.op("Mul", b.arange(b.count(SLOTS)), tokens))
        starts = b.op("Concat", _starts(b), added, axis=0)
    tables = {name: b.op("Concat", b.state(name), value, axis=0) for name, value in new.items()}

    labels = tables[EXAMPLES + LABELS]
    numbers = b.arange(b.count(labels))
    new_numbers = b.op("Slice", numbers, b.count(EXAMPLES), b.count(labels))
    earlier = b.op("Less", b.column(numbers), new_numbers)
    replaced = _any(b, b.op("And", _same(b, tables[EXAMPLES]), earlier))
    rows = _where(b, b.op("And", b.op("Not", replaced), b.op("GreaterOrEqual", labels, 0)))
    rows = b.op("Gather", rows, _within_capacity(b, b.op("Gather", labels, rows)))
    _keep(b, tables, b.op("Concat", [0], rows, axis=0), starts)
    _forget_memory(b, _any(b, _same(b, b.state(MEMORY))))
    return b.to_model(b.results, "add")


def forget_graph(layout: Layout) -> onnx.ModelProto:
    """Drops the rows of one slot, and vacates it."""
    b = Graph(layout)
    slot = b.input(SLOTS, np.int64, [1])
    names = [name for name in layout.first_state if name.startswith(EXAMPLES)]
    tables = {name: b.state(name) for name in names if not name.endswith(PROJECTED)}
    rows = _where(b, b.op("Not", b.op("Equal", EXAMPLES + LABELS, slot)))
    _keep(b, tables, rows, _starts(b) if layout.network.mask else None)
    _forget_memory(b, b.op("Equal", b.state(MEMORY + LABELS), slot))
    here = b.op("Equal", np.arange(layout.slots), slot)
    for name in (INHERITED, TRAINED):
        b.update(name, b.op("Where", here, 0.0, b.state(name)))
    return b.to_model(b.results, "forget")


def gather_features(b: Graph, rows: str) -> None:
    """Defines each feature as a batch of the examples `rows`, padded with zeros."""
    network, tokens = b.layout.network, None
    if network.mask:
        places, present = _tokens(b, _starts(b), EXAMPLES + LENGTHS, rows)
        tokens = b.op("Where", present, places, 0)
    for feature in network.features:
        table = b.state(kept(feature.name))
        b.op("Gather", table, tokens if feature.ragged else rows, out=feature.name)


def _within_capacity(b: Graph, labels: str) -> str:
    """The rows that stay, in order. The oldest of the largest classes go, but no class's last."""
    count = b.count(labels)
    age = b.op("Sub", b.op("Sub", count, 1), b.arange(count))
    _, order = _smallest(b, b.op("Add", b.op("Mul", labels, count), age), count)
    sizes = b.cast(b.counts(labels), np.int64)
    firsts = b.op("CumSum", sizes, np.array(0), exclusive=1)
    newer = b.op("Sub", b.arange(count), b.op("Gather", firsts, b.op("Gather", labels, order)))
    urgency = b.op("Add", b.op("Mul", newer, count), b.op("Gather", age, order))
    classes = b.op("ReduceSum", b.op("Min", sizes, 1))
    staying = b.op("Min", count, b.op("Max", classes, b.layout.capacity))
    return _smallest(b, b.op("Gather", order, _smallest(b, urgency, staying)[1]), staying)[0]


def _keep(b: Graph, tables: dict[str, str], rows: str, starts: str | None) -> None:
    """The examples become the `rows` of `tables`. `starts` are the rows' first tokens."""
    ragged = {kept(feature.name) for feature in b.layout.network.features if feature.ragged}
    if starts:
        places, present = _tokens(b, starts, tables[EXAMPLES + LENGTHS], rows)
        tokens = b.op("Compress", b.op("Reshape", places, [-1]), b.op("Reshape", present, [-1]))
    for name, table in tables.items():
        b.update(name, b.op("Gather", table, tokens if name in ragged else rows))


def _forget_memory(b: Graph, gone: str) -> None:
    b.update(MEMORY, b.op("Where", b.column(gone), 0.0, b.state(MEMORY)))
    b.update(MEMORY + LABELS, b.op("Where", gone, -1, b.state(MEMORY + LABELS)))


def _starts(b: Graph) -> str:
    return b.op("CumSum", b.state(EXAMPLES + LENGTHS), np.array(0), exclusive=1)


def _tokens(b: Graph, starts: str, lengths: str, rows: str) -> tuple[str, str]:
    """Where the tokens of `rows` lie, as [rows, longest], and which of those exist."""
    lengths = b.op("Gather", lengths, rows)
    steps = b.arange(b.op("ReduceMax", lengths, out=b.name(PADDED_LENGTH)))
    places = b.op("Add", b.column(b.op("Gather", starts, rows)), steps)
    return places, b.op("Less", steps, b.column(lengths))


def _same(b: Graph, table: str) -> str:
    return b.op("Greater", b.op("Gemm", table, EMBEDDING, transB=1), SAME_ROW)


def _any(b: Graph, flags: str) -> str:
    return b.cast(b.op("ReduceMax", b.cast(flags, np.float32), [1], keepdims=0), np.bool_)


def _where(b: Graph, flags: str) -> str:
    return b.op("Reshape", b.op("NonZero", flags), [-1])


def _smallest(b: Graph, values: str, count: str) -> list[str]:
    return b.multi("TopK", [values, count], 2, largest=0)
