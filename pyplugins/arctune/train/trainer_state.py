"""How far a run has come. With the program's state, it is what a checkpoint holds."""

from array import array
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from arctune.data.records import check_record
from arctune.train.calibration import Calibration
from arctune.train.selection import Outcome

_LOSSES = "losses"
_HELD_OUT = "held_out/"


@dataclass
class TrainerState:
    """Each fold starts again at step 0. So does the refit, which counts as the fold after the last.

    Attributes:
        curves: For each fold that has begun, each epoch's mean loss and held-out accuracy.
        losses: Of each step of those folds.
        outcomes: For each fold of a cross-validation, what each epoch made of its rows.
        candidates: Each model that was compared, with its held-out accuracy.
        calibration, notes: Set with `candidates`, before the refit.
    """

    fold: int = 0
    step: int = 0
    skipped: int = 0
    curves: list[list[tuple[float, float | None]]] = field(default_factory=lambda: [[]])
    best_epoch: int | None = None
    candidates: list[tuple[str, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calibration: Calibration | None = None
    losses: array = field(default_factory=lambda: array("f"))
    outcomes: list[list[Outcome]] = field(default_factory=list)

    @property
    def refitting(self) -> bool:
        return self.fold == len(self.curves)

    def record(self) -> dict[str, Any]:
        plain = {f.name: getattr(self, f.name) for f in fields(self)[:-3]}
        return plain | {"calibration": self.calibration and vars(self.calibration)}

    def tensors(self) -> dict[str, np.ndarray]:
        tensors = {_LOSSES: np.array(self.losses, np.float32)}
        for fold, epochs in enumerate(self.outcomes):
            for name, values in zip(Outcome._fields, zip(*epochs, strict=True), strict=True):
                tensors[f"{_HELD_OUT}{fold}/{name}"] = np.stack(values)
        return tensors

    @classmethod
    def restored(cls, record: dict[str, Any], tensors: dict[str, np.ndarray]) -> "TrainerState":
        """Takes its own out of `tensors`. Raises KeyError, TypeError or ValueError if damaged."""
        plain = {name: value for name, value in record.items() if name != "calibration"}
        check_record(plain, cls)
        state = cls(**plain, losses=array("f", tensors.pop(_LOSSES).tolist()))
        if (calibration := record["calibration"]) is not None:
            check_record(dict(calibration), Calibration)
            state.calibration = Calibration(**calibration)
            if not all(abs(value) <= 8 for value in calibration.values()):
                raise ValueError("its threshold is no cosine")
        while (prefix := f"{_HELD_OUT}{len(state.outcomes)}/") + Outcome._fields[0] in tensors:
            arrays = (tensors.pop(prefix + name) for name in Outcome._fields)
            state.outcomes.append([Outcome(*each) for each in zip(*arrays, strict=True)])

        if state.step < 0 or not state.curves or state.fold - len(state.curves) not in (-1, 0):
            raise ValueError(f"it cannot be at step {state.step} of fold {state.fold}")
        best, epochs = state.best_epoch, len(state.curves[0])
        if not (0 < best <= epochs if best is not None else not state.refitting):
            raise ValueError(f"epoch {best} of {epochs} cannot be the best")
        if not all(0 <= (share or 0) <= 1 for curve in state.curves for _, share in curve):
            raise ValueError("an accuracy is not from 0 to 1")
        return state
