"""Random ops, on which no two back ends agree, turned into one draw that all of them share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from arctune.graph.nodes import all_nodes, attribute, constant_tensor, qualified, reads
from arctune.validation.interpreter import Interpreter
from arctune.validation.subject import Subject
from arctune.validation.tensors import Values, widened

_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}


def draws_at_random(node: onnx.NodeProto) -> bool:
    """Whether the node or one inside it may. A Dropout's mode is a value, so it may too."""
    inner = list(all_nodes([node]))
    constants = {n.output[0]: t for n in inner if (t := constant_tensor(n)) is not None}
    for each in inner:
        op, mode = qualified(each.op_type, each.domain), "".join(each.input[2:3])
        if op == "Dropout" and mode in constants and not numpy_helper.to_array(constants[mode]):
            continue
        if op in _RANDOM or (op == "Dropout" and mode):
            return True
    return False


def random_tensors(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on a draw."""
    found: set[str] = set()
    for node in graph.node:
        if draws_at_random(node) or not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
    return found


def with_fixed_draws(subject: Subject, feeds: Values, seed: int) -> tuple[Subject, int]:
    """Replaces the random nodes of the main graph, and counts them. Those in subgraphs stay."""
    if not any(map(draws_at_random, subject.model.graph.node)):
        return subject, 0
    interpreter, fixed = Interpreter(subject), subject.copy()
    del fixed.model.graph.node[:]
    values, count = interpreter.weights | feeds, 0
    for node in interpreter.nodes:
        nodes = [node]
        if node.op_type == "Dropout" and draws_at_random(node) and not values[node.input[2]].item():
            nodes = [helper.make_node("Dropout", node.input[:1], node.output, node.name)]
        elif node.op_type in {*_RANDOM, "Dropout"} and draws_at_random(node):
            nodes = _replacement(node, values, np.random.default_rng([seed, count]))
            count += 1
        fixed.model.graph.node.extend(nodes)
        values |= interpreter.run(values, [o for n in nodes for o in n.output if o], nodes=nodes)
    return fixed, count


def _replacement(
    node: onnx.NodeProto, values: Mapping[str, Any], random: np.random.Generator
) -> list[onnx.NodeProto]:
    def constant(name: str, value: Any) -> onnx.NodeProto:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))

    x: Any
    op, x = node.op_type, values[node.input[0]] if node.input else np.zeros((), np.float32)
    shape, dtype = tuple(attribute(node, "shape", x.shape)), x.dtype
    if op == "Dropout":
        ratio = float(values[node.input[1]].item()) if node.input[1] else 0.5
        mask, name = np.asarray(random.random(shape) >= ratio), f"{node.output[0]}.factors"
        return [
            constant(name, np.asarray(mask / (1 - ratio)).astype(dtype)),
            helper.make_node("Mul", [node.input[0], name], node.output[:1], node.name),
            *(constant(output, mask) for output in node.output[1:] if output),
        ]
    drawn: Any
    if op == "Multinomial":  # by the Gumbel-max trick
        noise = random.gumbel(size=(len(x), attribute(node, "sample_size", 1), x.shape[1]))
        drawn, dtype = (widened(x)[:, None] + noise).argmax(2), np.dtype(np.int32)
    elif op == "Bernoulli":
        drawn = random.random(shape) < widened(x)
    elif op.startswith("RandomNormal"):
        drawn = random.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), shape)
    else:
        drawn = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), shape)
    if kind := attribute(node, "dtype"):
        dtype = helper.tensor_dtype_to_np_dtype(kind)
    return [constant(node.output[0], np.asarray(drawn).astype(dtype))]
