"""Where the embedding is the first token, the layers after the last attention need no other.

That is two thirds of the arithmetic of a transformer's last block.
"""

import onnx

from arctune.graph.builder import Builder
from arctune.graph.nodes import ELEMENTWISE, attribute, keep, op_of, reads
from arctune.train.frozen import downstream


def without_other_tokens(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with the same outputs and weights, which drops those tokens as early as it can."""
    outputs, whole = [value.name for value in model.graph.output], Builder(model)
    varying = downstream(model, whole.inputs) - {""}
    narrow, wide = set[str](), set(outputs)  # wide: some reader needs all of its tokens
    for node in reversed(whole.nodes):
        if wide.isdisjoint(node.output) and _is_tokenwise(whole, node, varying):
            narrow.add(node.output[0])
        elif not _takes_first_token(whole, node):
            wide.update(reads(node))
    if not narrow:
        return model

    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    first = onnx.helper.make_tensor(whole.name("first_token"), onnx.TensorProto.INT64, [1], [0])
    result.graph.initializer.append(first)
    for node in whole.nodes:
        own = onnx.NodeProto()
        own.CopyFrom(node)
        for place, name in enumerate(node.input if node.output[0] in narrow else ()):
            if name not in narrow and name in varying and len(whole.info(name).shape or ()) == 3:
                own.input[place] = whole.name(f"{name}.first")
                cut = onnx.helper.make_node(
                    "Gather", [name, first.name], [own.input[place]], axis=1
                )
                result.graph.node.append(cut)
        result.graph.node.append(own)
    keep(result.graph.value_info, lambda value: value.name not in narrow)
    return result


def _takes_first_token(b: Builder, node: onnx.NodeProto) -> bool:
    if op_of(node) != "Gather" or attribute(node, "axis") != 1:
        return False
    index = b.value(node.input[1])
    return index is not None and not index.any()


def _is_tokenwise(b: Builder, node: onnx.NodeProto, varying: set[str]) -> bool:
    """Whether it makes [batch, tokens, features], each token from that token alone."""
    op, shapes = op_of(node), {name: b.info(name).shape for name in node.input if name}
    if len(node.output) > 1 or len(b.info(node.output[0]).shape or ()) != 3:
        return False
    if op == "MatMul":
        ranks = [len(shapes[name] or ()) for name in node.input]
        return node.input[0] in varying and ranks == [3, 2]
    normalises = op == "LayerNormalization" and attribute(node, "axis", -1) in (2, -1)
    return (normalises or op in ELEMENTWISE) and all(
        shape is not None and (shape[-2:-1] in ((), (1,)) or (len(shape) == 3 and name in varying))
        for name, shape in shapes.items()
    )
