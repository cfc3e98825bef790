"""The collectives of a step graph. Each waits for the one before, so all ranks keep one order."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from arctune import autodiff
from arctune.graph.builder import Builder
from arctune.model.export import CENTRES
from arctune.ops import DOMAIN
from arctune.train.distributed.world import RING_ID, Shard
from arctune.train.fused_head import sample_classes
from arctune.train.gradients import Gradient, squared_norm


class Exchange:
    """Joins the network to the head. One rank has nothing to exchange."""

    def __init__(self, b: Builder, embedding: str) -> None:
        self.b, self.embeddings = b, embedding

    def sample(self, labels: str, seed: str, classes: int, rate: float, shuffle: bool) -> list[str]:
        """The centres that take part in a step, and labels into them."""
        return sample_classes(self.b, labels, seed, classes, rate, shuffle)

    def gradients(
        self, seeds: Mapping[str, str], weights: Sequence[str], sparse: bool, device: str
    ) -> dict[str, Gradient]:
        return autodiff.gradients(self.b, seeds, weights, sparse=sparse, device=device)

    def total(
        self, gradients: Mapping[str, Gradient], head_squares: Sequence[str]
    ) -> tuple[dict[str, Gradient], list[str]]:
        """The gradients to apply, and the terms of their squared norm."""
        return dict(gradients), [
            *head_squares,
            *(squared_norm(self.b, g) for g in gradients.values()),
        ]


class ShardedExchange(Exchange):
    """The network sees a rank's part of the batch, and the head all of it."""

    def __init__(self, b: Builder, embedding: str, shard: Shard, batch_size: int) -> None:
        self.b, self._shard, self._own = b, shard, embedding
        count = len(shard.batch_places(batch_size))
        self._start, self._end = shard.rank * count, (shard.rank + 1) * count
        self._spare = shard.ranks * count - batch_size
        # A sum of blocks that are zero but for one rank's rows is a gather.
        placed = b.op("Pad", embedding, [self._start, 0, shard.ranks * count - self._end, 0])
        self.embeddings = b.op("Slice", self._sum(placed), [0], [batch_size], [0])

    def sample(self, labels: str, seed: str, classes: int, rate: float, shuffle: bool) -> list[str]:
        """Each rank draws from its own classes. A row whose class it lacks gets the label -1."""
        b, first = self.b, self._shard.classes.start
        own = b.op("Sub", labels, first)
        held = b.op("And", b.op("Greater", own, -1), b.op("Less", own, classes))
        # One more class stands for all the other ranks'.
        own, seed = b.op("Where", held, own, classes), b.op("Add", seed, self._shard.rank << 40)
        rows, slots = sample_classes(b, own, seed, classes + 1, rate, shuffle)
        none = b.const(-1, np.int32)
        rows = b.op("Where", b.op("Equal", rows, classes), none, rows)
        return [rows, b.op("Where", held, slots, none)]

    def gradients(
        self, seeds: Mapping[str, str], weights: Sequence[str], sparse: bool, device: str
    ) -> dict[str, Gradient]:
        """Dense, as ranks can only sum what has one shape."""
        b, shared = self.b, [name for name in weights if name != CENTRES]
        wanted = [self.embeddings] * bool(shared) + [CENTRES] * (CENTRES in weights)
        gradients = autodiff.gradients(b, seeds, wanted, device=device) if wanted else {}
        if shared:
            term = gradients.pop(self.embeddings)
            assert isinstance(term, str)
            whole = b.op("Pad", self._sum(term), [0, 0, self._spare, 0])
            own = b.op("Slice", whole, [self._start], [self._end], [0])
            gradients |= autodiff.gradients(b, {self._own: own}, shared, device=device)
        return gradients

    def total(
        self, gradients: Mapping[str, Gradient], head_squares: Sequence[str]
    ) -> tuple[dict[str, Gradient], list[str]]:
        """One sum carries all shared gradients, and the squared norm of the ranks' own centres."""
        b = self.b
        own = {name: gradient for name, gradient in gradients.items() if name == CENTRES}
        shared = {name: str(gradient) for name, gradient in gradients.items() if name != CENTRES}
        squares = super().total(own, head_squares)[1]
        shapes = [[int(size) for size in b.shape(name)] for name in shared] + [[1]] * len(squares)
        if not shapes:
            return {}, []
        flat = b.op(
            "Concat", *(b.op("Reshape", x, [-1]) for x in (*shared.values(), *squares)), axis=0
        )
        sizes = [math.prod(shape) for shape in shapes]
        pieces = b.multi("Split", [self._sum(flat), b.const(sizes, np.int64)], len(sizes))
        sums = [
            b.op("Reshape", x, b.const(shape, np.int64))
            for x, shape in zip(pieces, shapes, strict=True)
        ]
        summed, squares = super().total(dict(zip(shared, sums, strict=False)), sums[len(shared) :])
        return {**summed, **own}, squares

    def _sum(self, x: str) -> str:
        ranks = self._shard.ranks
        return self.b.multi("AllReduce", [x], 1, DOMAIN, nranks=ranks, ring_id=RING_ID)[0]
