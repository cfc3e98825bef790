"""Tensors of any size, known by their values at a few thousand sampled places.

A loss over a source tensor treats all rows alike, and within a row tells only the label's entry
from the others. So one sample is a row with its label, the label's entry and one other entry, and
a tensor is known by its value at both entries of each sample, and by the source axes along which
its own axes run. Nothing here grows with the batch or the number of classes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from arctune.fusion.formulas import Formula

Tag = tuple[int, ...]
"""The source axes that one axis runs along: none if the tensor is constant along it."""

PARTS: Tag = (-1,)  # The axis lists the coordinates of an index; it leads the samples.
TARGET, OTHER = 0, 1

ANGLES = np.linspace(0, math.pi, 2049)
"""The first samples of a target are the cosines of these."""
_NEAR_ONE = 1 - np.geomspace(2**-24, 2**-10, 64)
_BEYOND_ONE = np.r_[1 + np.geomspace(1e-4, 100, 128), np.geomspace(200, 1e30, 64)]


class NotUnderstood(Exception):
    """A value is not of the kind that can be sampled. The message completes "it ..."."""


class Field(NamedTuple):
    """A sampled tensor. `samples` broadcasts to [2, samples], or [parts, 2, samples].

    `follows` holds "source" and "label" where it depends on them, "index" while it is a label or a
    position rather than a mask made from one, and "size" if it depends on a dynamic size.
    """

    samples: np.ndarray
    tags: tuple[Tag, ...]
    follows: frozenset[str] = frozenset()
    steps: Formula | None = None  # how a target's value follows from the source's, if known

    def formula(self) -> Formula | None:
        if "source" in self.follows:
            return self.steps
        at_label = self.at(TARGET)
        is_number = "index" not in self.follows and (at_label == at_label.flat[0]).all()
        return float(at_label.flat[0]) if is_number else None

    def at(self, entry: int) -> np.ndarray:
        """The value at the target or at the other entry, as that of a whole row."""
        if self.samples.ndim < 2 or self.samples.shape[-2] == 1:
            return self.samples
        return self.samples[..., entry : entry + 1, :]

    def number(self) -> float | None:
        """The one value that it has everywhere."""
        first = self.samples.flat[0]
        return float(first) if (self.samples == first).all() and not self.follows else None


def follows(fields: Iterable[Field]) -> frozenset[str]:
    return frozenset().union(*(field.follows for field in fields))


def merged(tags: Sequence[Sequence[Tag]]) -> tuple[Tag, ...]:
    """The tags of a broadcast."""
    result = []
    for axis in range(-max(map(len, tags)), 0):
        found = {each[axis] for each in tags if len(each) >= -axis} - {()}
        if len(found) > 1:
            raise NotUnderstood("mixes rows with classes")
        result.append(found.pop() if found else ())
    return tuple(result)


def close(a: np.ndarray, b: np.ndarray) -> bool:
    """Equal but for float64's rounding."""
    return bool(np.all(np.abs(a - b) <= 1e-10 * (1 + np.abs(b))))


class Sites:
    """The samples, for a source of these sizes whose classes lie along `axis`.

    With `margin`, entries cover [-1, 1] closely, the rest of the line loosely, and the graph's
    `constants`, as cosines and as angles: a narrow feature lies at one of those. Otherwise they
    are logits, with a row's log-sum and peak as two more unknowns, or positive `probabilities`.
    """

    def __init__(
        self, sizes: Sequence[int], axis: int, kind: str, constants: Sequence[float]
    ) -> None:
        rng = np.random.default_rng(0)
        self.sizes, self.axis, self.kind, self.classes = tuple(sizes), axis, kind, sizes[axis]
        count = 64
        self.log_sum = rng.uniform(-50, 50, (1, count))
        self.peak = self.log_sum - rng.uniform(0, 5, (1, count))
        gaps = np.geomspace(1e-3, 200, count)
        if kind == "margin":
            inside = np.r_[np.cos(ANGLES), _NEAR_ONE, -_NEAR_ONE]
            extra = np.r_[_BEYOND_ONE, constants, np.cos(constants).astype(np.float32)]
            extra = np.r_[extra, -extra]
            beside = rng.choice(inside, len(extra))
            targets = np.r_[inside, extra, beside]
            self.entries = np.stack([targets, np.r_[rng.permutation(inside), beside, extra]])
            count = len(targets)
        elif kind == "probabilities":
            self.entries = np.exp(5 - np.stack([gaps, rng.permutation(gaps)]))
        else:
            self.entries = self.peak - np.stack([gaps, rng.permutation(gaps)])

        self.label = rng.integers(self.classes, size=(1, count))
        self.label[0, 1:3] = 0, self.classes - 1
        other = (self.label + rng.integers(1, self.classes, size=count)) % self.classes
        self.positions = [rng.integers(size, size=(1, count)) for size in sizes]
        self.positions[axis] = np.concatenate([self.label, other])
        self.tags: tuple[Tag, ...] = tuple((a,) if n > 1 else () for a, n in enumerate(sizes))
        self.rows = tuple(a for a, size in enumerate(sizes) if size > 1 and a != axis)

    def size(self, tag: Tag) -> int:
        return math.prod(self.sizes[axis] for axis in tag)

    def index(self, tag: Tag) -> np.ndarray:
        """The index of each target along an axis with this tag."""
        index = np.zeros_like(self.label)
        for axis in tag:
            index = index * self.sizes[axis] + self.positions[axis][:1]
        return index

    def tag_of(self, index: Field, size: int) -> Tag:
        """The tag of an axis of this size in which `index` finds the target, or the row."""
        whole = tuple(axis for tag in self.tags for axis in tag)
        for tag in ((), *self.tags, self.rows, whole):
            fits = self.size(tag) == size and PARTS not in index.tags
            if fits and (index.samples == self.index(tag)).all():
                return tag
        raise NotUnderstood("reads or writes entries other than each row's label")

    def has_classes(self, tags: Iterable[Tag]) -> bool:
        return any(self.axis in tag for tag in tags)
