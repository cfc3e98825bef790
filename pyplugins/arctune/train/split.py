"""Which rows are held out to compare models, and what each counts for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from arctune.data import Dataset, DiskArray
from arctune.train.copies import Copies
from arctune.train.recipe import MOST_HELD_OUT, Recipe

# By whether the backbone trains: the most folds, and the held-out rows that are enough.
MOST_FOLDS = 5
_MOST_FOLDS = {False: MOST_FOLDS, True: 3}
_ENOUGH_ROWS = {False: 1000, True: 200}
_MOST_ROW_PASSES = 100_000  # folds * rows
_LONE_SHARE = 0.05  # of the classes, from which those of one row are measured
_FEWEST_DRAWN, _MOST_LENT = 4, 20  # groups of a class
_FEWEST_LOANS = 3  # as each gives just one draw of a centre
_WORTH_A_REFIT = 0.02
_MOST_REFITTED = 20_000  # rows, where a backbone trains by request


@dataclass(frozen=True)
class Split:
    """The first four arrays have an entry for each time that a row is held out, fold by fold.

    Attributes:
        groups: Copies share a number, and one row's weight.
        weights: Each class has the same in all. They sum to the share of classes that is measured.
        unused: [n, 2]: a fold, and a row that it neither trains on nor scores.
        distinct: For each class, the share of its rows that are not copies.
        refit: [1]: whether the model is trained again on all rows.
    """

    rows: np.ndarray
    folds: np.ndarray
    groups: np.ndarray
    weights: np.ndarray
    unused: np.ndarray
    distinct: np.ndarray
    refit: np.ndarray

    @cached_property
    def fold_count(self) -> int:
        return int(self.folds.max(initial=-1)) + 1

    def places(self, fold: int) -> slice:
        return slice(*np.searchsorted(self.folds, [fold, fold + 1]).tolist())

    def training_rows(self, fold: int, count: int) -> np.ndarray:
        """Of `count` rows. The fold after the last is the refit, which has them all."""
        used = np.ones(count, bool)
        used[self.rows[self.places(fold)]] = False
        used[self.unused[self.unused[:, 0] == fold, 1]] = False
        return np.flatnonzero(used)

    def class_sizes(self, labels: np.ndarray) -> np.ndarray:
        """Copies count as one row."""
        return np.bincount(labels, minlength=len(self.distinct)) * self.distinct

    def first(self, folds: int) -> "Split":
        """With only so many folds, which stand for all."""
        if folds >= self.fold_count:
            return self
        own = slice(self.places(folds).start)
        weights = self.weights[own] * self.weights.sum() / self.weights[own].sum()
        arrays = (self.rows[own], self.folds[own], self.groups[own], weights)
        return Split(*arrays, self.unused[self.unused[:, 0] < folds], self.distinct, self.refit)

    def refitted(self) -> "Split":
        return replace(self, refit=np.array([True]))

    def tensors(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def restored(cls, tensors: Mapping[str, np.ndarray], data: Dataset) -> "Split":
        """Raises ValueError or TypeError unless these are the tensors of a split of `data`."""
        split, like = cls(**tensors), _by_rows(np.empty(0, np.int64), data, False)
        for name, wanted in like.tensors().items():
            value = tensors[name]
            count = {"unused": value.size // 2}.get(name, len(wanted) or split.rows.size)
            if (value.dtype, value.shape) != (wanted.dtype, (count, *wanted.shape[1:])):
                raise ValueError(f"its split's {name} are {value.dtype} {value.shape}")
        numbers = np.r_[split.rows, split.folds, split.groups, split.unused.ravel()]
        shares = np.r_[split.weights, split.distinct]
        in_range = ((numbers >= 0) & (numbers < len(data))).all() and (shares > 0).all()
        if not in_range or not np.isin(np.diff(split.folds, prepend=0), (0, 1)).all():
            raise ValueError("its split does not fit the data")
        return split


class _Held(NamedTuple):
    fold: int
    rows: np.ndarray
    weight: float


class _Class(NamedTuple):
    """The groups that were drawn from a class, and those of them that are held out."""

    rows: np.ndarray
    drawn: list[np.ndarray]
    held: list[_Held]


def make_split(
    data: Dataset, embeddings: DiskArray, gain: np.ndarray, recipe: Recipe, named: ArrayLike = ()
) -> Split:
    """Holds out the same share of every class, and never parts a row from its copies.

    The `named` classes have a row outside `data`, which is never held out.
    """
    assert data.labels is not None
    if recipe.rules == 1 or not recipe.validation:
        return _by_rows(data.split(recipe.validation, recipe.seed)[1], data, bool(recipe.refit))
    random = np.random.default_rng(recipe.seed)
    copies = Copies(embeddings, gain, data, random)
    counts = copies.counts
    shares, folds = _shares(counts, recipe), _count_folds(counts, recipe)
    phases = (random.permutation(len(counts)) + random.random(len(counts))) / len(counts)
    chances = np.minimum(1, counts * shares * folds)

    spare = np.isin(np.arange(len(counts)), named)
    classes, distinct = [], np.ones(len(data.classes), np.float32)
    lone = float(np.count_nonzero(counts + spare == 1))
    for label in np.flatnonzero((counts + spare > 1) & (phases < chances)).tolist():
        found = _draw(copies, label, shares[label], folds, phases[label], spare[label])
        distinct[label] = len(found.drawn) / sum(map(len, found.drawn))
        if len(found.drawn) + spare[label] > 1:
            classes.append(found)
        else:
            lone += 1 / chances[label]
    several = max(np.count_nonzero(counts) - lone, len(classes))
    held = _weighed([each for found in classes for each in found.held], several)
    unused: list[tuple[int, np.ndarray]] = []
    if lone >= _LONE_SHARE * (lone + several) and recipe.refit is not False:
        held, unused = _with_stand_ins(classes, folds, several, lone, random) or (held, unused)

    lost = np.mean(shares[counts + spare > 1]) if classes else 0
    too_long = recipe.trains_backbone and len(data) > _MOST_REFITTED
    worth_it = folds > 1 or (lost > _WORTH_A_REFIT and not too_long)
    refit = bool(unused) or (recipe.cross_validates and worth_it)
    refit = refit if recipe.refit is None else recipe.refit
    return _assembled(held, unused, distinct, refit)


def _shares(counts: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Of each class, in one fold. Where that is too many rows, large classes give fewer."""
    wanted = recipe.validation * counts
    if not recipe.cross_validates or wanted.sum() <= MOST_HELD_OUT:
        return np.full(len(counts), recipe.validation)
    ordered = np.sort(wanted)
    level = np.max((MOST_HELD_OUT - np.cumsum(ordered) + ordered) / np.arange(len(counts), 0, -1))
    return np.minimum(wanted, level) / np.maximum(counts, 1)


