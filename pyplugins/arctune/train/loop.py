"""The training loop: epochs, validation, the best epoch and checkpoints."""

import math
import signal
import threading
import time
from array import array
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from arctune import runtime
from arctune.data.records import check_record
from arctune.errors import InputError
from arctune.report import calibrate_threshold
from arctune.train.batches import Batches
from arctune.train.checkpoint import Checkpoint, damaged
from arctune.train.distributed import parts
from arctune.train.distributed.team import ALONE, Team
from arctune.train.scoring import Scorer
from arctune.train.step import ROW_WEIGHTS, StepRunner
from arctune.utils.progress import progress_bar

_BEST = "best/"
_LOSSES = "losses"
_USUAL_SECONDS = 60.0
_WORK_PER_SAVE = 10  # the least ratio of time spent training to time spent saving


@dataclass
class Progress:
    """How far a run has come. A refit starts again at step 0, and adds nothing to the curves."""

    step: int = 0
    refitting: bool = False
    skipped: int = 0
    history: list[tuple[int, float, float | None]] = field(default_factory=list)
    best_epoch: int | None = None
    best_accuracy: float = -1.0
    threshold: float | None = None
    losses: array = field(default_factory=lambda: array("f"))

    @classmethod
    def restored(cls, record: dict[str, Any], losses: np.ndarray | None) -> "Progress":
        check_record(record, cls)
        if losses is None or losses.dtype != np.float32:
            raise ValueError("it has no losses")
        progress = cls(**record, losses=array("f", losses.tobytes()))
        steps, best = len(progress.losses), progress.best_epoch
        if progress.step < 0 or not (progress.refitting or progress.step == steps):
            raise ValueError(f"it is at step {progress.step}, with the losses of {steps}")
        if not (0 < best <= len(progress.history) if best is not None else not progress.refitting):
            raise ValueError(f"epoch {best} of {len(progress.history)} cannot be the best")
        if progress.best_accuracy > 1 or abs(progress.threshold or 0) > 2:
            raise ValueError("its accuracy or its threshold is above 1")
        return progress


@dataclass
class Checkpoints:
    """Where and how often a run is saved. Without `seconds`, slow saves are made rarer."""

    path: Path
    seconds: float | None
    identity: dict[str, Any]
    team: Team = ALONE
    written: bool = False
    _last: float = field(default_factory=time.monotonic)
    _save_seconds: float = 0.0

    @property
    def due(self) -> bool:
        usual = max(_USUAL_SECONDS, _WORK_PER_SAVE * self._save_seconds)
        return time.monotonic() - self._last >= (usual if self.seconds is None else self.seconds)

    def save(self, progress: Progress, tensors: dict[str, np.ndarray]) -> None:
        started, record = time.monotonic(), dict(vars(progress))
        losses = np.array(record.pop("losses"), np.float32)
        parts.save(
            Checkpoint(self.identity, record, {**tensors, _LOSSES: losses}), self.path, self.team
        )
        self.written, self._last = True, time.monotonic()
        self._save_seconds = self._last - started

    def load(self, centres: range | None = None) -> tuple[Progress, dict[str, np.ndarray]]:
        """With only those rows of the centres, if they are given."""
        checkpoint = Checkpoint.load(self.path)
        checkpoint.require_run(self.identity, self.path)
        try:
            progress = Progress.restored(checkpoint.progress, checkpoint.tensors.pop(_LOSSES, None))
        except (TypeError, ValueError) as error:
            raise damaged(self.path, error) from error
        self.written = True
        return progress, parts.own_tensors(checkpoint, self.path, centres)

    def remove(self) -> None:
        if self.written and self.team.rank == 0:
            self.path.unlink(missing_ok=True)
            parts.remove_parts(self.path)


