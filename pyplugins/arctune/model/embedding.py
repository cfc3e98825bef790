"""Chooses the tensor of a backbone that is its embedding, and how that is pooled."""

import re

import onnx

from arctune.data.preprocessor import METADATA_KEY
from arctune.graph.builder import Builder
from arctune.graph.edits import part
from arctune.graph.nodes import attribute, needed, reads
from arctune.model.pooling import Pooling
from arctune.model.publisher import Publisher

_EMBEDDINGS = ("embedding", "sentence_embedding")
_EMBEDDING_NAME = re.compile(r"embed|(^|_)embs?$", re.IGNORECASE)  # image_embeds, embs
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_POOLER = "pooler_output"
_TOWERS = {"images": "image_embeds", "text": "text_embeds"}
_AFTER_A_CLASSIFIER = {"Add", "Flatten", "Identity", "LogSoftmax", "Reshape", "Softmax"}
_PRODUCTS = re.compile("MatMul|Gemm")  # with their fused and quantised forms


def tower(model: onnx.ModelProto, kind: str) -> onnx.ModelProto:
    """The half of a model of both images and texts, such as CLIP, that embeds this kind of data."""
    if not {value.name for value in model.graph.output} >= set(_TOWERS.values()):
        return model
    return part(model, Builder(model), [_TOWERS.get(kind, _TOWERS["images"])])


def choose_tensor(
    model: onnx.ModelProto, b: Builder, mode: str | None, publisher: Publisher | None
) -> str:
    """The model's own embedding, unless the user's `mode` asks for hidden states to pool."""
    outputs = [value.name for value in model.graph.output]
    ranks = {name: len(b.info(name).shape or ()) for name in outputs}
    own = [name for name in _EMBEDDINGS if name in outputs]
    own += [name for name in outputs if _EMBEDDING_NAME.search(name) and ranks[name] == 2]
    states = [name for name in _HIDDEN_STATES if name in outputs]
    # BERT's and ViT's pooler, a dense layer and tanh, was never trained for similarity.
    if _POOLER in outputs and (tokens := _tanh_pooler_input(model, b, _POOLER)):
        states.append(tokens)
    elif _POOLER in outputs and not (publisher and publisher.modules and states):
        own.append(_POOLER)
    return next(iter(states + own if mode else own + states), None) or unnamed_embedding(model)


def unnamed_embedding(model: onnx.ModelProto) -> str:
    """The input of a classifier's last layer, or else the first output."""
    first = model.graph.output[0].name
    classifies = "logits" in first or any("Softmax" in node.op_type for node in _tail(model))
    return (classifies and classifier_input(model)) or first


def choose_pooling(
    model: onnx.ModelProto, b: Builder, tensor: str, publisher: Publisher | None, named: bool
) -> Pooling:
    """The publisher's way. A tensor that the user `named` gets none of the publisher's layers."""
    rank = b.rank(tensor)
    if publisher and publisher.modules and rank == 3:
        return publisher.pooling(with_layers=not named)
    if named or rank > 3:
        return Pooling()
    if rank == 3:
        mode = publisher and publisher.family_mode()
        return Pooling((mode or ("first" if _has_class_token(model, b) else "mean"),))
    exported_here = any(entry.key == METADATA_KEY for entry in model.metadata_props)
    if not publisher or not publisher.modules or exported_here:
        return Pooling()
    products = sum(bool(_PRODUCTS.search(n.op_type)) for n in _after_pooling(model, b, tensor))
    return Pooling(layers=publisher.missing_layers(products))


def classifier_input(model: onnx.ModelProto) -> str | None:
    """The value that enters the model's last matrix product, if that ends the model."""
    tail = _tail(model)
    return tail[-1].input[0] if tail and tail[-1].op_type in ("Gemm", "MatMul") else None


def _tail(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """From the first output back to the nearest node that is not a bias, softmax or reshape."""
    producers = {name: node for node in model.graph.node for name in node.output}
    tail: list[onnx.NodeProto] = []
    sources = [model.graph.output[0].name]
    while node := next((producers[name] for name in sources if name in producers), None):
        tail.append(node)
        sources = list(node.input) if node.op_type in _AFTER_A_CLASSIFIER else []
    return tail if tail and tail[-1].input[0] in producers else []


def _after_pooling(model: onnx.ModelProto, b: Builder, tensor: str) -> list[onnx.NodeProto]:
    """The nodes from the last tensors of tokens to `tensor`, in order."""
    tokens = {value.name for value in model.graph.output if len(b.info(value.name).shape or ()) > 2}
    for node in model.graph.node:
        # Ranks are unknown after a runtime's own ops, and an encoder ends in a norm.
        unknown = b.info(node.output[0]).shape is None if node.output[0] else False
        if unknown and node.op_type.endswith("LayerNormalization"):
            tokens.add(node.output[0])
        tokens.update(name for name in node.output if name and len(b.info(name).shape or ()) > 2)
    return needed(model.graph.node, [tensor], tokens)


def _tanh_pooler_input(model: onnx.ModelProto, b: Builder, output: str) -> str | None:
    """The hidden states, if `output` is a tanh layer on top of them."""
    nodes = _after_pooling(model, b, output)
    if not any("Tanh" in (node.op_type, attribute(node, "activation")) for node in nodes):
        return None
    made = {*b.initializers, *b.inputs, *(name for node in nodes for name in node.output)}
    return next((name for node in nodes for name in reads(node) if name not in made), None)


def _has_class_token(model: onnx.ModelProto, b: Builder) -> bool:
    """A vision transformer puts a learned token before an image's patches."""
    if b.rank(b.inputs[0]) != 4:
        return False
    from_image = set(b.inputs)
    for node in model.graph.node:
        if node.op_type == "Shape" or from_image.isdisjoint(reads(node)):
            continue
        learned_first = node.op_type == "Concat" and node.input[0] not in from_image
        if learned_first and attribute(node, "axis") in (1, -2):
            return len(b.info(node.input[0]).shape or "btw") == 3
        from_image.update(node.output)
    return False
