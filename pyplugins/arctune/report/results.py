"""The results of a run, gathered in one place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np

from arctune.report.accuracy import Baselines, Classification
from arctune.report.examples import Example, Suspects
from arctune.report.pairs import Verification
from arctune.report.threshold import Rejection

_LOSS_POINTS = 400


@dataclass(frozen=True)
class Epoch:
    epoch: int
    loss: float
    validation_accuracy: float | None = None


@dataclass(frozen=True)
class Candidate:
    """`accuracy` is the mean over classes, on held-out rows."""

    name: str
    accuracy: float
    kept: bool


@dataclass(frozen=True)
class Recipes:
    """The models that were compared on `rows` held-out rows.

    With `refitted`, the one that was kept was then made again with those rows.
    """

    tried: Sequence[Candidate]
    rows: int
    folds: int
    refitted: bool


@dataclass
class Results:
    """Everything that a run found. Parts that are left out are not shown.

    Attributes:
        facts: Settings and sizes, shown as they are given.
        losses: The loss of each step.
        verification: On classes that were not trained on; `verification_before` is the same
            measure of the untrained model.
        measured_on: The data behind the accuracy, such as a file's name.
        mistakes: Evaluation rows; `suspects` are training rows.
        preprocessing: As the model's file records it.
    """

    title: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    history: Sequence[Epoch] = ()
    best_epoch: int | None = None
    losses: Sequence[float] = ()
    classification: Classification | None = None
    baselines: Baselines | None = None
    verification: Verification | None = None
    verification_before: Verification | None = None
    rejection: Rejection | None = None
    notes: Sequence[str] = ()
    measured_on: str | None = None
    mistakes: Sequence[Example] = ()
    suspects: Suspects | None = None
    preprocessing: Mapping[str, Any] | None = None
    recipes: Recipes | None = None
    advice: Sequence[str] = ()

    @property
    def accuracy(self) -> float | None:
        return None if self.classification is None else self.classification.accuracy

    def loss_curve(self) -> list[tuple[int, float]]:
        """Return at most 400 points of (step, the mean of the finite losses since the last)."""
        losses = np.asarray(self.losses, np.float64)
        size = max(1, math.ceil(len(losses) / _LOSS_POINTS))
        parts = ((start, losses[start : start + size]) for start in range(0, len(losses), size))
        return [
            (start + len(part), float(part[np.isfinite(part)].mean()))
            for start, part in parts
            if np.isfinite(part).any()
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return plain values that are valid JSON. Rates are fractions."""
        parts = {name: value for name, value in vars(self).items() if name != "losses"}
        return dict(_plain({"accuracy": self.accuracy, **parts, "loss_curve": self.loss_curve()}))


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        names = (part.name for part in fields(value) if part.metadata.get("json", True))
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
