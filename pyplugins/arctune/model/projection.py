"""The layers that training adds between the backbone and the head."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from arctune.data import DiskArray
from arctune.graph.builder import Builder

_NARROWEST = 32
_WIDEST = 4096
_WIDE_INPUT_WIDTH = 512


@dataclass(frozen=True)
class Projection:
    """((x - mean) * gain) through `layers`, with Relu between them. Only the layers train."""

    mean: np.ndarray
    gain: np.ndarray
    layers: list[tuple[np.ndarray, np.ndarray | None]]  # matrix [in, out] and bias

    @property
    def width(self) -> int:
        return self.layers[-1][0].shape[1]

    @property
    def usual_rate(self) -> float:
        """Adagrad's first update moves each weight by the rate, so it follows their size."""
        return (0.15 if len(self.layers) == 1 else 0.4) / math.sqrt(max(len(self.mean), _NARROWEST))

    def add(self, b: Builder, x: str) -> tuple[str, list[str]]:
        """Applies the layers to the last axis. Returns the result and the weights' names."""
        names = []

        def weight(hint: str, value: np.ndarray) -> str:
            names.append(b.initializer(b.name(f"arctune.projection.{hint}"), value))
            return names[-1]

        x = b.op("Mul", b.op("Sub", x, self.mean), self.gain)
        for index, (matrix, bias) in enumerate(self.layers):
            x = b.op("MatMul", b.op("Relu", x) if index else x, weight(f"{index}.weight", matrix))
            if bias is not None:
                x = b.op("Add", x, weight(f"{index}.bias", bias))
        return x, names

    def with_values(self, values: list[np.ndarray]) -> "Projection":
        """The same layers with other weights, in the order in which `add` names them."""
        rest = iter(values)
        layers = [(next(rest), None if bias is None else next(rest)) for _, bias in self.layers]
        return Projection(self.mean, self.gain, layers)


def usual_width(size: int, from_backbone: bool) -> int:
    """A backbone keeps its width, so that the result can take its place."""
    if size > _WIDEST:
        return _WIDE_INPUT_WIDTH
    return size if from_backbone else max(size, _NARROWEST)


def identity_projection(size: int) -> Projection:
    layers: list[tuple[np.ndarray, np.ndarray | None]] = [(np.eye(size, dtype=np.float32), None)]
    return Projection(np.zeros(size, np.float32), np.ones(size, np.float32), layers)


def new_projection(inputs: DiskArray, hidden: tuple[int, ...], width: int, seed: int) -> Projection:
    """Starts as close to the identity as its shape allows, after centring `inputs`."""
    mean, spread = _moments(inputs)
    # Features in large units are scaled down to the typical one; rare ones are not blown up.
    typical = np.median(spread[spread > 0]) if spread.any() else 1.0
    gain = 1 / np.maximum(spread, typical)
    size = len(mean)
    random = np.random.default_rng(seed)
    layers: list[tuple[np.ndarray, np.ndarray | None]] = []
    if hidden:
        for rows, columns in pairwise([size, *hidden, width]):
            matrix = random.standard_normal((rows, columns), np.float32) * math.sqrt(2 / rows)
            layers.append((matrix, np.zeros(columns, np.float32)))
    elif width < size:
        layers.append((random.standard_normal((size, width), np.float32) / math.sqrt(size), None))
    else:
        # A constant extra coordinate lets the direction tell how far a point is from the mean.
        bias = np.eye(1, width, size, np.float32)[0] if width > size else None
        layers.append((np.eye(size, width, dtype=np.float32), bias))
    return Projection(mean.astype(np.float32), gain.astype(np.float32), layers)


def _moments(rows: DiskArray) -> tuple[np.ndarray, np.ndarray]:
    origin = rows[:1][0].astype(np.float64)
    total, squares = np.zeros_like(origin), np.zeros_like(origin)
    for _, chunk in rows.chunks():
        offsets = chunk - origin
        total += offsets.sum(0)
        squares += np.einsum("ij,ij->j", offsets, offsets)
    mean = total / len(rows)
    return origin + mean, np.sqrt(np.maximum(squares / len(rows) - mean**2, 0))