@dataclass
class Loop:
    """Trains `weights` on `batches`. With `held_out` rows, it ends on the best epoch's weights."""

    runner: StepRunner
    scorer: Scorer
    batches: Batches
    held_out: np.ndarray
    weights: list[str]
    progress: Progress
    checkpoints: Checkpoints
    _best: dict[str, np.ndarray] = field(default_factory=dict)

    def restore(self, tensors: dict[str, np.ndarray], epochs: int) -> None:
        path, wanted = self.checkpoints.path, dict(self.runner.layouts)
        if any(name.startswith(_BEST) for name in tensors):
            wanted.update((_BEST + name, wanted[name]) for name in self.weights)
        found = {name: (value.dtype, value.shape) for name, value in tensors.items()}
        for name in wanted | found:
            if found.get(name) != wanted.get(name):
                raise damaged(path, f"{name} is {found.get(name)}, not {wanted.get(name)}")
        progress, per_epoch = self.progress, self.batches.per_epoch
        ended = len(progress.history) if progress.refitting else progress.step // per_epoch
        if progress.step > epochs * per_epoch or len(progress.history) != ended:
            raise damaged(path, f"step {progress.step} does not fit its epochs")
        for name in self.runner.saved:
            self.runner.executor.write(name, tensors.pop(name))
        self._best = {name.removeprefix(_BEST): value for name, value in tensors.items()}

    def save(self) -> None:
        tensors = {name: self.runner.executor.read(name) for name in self.runner.saved}
        tensors.update((_BEST + name, value) for name, value in self._best.items())
        self.checkpoints.save(self.progress, tensors)

    def run(self, epochs: int, show_progress: bool) -> None:
        progress, steps = self.progress, epochs * self.batches.per_epoch
        title = "Refitting" if progress.refitting else "Training"
        windows = _ahead(self.batches.windows(progress.step, steps, self.runner.slots))
        runtime.clear_fault()
        with (
            progress_bar(title, steps, "steps", show_progress, progress.step) as bar,
            _deferred_interrupt() as interrupted,
            closing(windows),
        ):
            for window in windows:
                self._run_window(window, steps, bar, interrupted)
        for name, value in self._best.items():
            self.runner.executor.write(name, value)

    def _run_window(
        self, window: dict[str, np.ndarray], steps: int, bar: tqdm, interrupted: threading.Event
    ) -> None:
        progress, shares = self.progress, window[ROW_WEIGHTS].sum(1)
        self.runner.load(window)
        recorded, team = 0, self.checkpoints.team
        for done in range(1, len(shares) + 1):
            with team.waiting(f"in step {progress.step + 1}"):
                self.runner.run()
            progress.step += 1
            bar.update()
            stopping, due = team.any_of(interrupted.is_set(), self.checkpoints.due)
            saving = (stopping or due) and self.batches.ends_update(progress.step - 1)
            if not saving and done < len(shares):
                continue
            self._record((self.runner.losses()[:done] / shares[:done])[recorded:])
            recorded = done
            if progress.step % self.batches.per_epoch == 0 and not progress.refitting:
                bar.set_postfix_str(self._end_epoch(is_last=progress.step == steps))
            if saving:
                self.save()
                if stopping:
                    raise KeyboardInterrupt(f"--resume goes on from {self.checkpoints.path}")

    def _record(self, losses: np.ndarray) -> None:
        runtime.raise_fault()
        progress = self.progress
        bad = np.flatnonzero(np.isnan(losses)) + progress.step - len(losses)
        progress.skipped += sum(self.batches.ends_update(step) for step in bad.tolist())
        if not progress.refitting:
            progress.losses.extend(losses.tolist())

    def _end_epoch(self, is_last: bool) -> str:
        progress, per_epoch = self.progress, self.batches.per_epoch
        epoch = progress.step // per_epoch
        finite = [loss for loss in progress.losses[-per_epoch:] if not math.isnan(loss)]
        if is_last and all(map(math.isnan, progress.losses)):
            raise InputError(
                "No step was finite, so nothing was learnt. Check the range of the data, and use "
                "precision float32 if the model's values pass 65,504."
            )
        loss = math.fsum(finite) / len(finite) if finite else math.nan
        accuracy = self._validate(epoch, is_last) if len(self.held_out) else None
        progress.history.append((epoch, loss, accuracy))
        summary = f"epoch {epoch}, loss {loss:.3f}"
        return summary if accuracy is None else f"{summary}, validation {accuracy:.1%}"

    def _validate(self, epoch: int, is_last: bool) -> float:
        progress, executor, examples = self.progress, self.runner.executor, self.batches.examples
        predicted, scores, _ = self.scorer.score(executor, examples, self.held_out)
        assert examples.inputs.data.labels is not None
        accuracy = float(np.mean(predicted == examples.inputs.data.labels[self.held_out]))
        best = progress.best_accuracy = max(accuracy, progress.best_accuracy)
        # An epoch's luck does not carry over to a refit, so one standard error is a tie there.
        error = math.sqrt(best * (1 - best) / len(self.held_out))
        if accuracy >= best - (error if self.batches.settings.refit else 0):
            progress.best_epoch = epoch
            progress.threshold = calibrate_threshold(scores)
            self._best.clear()
            if not is_last:
                self._best.update((name, executor.read(name)) for name in self.weights)
        return accuracy


def _ahead(items: Iterator[dict[str, np.ndarray]]) -> Generator[dict[str, np.ndarray]]:
    """Reads the next window while the present one trains."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(next, items, None)
            yield item


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into an event. A second one acts as usual."""
    interrupted = threading.Event()
    usual: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(*_: object) -> None:
        interrupted.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                usual[number] = signal.signal(number, defer)
    try:
        yield interrupted
    finally:
        restore()
    if interrupted.is_set():
        raise KeyboardInterrupt
