"""What can train in a backbone, and the memory that each choice takes."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from arctune.autodiff import Builder, coverage
from arctune.data import backbone_kind
from arctune.errors import InputError
from arctune.graph.nodes import reads
from arctune.model.backbone import classifier_input, open_backbone, read_model
from arctune.model.blocks import activations, find_blocks, sizes
from arctune.model.projection import usual_width
from arctune.train.frozen import downstream

_STATE_BYTES = 12  # a weight, its gradient and its moment


def inspect_backbone(
    path: Path, embedding: str | None, batch_size: int, length: int | None
) -> dict[str, Any]:
    if batch_size < 1 or (length is not None and length < 1):
        raise InputError("The batch size and the length must be at least 1.")
    whole = read_model(path)
    backbone = open_backbone(whole, embedding)
    model, stated, b = backbone.pooled, Builder(whole), Builder()
    length = length or (224 if backbone_kind(whole) == "images" else 64)
    for name in stated.inputs:
        first, *rest = stated.shape(name)
        shape = [size if isinstance(size, int) else length for size in rest]
        b.input(name, stated.dtype(name), [first if isinstance(first, int) else 1, *shape])
    b.include(model)
    rows = int(b.shape(b.inputs[0])[0])

    def row_bytes(name: str) -> int:
        element_type, shape = b.info(name)
        known = [size for size in shape or () if isinstance(size, int)]
        return math.prod(known) * b.dtype(name).itemsize // rows if element_type else 0

    def shown(name: str) -> list[int | str]:
        return [size if isinstance(size, int) else "any" for size in stated.info(name).shape or ()]

    found, size, active = coverage(model), sizes(model), activations(model)
    blocks = find_blocks(model, [*found.blocked, *found.trainable])
    width = row_bytes(backbone.output) // np.dtype(np.float32).itemsize

    def choice(tune: str, weights: list[str]) -> dict[str, Any]:
        live = downstream(model, weights)
        read = {name for node in model.graph.node if node.output[0] in live for name in reads(node)}
        cached = [name for name in active if name in read and name not in live]
        count = sum(size[name] for name in weights)
        count += 0 if tune == "head" else width * usual_width(width, from_backbone=True)
        return {
            "tune": tune,
            "weights": count,
            "state_bytes": _STATE_BYTES * count,
            "activation_bytes": batch_size * sum(row_bytes(n) for n in active if n in live),
            "cache_bytes": sum(map(row_bytes, cached if weights else [backbone.output])),
            "possible": set(found.blocked).isdisjoint(weights),
        }

    choices = [choice("head", []), choice("projection", [])]
    for count in range(1, len(blocks) + 1):
        weights = [name for block in blocks[-count:] for name in block.weights]
        choices.append(choice(f"last:{count}" if count < len(blocks) else "all", weights))
    candidates = [backbone.tensor, *(v.name for v in whole.graph.output), classifier_input(whole)]
    candidates += [block.output for block in blocks[-3:-1]]
    readers = {name: node.name or node.op_type for node in model.graph.node for name in node.input}
    return {
        "inputs": [
            {"name": name, "type": stated.dtype(name).name, "shape": shown(name)}
            for name in stated.inputs
        ],
        "embedding": backbone.tensor,
        "embeddings": [{"name": n, "shape": shown(n)} for n in dict.fromkeys(candidates) if n],
        "sizes": [batch_size, *b.shape(b.inputs[0])[1:]],
        "choices": choices,
        "missing_rules": found.missing,
        "weights": [
            {
                "name": name,
                "shape": list(b.shape(name)),
                "block": number,
                "node": readers.get(name, ""),
                "trainable": name not in found.blocked,
            }
            for number, block in enumerate(blocks, 1)
            for name in block.weights
        ],
    }
