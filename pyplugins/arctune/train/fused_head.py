"""The head as two fused ops, which never hold the logits, and the sampling of its classes."""

import functools
import math

import numpy as np
import onnx

from arctune.graph.builder import Builder
from arctune.model.export import CENTRES
from arctune.ops import DOMAIN
from arctune.train.head import Head

_MOST_SHUFFLED = 2**14  # classes, which cost less than the other way's additional nodes
_FEWEST_NUMBERS, _OFFSET_TERMS = 1024, 3


def sample_classes(
    b: Builder, labels: str, seed: str, classes: int, rate: float, shuffle: bool = False
) -> list[str]:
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
    draw = _shuffled_others if shuffle or classes <= _MOST_SHUFFLED else _stratified_others
    rows = b.op("ScatterElements", draw(b, own, seed, classes, rate), places, once)
    return [rows, b.cast(first, np.int32)]


def _shuffled_others(b: Builder, own: str, seed: str, classes: int, rate: float) -> str:
    """A slot for each of `own`, holding anything, and then the sample, with -1 for those."""
    places = np.arange(int(b.shape(own)[0]), dtype=np.int32)
    none = np.full_like(places, -1)
    # Empty slots make the pool as long as the batch, which TensorRT's scatter needs.
    pool = np.r_[np.arange(classes, dtype=np.int32), none[classes:]]
    others = b.op("ScatterElements", pool, own, none)
    shuffled = b.multi("ShuffleBatch", [others, seed], 3, domain=DOMAIN)[0]
    # Not Concat, whose CUDA kernel uploads a table as long as its output on every run.
    picks = np.r_[places, np.arange(math.ceil(rate * len(pool)), dtype=np.int32)]
    return b.op("Gather", shuffled, picks)


def _stratified_others(b: Builder, own: str, seed: str, classes: int, rate: float) -> str:
    """The same in time that follows the sample: one class from each of as many runs of classes.

    The runs lie on a circle and start anywhere, so their unequal lengths favour no class.
    """
    batch, count = int(b.shape(own)[0]), math.ceil(rate * classes)
    length, longer = divmod(classes, count)  # the first runs are longer by one
    lengths = np.r_[np.ones(batch), length + (np.arange(count) < longer)].astype(np.int32)
    starts = (np.cumsum(lengths) - lengths - batch).clip(0).astype(np.int32)
    # Random numbers are a fixed table in a new order.
    size = max(batch + count, _FEWEST_NUMBERS) + _OFFSET_TERMS
    table = np.random.default_rng(0).integers(classes, size=size, dtype=np.int32)
    numbers = b.multi("ShuffleBatch", [table, seed], 3, domain=DOMAIN)[0]

    def on_circle(a: str, step: str) -> str:
        return b.op("Mod", b.op("Add", a, step), classes)

    terms = [b.op("Gather", numbers, [size - 1 - term]) for term in range(_OFFSET_TERMS)]
    offset = functools.reduce(on_circle, terms)
    within = b.op("Mod", b.op("Gather", numbers, np.arange(batch + count, dtype=np.int32)), lengths)
    drawn = on_circle(b.op("Add", within, starts), offset)

    along = on_circle(b.op("Sub", classes, offset), own)
    early, late = b.op("Div", along, length + 1), b.op("Div", b.op("Sub", along, longer), length)
    slots = b.op("Add", b.op("Where", b.op("Less", early, longer), early, late), batch)
    places = np.arange(batch, dtype=np.int32)
    repeated = b.op("Where", b.op("Equal", b.op("Gather", drawn, slots), own), slots, places)
    return b.op("ScatterElements", drawn, repeated, np.full_like(places, -1))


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
