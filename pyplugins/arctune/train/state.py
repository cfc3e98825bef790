"""The buffers of a step graph: its inputs that stay on the device from step to step."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from arctune.graph.builder import Builder
from arctune.runtime.executor import NEXT


@dataclass(frozen=True)
class Buffer:
    """It starts as `initial`, or as zeros. A checkpoint holds every `persistent` one."""

    dtype: npt.DTypeLike
    shape: tuple[int, ...]
    persistent: bool = False
    initial: np.ndarray | None = None

    @classmethod
    def of(cls, initial: np.ndarray) -> "Buffer":
        return cls(initial.dtype, initial.shape, True, initial)

    def fresh(self) -> np.ndarray:
        return np.zeros(self.shape, self.dtype) if self.initial is None else self.initial.copy()


class State:
    """Declares buffers while a graph is built."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.buffers: dict[str, Buffer] = {}
        self.updated: list[str] = []

    def add(self, name: str, buffer: Buffer) -> str:
        self.buffers[name] = buffer
        return self.b.input(name, buffer.dtype, buffer.shape)

    def promote(self, name: str) -> None:
        """Makes a buffer of one of the graph's weights."""
        self.buffers[name] = Buffer.of(self.b.promote(name))

    def zeros(self, name: str, like: str, persistent: bool = False) -> str:
        return self.add(name, Buffer(np.float32, self.buffers[like].shape, persistent))

    def next(self, name: str) -> str:
        """The name to give to a buffer's next value."""
        self.updated.append(name + NEXT)
        return name + NEXT
