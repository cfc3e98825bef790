"""Arrays that pass through memory a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np


@dataclass(frozen=True)
class Streamed:
    """`pieces` yields the rows in order, some at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Callable[[], Iterator[np.ndarray]]

    @classmethod
    def of(cls, array: np.ndarray | Streamed) -> Streamed:
        if isinstance(array, Streamed):
            return array
        return cls(array.shape, array.dtype, lambda: iter([array]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tofile(self, file: IO[bytes]) -> None:
        for piece in self.pieces():
            file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
