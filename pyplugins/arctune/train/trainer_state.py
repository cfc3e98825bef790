"""How far a run has come. With the program's state, it is what a checkpoint holds."""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arctune.data.records import check_record
from arctune.train.calibration import Calibration
from arctune.train.selection import Outcome
from arctune.train.split import Split

_TENSORS = ("losses", "outcomes", "result")


@dataclass
class TrainerState:
    """Of one trial. Each fold starts at step 0. So does the refit, the fold after the last.

    Attributes:
        curves: For each fold that has begun, each epoch's mean loss and held-out accuracy.
        backbone_rate: As it was probed, unless it was `slowed` for a second try at the refit.
        first_loss: The clear loss of the refit's first try, once a second has begun.
        failed: The trial is no candidate. With a `result`, it was the refit that failed.
        losses: Of each step of those folds.
        outcomes: For each fold of a cross-validation, what each epoch made of its rows.
        result: What the best epoch made of all of them, once the folds have run.
    """

    fold: int = 0
    step: int = 0
    skipped: int = 0
    curves: list[list[tuple[float, float | None]]] = field(default_factory=lambda: [[]])
    best_epoch: int | None = None
    backbone_rate: float | None = None
    slowed: bool = False
    first_loss: float = 0.0
    failed: bool = False
    losses: array = field(default_factory=lambda: array("f"))
    outcomes: list[list[Outcome]] = field(default_factory=list)
    result: Outcome | None = None

    @property
    def refitting(self) -> bool:
        return self.fold == len(self.curves)

    def history(self, split: Split) -> list[tuple[float, float | None]]:
        """Each epoch's loss and held-out accuracy, over all folds."""
        if len(self.curves) < 2:
            return self.curves[0]
        means = np.average(np.array(self.curves, float), 0, np.bincount(split.folds, split.weights))
        return [(loss, min(share, 1.0)) for loss, share in means.tolist()]

    def tensors(self) -> dict[str, np.ndarray]:
        tensors = {"losses": np.array(self.losses, np.float32)}
        for fold, epochs in enumerate(self.outcomes):
            stacked = Outcome(*map(np.stack, zip(*epochs, strict=True)))
            tensors |= {f"{fold}/{name}": value for name, value in stacked._asdict().items()}
        return tensors | (self.result._asdict() if self.result else {})

    @classmethod
    def restored(cls, record: Any, tensors: dict[str, np.ndarray], prefix: str) -> "TrainerState":
        def outcome(place: str) -> Outcome | None:
            names = [prefix + place + name for name in Outcome._fields]
            found = Outcome(*map(tensors.pop, names)) if names[0] in tensors else None
            if found and (found.classes.dtype, found.scores.dtype) != (np.int64, np.float32):
                raise ValueError(f"{names[0]} and its scores have the wrong types")
            return found

        check_record(dict(record), cls)
        losses = array("f", tensors.pop(prefix + "losses").tolist())
        state = cls(**record, losses=losses, outcomes=[], result=outcome(""))
        while stacked := outcome(f"{len(state.outcomes)}/"):
            state.outcomes.append([Outcome(*each) for each in zip(*stacked, strict=True)])
        if state.step < 0 or not state.curves or state.fold - len(state.curves) not in (-1, 0):
            raise ValueError(f"it cannot be at step {state.step} of fold {state.fold}")
        best, epochs = state.best_epoch, len(state.curves[0])
        if not (0 < best <= epochs if best is not None else not (state.refitting or state.result)):
            raise ValueError(f"epoch {best} of {epochs} cannot be the best")
        if not all(0 <= (share or 0) <= 1 for curve in state.curves for _, share in curve):
            raise ValueError("an accuracy is not from 0 to 1")
        return state


@dataclass
class RunState:
    """`current` is the trial whose weights are on the device. The rest is set before the refit.

    Attributes:
        candidates: Each model that was compared, with its held-out accuracy.
    """

    trials: list[TrainerState]
    current: int = 0
    candidates: list[tuple[str, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calibration: Calibration | None = None

    def record(self) -> dict[str, Any]:
        trials = [{k: v for k, v in vars(t).items() if k not in _TENSORS} for t in self.trials]
        calibration = self.calibration and vars(self.calibration)
        return vars(self) | {"trials": trials, "calibration": calibration}

    def tensors(self) -> dict[str, np.ndarray]:
        return {
            f"trial/{number}/{name}": value
            for number, trial in enumerate(self.trials)
            for name, value in trial.tensors().items()
        }

    @classmethod
    def restored(
        cls, record: dict[str, Any], tensors: dict[str, np.ndarray], trials: int
    ) -> "RunState":
        """Takes its own out of `tensors`. Raises KeyError, TypeError or ValueError if damaged."""
        plain = dict(record)
        records, calibration = plain.pop("trials"), plain.pop("calibration")
        check_record(plain, cls)
        states = [TrainerState.restored(r, tensors, f"trial/{n}/") for n, r in enumerate(records)]
        run = cls(states, **plain)
        if len(states) != trials or not 0 <= run.current < trials:
            raise ValueError(f"it is at trial {run.current} of {len(states)}, and not of {trials}")
        if calibration is not None:
            check_record(dict(calibration), Calibration)
            run.calibration = Calibration(**calibration)
            if not all(abs(value) <= 40 for value in calibration.values()):
                raise ValueError("its threshold is no cosine")
        return run
