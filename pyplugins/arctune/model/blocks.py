"""Finds a backbone's blocks from its structure, and chooses the weights that train."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import onnx

from arctune.autodiff import coverage
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.nodes import reads

SHAPE_OPS = {"Shape", "Size"}
_PRODUCTS = {"Conv", "Gather", "Gemm", "MatMul", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN"}
_INTEGER_PRODUCTS = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
_FUSED_PRODUCTS = {"FusedConv", "FusedGemm", "FusedMatMul", "Attention", "MatMulNBits"}
_ALL_PRODUCTS = _PRODUCTS | _INTEGER_PRODUCTS | _FUSED_PRODUCTS
_ATTENTION = {"Softmax", "Attention", "MultiHeadAttention"}
_NEVER_WEIGHTS = (onnx.TensorProto.BOOL, onnx.TensorProto.INT32, onnx.TensorProto.INT64)


@dataclass
class Block:
    """A stretch of the model that a single tensor enters: a transformer layer, a residual unit."""

    weights: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    output: str = ""

    @property
    def products(self) -> set[str]:
        return _ALL_PRODUCTS.intersection(self.ops) if self.weights else set()


def sizes(model: onnx.ModelProto) -> dict[str, int]:
    return {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}


def activations(model: onnx.ModelProto) -> dict[str, None]:
    """The values, in order, that depend both on the inputs' contents and on a weight."""
    from_input = {value.name for value in model.graph.input}
    from_weight = {
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type not in _NEVER_WEIGHTS and math.prod(tensor.dims) > 1
    }
    found: dict[str, None] = {}
    for node in model.graph.node:
        if node.op_type in SHAPE_OPS:
            continue
        for source in (from_input, from_weight):
            if not source.isdisjoint(reads(node)):
                source.update(node.output)
        found.update(
            (name, None) for name in node.output if name in from_input and name in from_weight
        )
    return found


def find_blocks(model: onnx.ModelProto, weights: Collection[str]) -> list[Block]:
    """Splits the model wherever one tensor carries everything, and shares out `weights`."""
    active = activations(model)
    pending = {name: [name] for name in weights}  # value -> the weights that it is made of
    nodes, used = [], []
    for node in model.graph.node:
        sources = [weight for name in reads(node) for weight in pending.get(name, ())]
        if node.output[0] in active:
            nodes.append(node)
            used.append(sources)
        elif node.op_type not in SHAPE_OPS:
            pending.update((name, sources) for name in node.output)
    last_use = {name: index for index, node in enumerate(nodes) for name in reads(node)}
    shared = _shared_by_layers(nodes)

    stretches, alive, unplaced = [Block()], set[str](), set(weights)
    for index, (node, sources) in enumerate(zip(nodes, used, strict=True)):
        stretch = stretches[-1]
        stretch.weights += [name for name in dict.fromkeys(sources) if name in unplaced]
        unplaced.difference_update(sources)
        stretch.ops.append(node.op_type)
        stretch.output = node.output[0]
        alive = {name for name in (*alive, *node.output) if last_use.get(name, -1) > index}
        if len(alive - shared) == 1:
            stretches.append(Block())
    return _with_heads_joined(_join(stretches), Builder(model))


def choose_weights(model: onnx.ModelProto, tune: str, patterns: Collection[str]) -> list[str]:
    """The backbone's weights that `tune` and `tune_weights` name, if all of them can train."""
    if tune in ("head", "projection") and not patterns:
        return []
    found = coverage(model)
    candidates = [*found.blocked, *found.trainable]
    chosen = candidates if tune == "all" else []
    if tune.startswith("last"):
        count = int(tune.partition(":")[2] or 1)
        blocks = find_blocks(model, candidates)
        if count > len(blocks):
            raise InputError(f"Cannot train the last {count} blocks of the {len(blocks)} found.")
        chosen = [name for block in blocks[-count:] for name in block.weights]
    for pattern in patterns:
        chosen = chosen + _matching(model, candidates, pattern)
    if not chosen:
        raise InputError("The backbone has no floating-point weights to train.")
    if blocked := set(found.blocked).intersection(chosen):
        size = sizes(model)
        free = sum(size[name] for name in found.trainable)
        missing = ", ".join(f"{op} ({count})" for op, count in found.missing.items())
        raise InputError(
            f"{len(blocked)} of the chosen weights come before ops with no gradient rule: "
            f"{missing}. Without them, {free:,} of {sum(size[name] for name in candidates):,} "
            "values can train; `arctune inspect` shows which. "
            "arctune.autodiff.register_rule adds a rule."
        )
    return list(dict.fromkeys(chosen))


def _matching(model: onnx.ModelProto, candidates: list[str], pattern: str) -> list[str]:
    """Exporters often leave a weight anonymous, and name the node that reads it."""

    def matches(name: str) -> bool:
        return pattern in name or fnmatchcase(name, pattern)

    read = {name for node in model.graph.node if matches(node.name) for name in node.input}
    found = [name for name in candidates if matches(name) or name in read]
    if not found:
        raise InputError(f"No weight matches '{pattern}'. `arctune inspect --weights` lists them.")
    return found


def _shared_by_layers(nodes: list[onnx.NodeProto]) -> set[str]:
    """Masks and position biases: values that reach the scores of several attention layers.

    A layer may reshape or select from them first, so its own copies count too.
    """
    producers = {name: node for node in nodes for name in node.output}
    layers = Counter[str]()
    for softmax in (node for node in nodes if node.op_type == "Softmax"):
        terms, pending = set[str](), [softmax.input[0]]
        while pending:
            if (name := pending.pop()) in producers and name not in terms:
                terms.add(name)
                if producers[name].op_type not in _ALL_PRODUCTS:
                    pending += producers[name].input
        layers.update(terms)
    shared = {name for name, count in layers.items() if count > 1}
    for node in nodes:
        sources = {name for name in node.input if name in producers}
        if node.output[0] in layers and sources and sources <= shared:
            shared.add(node.output[0])
    return shared


def _with_heads_joined(blocks: list[Block], b: Builder) -> list[Block]:
    """The dense layers after a transformer's pooling belong to its last layer."""
    for index, block in enumerate(blocks):
        if "Softmax" in block.ops and len(b.info(block.output).shape or ()) == 2:
            rest = blocks[index:]
            weights = [name for one in rest for name in one.weights]
            ops = [op for one in rest for op in one.ops]
            if ops.count("Softmax") == block.ops.count("Softmax"):
                return [*blocks[:index], Block(weights, ops, rest[-1].output)]
    return blocks


def _join(stretches: list[Block]) -> list[Block]:
    """A norm joins the product before it, an MLP its attention, and a table the table before."""
    blocks: list[Block] = []
    after_attention = False
    for stretch in stretches:
        before = blocks[-1].products if blocks else set()
        both_tables = before == stretch.products == {"Gather"}
        if not blocks or (before and stretch.products and not (after_attention or both_tables)):
            blocks.append(Block())
        if stretch.products:
            after_attention = not _ATTENTION.isdisjoint(stretch.ops)
        blocks[-1].weights += stretch.weights
        blocks[-1].ops += stretch.ops
        blocks[-1].output = stretch.output or blocks[-1].output
    return [block for block in blocks if block.weights]
