"""Keeping rows that are costly to make, such as decoded images, from one epoch to the next."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from arctune.data.storage import DiskArray

_MOST_BYTES = 2**32
_SHARE_OF_FREE_SPACE = 0.25
_UNSEEN, _SEEN = -2, -1


class RepeatCache:
    """Stores a row on disk when it is asked for a second time, while there is room.

    Data that is read once, as for prediction, so costs no space.
    """

    def __init__(self, count: int, dtype: DTypeLike, row_shape: tuple[int, ...]) -> None:
        self._store = DiskArray(dtype, row_shape)
        self._places = np.full(count, _UNSEEN, np.int32)
        self._lock = threading.Lock()
        room = min(
            _MOST_BYTES, _SHARE_OF_FREE_SPACE * shutil.disk_usage(tempfile.gettempdir()).free
        )
        self._most_rows = int(room // self._store.row_bytes)

    def expect_repeats(self) -> None:
        """From now on, a row is stored the first time."""
        with self._lock:
            self._places[self._places == _UNSEEN] = _SEEN

    def get(self, rows: np.ndarray, make: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        places = self._places[rows]
        stored = places >= 0
        if stored.all():
            return self._store[places]
        result = np.empty((len(rows), *self._store.row_shape), self._store.dtype)
        result[stored] = self._store[places[stored]]
        result[~stored] = make(rows[~stored])
        with self._lock:
            self._places[rows[self._places[rows] == _UNSEEN]] = _SEEN
            first = len(self._store)
            again = np.flatnonzero(places == _SEEN)[: self._most_rows - first]
            self._store.append(result[again])
            self._places[rows[again]] = first + np.arange(len(again))
        return result
