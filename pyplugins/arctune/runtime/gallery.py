"""Finding rows' nearest classes with TopClasses: its kernel on the CPU, or else its body."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from arctune.errors import SetupError
from arctune.graph.builder import Builder
from arctune.ops import DOMAIN, centre_codes, make_portable
from arctune.ops.families.top_classes import MOST_CLASSES
from arctune.runtime import native
from arctune.runtime.devices import cuda_index, import_onnxruntime
from arctune.runtime.direct import call
from arctune.runtime.session import create_session
from arctune.utils.progress import Progress, no_progress
from arctune.utils.threads import usable

Best = tuple[np.ndarray, np.ndarray]
"""Classes and their scores, each [rows, top], the best first."""

MOST_SCORES = 2**25  # that a portable body holds at once
_BODY_ROWS = 512  # for which a body's block of centres is sized
_KERNEL_WORK = 2**35  # multiply-adds in one call, so that Ctrl-C and progress bars get a turn
_KERNEL_ROWS = 256
_FEWEST_CODED_VALUES = 2**20
# Making the codes costs what they save on about so many rows. A search saves that of some more.
_ROWS_FOR_CODES, _ROWS_OF_A_READ = 400, 30


def merge_best(earlier: Best, later: Best, top: int) -> Best:
    """`later` has the higher classes, and so loses a tie."""
    classes, scores = (np.hstack(pair) for pair in zip(earlier, later, strict=True))
    places = np.argsort(-scores, axis=1, kind="stable")[:, :top]
    return np.take_along_axis(classes, places, 1), np.take_along_axis(scores, places, 1)


def inverse_norms(rows: np.ndarray) -> np.ndarray:
    """Of rows of any size that float32 holds. A row of zeros gets 0."""
    with np.errstate(over="ignore"):
        squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float32).astype(np.float64)
    odd = ~((squares > 1e-24) & (squares < 1e36))
    squares[odd] = np.square(rows[odd], dtype=np.float64).sum(1)
    inverse = 1 / np.sqrt(np.where(squares == 0, np.inf, squares))
    return np.minimum(inverse, np.finfo(np.float32).max).astype(np.float32)


@functools.cache
def has_kernel() -> bool:
    try:
        native.op_number("TopClasses")
    except SetupError:
        return False
    return True


class Gallery:
    """Centres [classes, sub-centres, width] to search. They are not copied, and must not change.

    Args:
        unit: They are of unit length. Otherwise their scores are divided by their lengths.
        resident: On a GPU, they stay there between searches.
    """

    def __init__(
        self,
        centres: np.ndarray,
        device: str = "cpu",
        *,
        unit: bool = False,
        resident: bool = False,
        threads: int | None = None,
    ) -> None:
        self.classes, self._each, self.width = centres.shape
        dtype = centres.dtype if centres.dtype in (np.int8, np.float16) else np.float32
        self._centres = np.require(centres.reshape(-1, self.width), dtype, ["C", "A"])
        self._scale = np.ones(len(self._centres), "f") if unit else inverse_norms(self._centres)
        self._device, self._resident, self._threads = device, resident, threads
        self._on_kernel = device == "cpu" and has_kernel()
        self._codes: tuple[np.ndarray, ...] = ()
        self._searched = 0
        self._sessions: dict[int, Any] = {}
        self._blocks: dict[int, dict[str, Any]] = {}

    def search(self, rows: np.ndarray, top: int = 1, done: Progress = no_progress) -> Best:
        """For unit rows. `done` counts the work in rows."""
        top, rows = min(top, self.classes), np.asarray(rows, np.float32)
        if not self._on_kernel:
            step = min(MOST_CLASSES, max(1, MOST_SCORES // (_BODY_ROWS * self._each)))
            most_rows = MOST_SCORES // (min(step, self.classes) * self._each)
        else:
            step = self.classes if top <= MOST_CLASSES else MOST_CLASSES
            most_rows = max(1, _KERNEL_WORK // (self._centres.size * _KERNEL_ROWS)) * _KERNEL_ROWS
            self._make_codes_if_due(len(rows))
        best = np.empty((len(rows), 0), np.int64), np.empty((len(rows), 0), np.float32)
        for first in range(0, self.classes, step):
            count = min(step, self.classes - first)
            k, own = min(top, count), slice(first * self._each, (first + count) * self._each)
            run = self._kernel(own, k) if self._on_kernel else self._body(own, k)
            classes, scores = np.empty((len(rows), k), np.int64), np.empty((len(rows), k), "f")
            for start in range(0, len(rows), max(1, most_rows)):
                part = slice(start, start + max(1, most_rows))
                scores[part], classes[part] = run(rows[part])
                size = len(rows[part])
                done(size * (first + count) // self.classes - size * first // self.classes)
            best = merge_best(best, (classes + first, scores), top) if first else (classes, scores)
        return best

    def _make_codes_if_due(self, rows: int) -> None:
        self._searched += rows + _ROWS_OF_A_READ
        large = self._centres.size >= _FEWEST_CODED_VALUES and self._centres.dtype != np.int8
        if large and not self._codes and self._searched >= _ROWS_FOR_CODES:
            self._codes = centre_codes(self._centres)

    def _kernel(self, own: slice, k: int) -> Callable[[np.ndarray], Any]:
        given = [array[own] for array in (self._centres, self._scale, *self._codes)]
        threads = self._threads or usable()
        return lambda rows: call(
            "TopClasses", rows, *given, k=k, sub_centres=self._each, threads=threads
        )

    def _body(self, own: slice, k: int) -> Callable[[np.ndarray], Any]:
        if k not in self._sessions:
            b = Builder()
            inputs = [
                b.input("rows", np.float32, ["rows", self.width]),
                b.input("centres", self._centres.dtype, ["centres", self.width]),
                b.input("scale", np.float32, ["centres"]),
            ]
            outputs = b.multi("TopClasses", inputs, 2, DOMAIN, k=k, sub_centres=self._each)
            model = make_portable(b.to_model(outputs))
            self._sessions[k] = create_session(
                model, self._device, kernels=False, threads=self._threads
            )
        feeds = self._blocks.get(own.start) or {
            "centres": self._on_device(self._centres[own]),
            "scale": self._on_device(self._scale[own]),
        }
        if self._resident:
            self._blocks[own.start] = feeds
        return lambda rows: self._sessions[k].run(None, feeds | {"rows": rows})

    def _on_device(self, array: np.ndarray) -> Any:
        if (index := cuda_index(self._device)) is None:
            return array
        writable = np.require(array, requirements="W")
        return import_onnxruntime().OrtValue.ortvalue_from_numpy(writable, "cuda", index)
