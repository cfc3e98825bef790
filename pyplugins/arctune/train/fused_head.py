"""The head as two fused ops, which never hold the logits, and the sampling of its classes."""

import math

import numpy as np
import onnx

from arctune.graph.builder import Builder
from arctune.model.export import CENTRES
from arctune.ops import DOMAIN
from arctune.train.head import Head


def sample_classes(b: Builder, labels: str, seed: str, classes: int, rate: float) -> list[str]:
    """Partial FC. Returns the centres that take part, with -1 for none, and labels into them.

    The first entries are the batch's own classes, each once. Every other class follows with
    probability `rate`.
    """
    own = b.cast(labels, np.int32)
    same = b.op("Equal", b.op("Unsqueeze", own, [1]), own)
    first = b.op("ArgMax", b.cast(same, np.float32), axis=1, keepdims=0)
    places = np.arange(int(b.shape(labels)[0]), dtype=np.int32)
    none = np.full_like(places, -1)
    once = b.op("Where", b.op("Equal", b.cast(first, np.int32), places), own, none)
    # Empty slots make the pool as long as the batch, which TensorRT's scatter needs.
    pool = np.r_[np.arange(classes, dtype=np.int32), none[classes:]]
    others = b.op("ScatterElements", pool, own, none)
    shuffled = b.multi("ShuffleBatch", [others, seed], 3, domain=DOMAIN)[0]
    # Not Concat, whose CUDA kernel uploads a table as long as its output on every run.
    picks = np.r_[places, np.arange(math.ceil(rate * len(pool)), dtype=np.int32)]
    rows = b.op("ScatterElements", b.op("Gather", shuffled, picks), places, once)
    return [rows, b.cast(first, np.int32)]


class FusedHead:
    """Adds the loss and the embeddings' gradient at once. The optimiser updates the centres."""

    def __init__(
        self,
        b: Builder,
        head: Head,
        batch: tuple[str, str, str],
        rows: str | None,
        half: bool,
        with_norm: bool,
    ) -> None:
        """`batch` names the embeddings, the labels and dLoss; `rows` the sampled centres."""
        embedding, labels, d_loss = self.batch = batch
        self.rows = rows
        self.attributes = {
            **head.attributes,
            "products": onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.FLOAT,
        }
        if rows and head.shard.ranks > 1:
            self.attributes["class_offset"] = 0  # each rank has its own labels into its rows
        inputs = [embedding, CENTRES, labels, d_loss, rows]
        outputs = b.multi("MarginHead", inputs, 3 + with_norm, DOMAIN, **self.attributes)
        self.losses, d_embedding, self.log_sum, *self.squares = outputs
        self.seeds = {embedding: d_embedding}
