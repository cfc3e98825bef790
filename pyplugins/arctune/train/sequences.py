"""The frozen part's results for clips and other sequences, whose lengths differ.

A step needs rows of one length, and so trains on a window of each. Held-out rows are scored whole.
"""

import math
from typing import Any

import numpy as np

from arctune.data import DiskArray
from arctune.runtime.rows import run_rows
from arctune.train.views import Feeds

_PAGE = 1024  # bytes


class WholeRows:
    """Runs `session` on a row when it is first asked for, and keeps the results on disk."""

    def __init__(self, session: Any, source: Feeds, count: int) -> None:
        self._session, self._source = session, source
        self.names = [value.name for value in session.get_outputs()]
        self._bytes = DiskArray(np.uint8, (_PAGE,))
        self._starts = np.full((count, len(self.names)), -1)
        self._shapes: dict[str, np.ndarray] = {}
        self._types: dict[str, np.dtype] = {}

    def feeds(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """`rows` have one length."""
        for row in np.unique(rows[self._starts[rows, 0] < 0]).tolist():
            self._store(row)
        return {
            name: np.concatenate([self._read(name, row, self._starts[row, i]) for row in rows])
            for i, name in enumerate(self.names)
        }

    def _store(self, row: int) -> None:
        results = run_rows(self._session, self._source(np.array([row])))
        for i, (name, result) in enumerate(zip(self.names, results, strict=True)):
            if name not in self._shapes:
                self._shapes[name] = np.zeros((len(self._starts), result.ndim), np.int32)
            self._shapes[name][row], self._types[name] = result.shape, result.dtype
            self._starts[row, i], flat = len(self._bytes), result.ravel().view(np.uint8)
            self._bytes.append(np.pad(flat, (0, -len(flat) % _PAGE)).reshape(-1, _PAGE))

    def _read(self, name: str, row: int, start: int) -> np.ndarray:
        shape, dtype = self._shapes[name][row].tolist(), self._types[name]
        size = math.prod(shape) * dtype.itemsize
        pages = self._bytes[start : start + math.ceil(size / _PAGE)]
        return pages.ravel()[:size].view(dtype).reshape(shape)
