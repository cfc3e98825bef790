"""What a tensor should be, how far rounding can move each element, and how far off a result is."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arctune.validation.interpreter import NodeError
from arctune.validation.results import Difference
from arctune.validation.rounding import Rounding
from arctune.validation.tensors import Values, as_array, is_float, is_text, roundoff

# A limit only grows with more draws, so a result within the limits of a few is within those of all.
_DRAWS = (3, 5, 8, 16, 32)
_SAFETY = 2  # times the farthest draw
# Any error at all moves values to the next level, so there a draw is no worse than a back end.
_QUANTISED_SAFETY = 6
_LEAST_ROUNDINGS = 4
# The step of float16. In wider types, a factor of a result this small may have been flushed to 0.
_UNDERFLOW = {"float16": 2.0**-24, "bfloat16": 1e-30, "float32": 1e-30, "float64": 1e-290}


class Expectation:
    """The reference's values of some tensors. `compute` gives them again, with a rounding."""

    def __init__(
        self,
        values: Values,
        compute: Callable[[Rounding], Values],
        gpu: bool = False,
        quantised: bool = False,
    ) -> None:
        self.values = {name: as_array(value) for name, value in values.items()}
        self._compute, self._gpu, self._draws = compute, gpu, 0
        self.safety = _QUANTISED_SAFETY if quantised else _SAFETY
        numbers = {name: x for name, x in self.values.items() if not is_text(x)}
        self.spreads = {name: np.zeros(x.shape) for name, x in numbers.items()}
        # Where rounding decides whether an element is finite.
        self.on_edge = {name: np.zeros(x.shape, bool) for name, x in numbers.items()}

    def compare(
        self,
        results: Mapping[str, Any],
        also: Sequence["Expectation"] = (),
        centres: Mapping[str, Any] | None = None,
    ) -> list[Difference]:
        """Compares `results` with the values, or with `centres`. `also` adds its rounding."""
        sources = [self, *also]
        for draws in _DRAWS:
            for source in sources:
                source._draw(draws)
            found = [
                self._difference(name, as_array(results[name]), sources, centres)
                for name in self.values
                if name in results
            ]
            wrong = [each for each in found if each.wrong]
            # More draws find the rare ties and tails, but never explain a large share.
            if not wrong or (draws >= 8 and any(d.wrong > max(16, d.size / 4) for d in wrong)):
                break
        return found

    def _draw(self, total: int) -> None:
        while self._draws < total:
            self._draws += 1
            rounding = Rounding(self._draws, self._gpu)
            with contextlib.suppress(NodeError), np.errstate(all="ignore"):  # A tie moved a shape.
                for name, value in self._compute(rounding).items():
                    drawn, expected = as_array(value), self.values[name]
                    if name in self.spreads and drawn.shape == expected.shape:
                        drawn, expected = drawn.astype(np.float64), expected.astype(np.float64)
                        distance = np.nan_to_num(np.abs(drawn - expected), nan=0, posinf=0)
                        self.spreads[name] = np.maximum(self.spreads[name], distance)
                        self.on_edge[name] |= np.isfinite(drawn) != np.isfinite(expected)

    @np.errstate(all="ignore")
    def _difference(
        self,
        name: str,
        got: np.ndarray,
        sources: list["Expectation"],
        centres: Mapping[str, Any] | None,
    ) -> Difference:
        wanted = self.values[name] if centres is None else as_array(centres[name])
        size, kind = wanted.size, "string" if is_text(wanted) else wanted.dtype.name
        base = Difference(name, kind, list(wanted.shape), size=size, compared=size)
        if got.shape != wanted.shape or (size and not _same_kind(got, wanted)):
            layouts = (f"{x.dtype.name} {list(x.shape)}" for x in (wanted, got))
            return base.but(wrong=max(size, 1), detail="expected {}, got {}".format(*layouts))
        if is_text(wanted):
            good = wanted.astype(str) == got.astype(str)
            return base.but(wrong=int(np.sum(~good)), detail=_worst(~good, wanted, got))

        expected, actual = wanted.astype(np.float64), got.astype(np.float64)
        fitting = [s for s in sources if name in s.spreads and s.spreads[name].shape == got.shape]
        limit = sum(
            (source.safety * source.spreads[name] for source in fitting), np.zeros(wanted.shape)
        )
        error = np.abs(actual - expected)
        if is_float(wanted):
            least = _LEAST_ROUNDINGS * roundoff(wanted.dtype) * np.abs(expected)
            limit = np.maximum(limit, least + _UNDERFLOW[wanted.dtype.name])
        else:  # float64 cannot tell all 64-bit integers apart
            error = np.maximum(error, wanted != got)
        finite = np.isfinite(expected) & np.isfinite(actual)
        on_edge = np.any([source.on_edge[name] for source in fitting], axis=0)
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        good = np.where(finite, error <= limit, same | on_edge)
        excess = np.where(good, 0, np.where(finite, error / np.maximum(limit, 1e-300), np.inf))
        most = float(np.max(error, where=finite, initial=0))
        largest = float(np.max(np.abs(expected), where=finite, initial=0))
        norms = [np.linalg.norm(x[finite] / (largest or 1)) for x in (limit, expected)]
        return base.but(
            compared=int(finite.sum()),
            wrong=int(np.sum(~good)),
            error=most if np.all(good | finite) else None,
            limit=float(np.max(limit, where=finite & (error == most), initial=0)),
            largest=largest,
            resolution=float(np.fmin(norms[0] / norms[1], 1)),
            detail=_worst(excess, wanted, got, limit if is_float(wanted) else None),
        )


def _same_kind(got: np.ndarray, wanted: np.ndarray) -> bool:
    return is_text(got) if is_text(wanted) else got.dtype == wanted.dtype


def _worst(excess: np.ndarray, wanted: np.ndarray, got: np.ndarray, limit: Any = None) -> str:
    if not np.any(excess):
        return ""
    place = np.unravel_index(np.argmax(excess), np.shape(excess))
    within = "" if limit is None or not np.isfinite(limit[place]) else f" ± {limit[place]:.2g}"
    return (
        f"{np.count_nonzero(excess):,} of {wanted.size:,} values differ; at "
        f"{list(map(int, place))} expected {wanted[place]!s}{within}, got {got[place]!s}"
    )