def _count_folds(counts: np.ndarray, recipe: Recipe) -> int:
    if not recipe.cross_validates or recipe.refit is False:
        return 1
    # As many rows of equal classes would measure the mean over classes as well as these do.
    worth = np.count_nonzero(counts) ** 2 / np.sum(1 / counts[counts > 0])
    enough = round(_ENOUGH_ROWS[recipe.trains_backbone] / (worth * recipe.validation))
    most = min(_MOST_FOLDS[recipe.trains_backbone], _MOST_ROW_PASSES // int(counts.sum()))
    return max(1, min(enough, most))


def _draw(
    copies: Copies, label: int, share: float, folds: int, phase: float, named: bool
) -> _Class:
    """Lays a class's groups end to end on [0, 1). Fold k takes those at [k, k + 1) * share."""
    strata, drawn, held = copies.strata(label), [], []
    for number, rows in enumerate(strata):
        before, own_phase = 0, (phase + number * 0.618) % 1
        for count, group in enumerate(copies.groups(rows), 1):
            drawn.append(group)
            fold = math.floor((before + own_phase * len(group)) / len(rows) / share)
            if fold < folds:
                held.append((fold, group))
            elif count >= _FEWEST_DRAWN:
                break
            before += len(group)
    if not named and len(held) == len(drawn) and len({fold for fold, _ in held}) == 1:
        held.pop()  # a class keeps a row to train on
    groups = copies.counts[label] * len(drawn) / sum(map(len, drawn))
    weighed = [_Held(fold, group, 1 / (groups * share)) for fold, group in held]
    return _Class(np.concatenate(strata), drawn, weighed)


def _with_stand_ins(
    classes: list[_Class], folds: int, several: float, lone: float, random: np.random.Generator
) -> tuple[list[_Held], list[tuple[int, np.ndarray]]] | None:
    """A class of one row has none to hold out. So each fold cuts some others down to one group,
    and their other rows are scored in place of the `lone` classes'."""
    ordinary, lent, unused = list[_Held](), list[_Held](), []
    turns = max(len(classes), _FEWEST_LOANS)
    for first, number in enumerate(random.permutation(len(classes)).tolist()):
        rows, drawn, held = classes[number]
        for loan, turn in enumerate(range(first, turns, len(classes))):
            fold, kept = turn % MOST_FOLDS, drawn[loan % len(drawn)]
            if fold < folds and len(drawn) > 1 and len(lent) < MOST_HELD_OUT // 5:
                others = [group for group in drawn if group is not kept][:_MOST_LENT]
                lent += [_Held(fold, group, 1 / len(others)) for group in others]
                unused.append((fold, np.setdiff1d(rows, kept)))
                held = [each for each in held if each.fold != fold]
        ordinary += held
    return ([*_weighed(ordinary, several), *_weighed(lent, lone)], unused) if lent else None


def _weighed(held: list[_Held], total: float) -> list[_Held]:
    present = math.fsum(each.weight for each in held)
    return [each._replace(weight=each.weight * total / present) for each in held]


def _assembled(
    held: list[_Held], unused: list[tuple[int, np.ndarray]], distinct: np.ndarray, refit: bool
) -> Split:
    def joined(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *parts])

    sizes = np.array([len(each.rows) for each in held], np.int64)
    used, folds = np.unique(np.array([each.fold for each in held], np.int64), return_inverse=True)
    rows, folds = joined([each.rows for each in held]), folds.repeat(sizes)
    groups = joined([each.rows[:1] for each in held]).repeat(sizes)
    weights = (np.array([each.weight for each in held]) / sizes).repeat(sizes) / len(distinct)
    order = np.lexsort([rows, folds])
    pairs = [np.c_[np.full(len(r), np.searchsorted(used, fold)), r].ravel() for fold, r in unused]
    rows, folds, groups, weights = (array[order] for array in (rows, folds, groups, weights))
    left_out = joined(pairs).reshape(-1, 2)
    return Split(rows, folds, groups, weights, left_out, distinct, np.array([refit]))


def _by_rows(rows: np.ndarray, data: Dataset, refit: bool) -> Split:
    """One fold, whose rows all weigh the same."""
    weights, unused = np.full(len(rows), 1 / max(len(rows), 1)), np.empty((0, 2), np.int64)
    distinct = np.ones(len(data.classes), np.float32)
    return Split(rows, np.zeros_like(rows), rows, weights, unused, distinct, np.array([refit]))
