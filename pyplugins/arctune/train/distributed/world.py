"""What the trainer asks of the processes that share a run. These are the answers for one alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from arctune.errors import InputError

T = TypeVar("T")
U = TypeVar("U")
Ask = Callable[[Any], list[Any]]

RING_ID = 2**30  # out of the way of users' own groups


@dataclass(frozen=True)
class Shard:
    """One rank's run of the classes, and its part of each batch."""

    rank: int = 0
    ranks: int = 1
    all_classes: int = 0

    @property
    def classes(self) -> range:
        return range(*(self.all_classes * i // self.ranks for i in (self.rank, self.rank + 1)))

    @property
    def attributes(self) -> dict[str, int]:
        if self.ranks == 1:
            return {}
        place = {"rank": self.rank, "nranks": self.ranks, "ring_id": RING_ID}
        return {**place, "class_offset": self.classes.start}

    def centre_rows(self, sub_centres: int) -> range | None:
        """Its rows of all the centres; None if it has them all."""
        own = self.classes
        return range(own.start * sub_centres, own.stop * sub_centres) if self.ranks > 1 else None

    def batch_places(self, batch_size: int) -> np.ndarray:
        """Every rank takes as many rows. Those past the end repeat the last, and are dropped."""
        count = -(-batch_size // self.ranks)
        return np.minimum(self.rank * count + np.arange(count), batch_size - 1)


class World:
    """Every rank calls the same methods in the same order."""

    rank, size = 0, 1

    def shard(self, classes: int) -> Shard:
        if classes < self.size:
            raise InputError(f"Each rank needs a class: got {self.size} ranks, {classes} classes.")
        return Shard(self.rank, self.size, classes)

    def open_device(self, device: str) -> str:
        """Connects the ops to the other ranks, and returns this rank's own device."""
        return device

    def waiting(self, where: str) -> AbstractContextManager[None]:
        """Marks work that cannot end without the other ranks, so that it can time out."""
        return nullcontext()

    def all_gather(self, value: T, where: str) -> list[T]:
        """Every rank's `value`."""
        return [value]

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank."""
        return list(flags)

    def on_root(self, function: Callable[[], T], where: str) -> T:
        """Runs on rank 0, for as long as it takes. All get its result, or its ArctuneError."""
        return self.serve(lambda _: function(), lambda _: None, where)

    def serve(self, function: Callable[[Ask], T], answer: Callable[[Any], Any], where: str) -> T:
        """As `on_root`, but `function` is given a way to have every rank `answer` a question."""
        return function(lambda question: [answer(question)])

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[tuple[T, U]]:
        """Yields each item with its result, which only one rank computes."""
        return ((item, function(item)) for item in items)

    def gather_rows(self, rows: np.ndarray) -> np.ndarray:
        """All ranks' rows in order. For a sample: every rank gets them all."""
        return np.concatenate(self.all_gather(rows, "to collect rows"))

    def best_classes(
        self, shard: Shard, classes: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """From each row's best class in this rank's shard to its best of all, and its score."""
        everyones = self.all_gather((shard.classes.start + classes, scores), "to score rows")
        classes, scores = map(np.array, zip(*everyones, strict=True))
        winners, rows = scores.argmax(0), np.arange(scores.shape[1])
        return classes[winners, rows], scores[winners, rows]

    def require_same(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.all_gather(facts, "at the start")
        for rank, theirs in enumerate(others, 1):
            differences = [
                f"{name} is {first.get(name)} on rank 0 and {theirs.get(name)} on rank {rank}"
                for name in {**first, **theirs}
                if first.get(name) != theirs.get(name)
            ]
            if differences:
                raise InputError(f"The ranks disagree: {'; '.join(differences)}.")


SINGLE_PROCESS = World()
