"""Drives a bundle from Python. It only moves data, as plugins/learner does in C."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from arctune import runtime
from arctune.data.labels import clean_name
from arctune.device import files, names
from arctune.device.files import GRAPHS, Manifest, Tensors
from arctune.errors import InputError
from arctune.inference.classifier import Location, Prediction
from arctune.runtime.executor import NEXT
from arctune.train.step import LOSS
from arctune.utils.files import same_file

Inputs = np.ndarray | Mapping[str, np.ndarray]

_HEAVY = ("frozen", "embed", "step")  # the others run on the CPU, on one thread


class Graphs:
    """Runs graphs over a pool of named tensors."""

    def __init__(
        self,
        models: Mapping[str, Any],
        device: str = "cpu",
        kernels: bool = True,
        threads: int | None = None,
    ) -> None:
        self.sessions = {}
        for name, model in models.items():
            options = runtime.import_onnxruntime().SessionOptions()
            options.add_session_config_entry("session.force_spinning_stop", "1")
            own, count = (device, threads) if name in _HEAVY else ("cpu", 1)
            # TF32 keeps 10 bits, and would lead to other weights than a CPU's.
            self.sessions[name] = runtime.create_session(
                model, own, kernels=kernels, threads=count, tf32=False, options=options
            )

    def run(self, pool: Tensors, *graphs: str) -> Tensors:
        """A new pool, in which each output has taken the place of its namesake."""
        for graph in graphs:
            session = self.sessions[graph]
            try:
                feeds = {value.name: pool[value.name] for value in session.get_inputs()}
                results = session.run(None, feeds)
            except KeyError as error:
                raise InputError(f"{graph}.onnx needs the tensor {error}.") from error
            except Exception as error:  # ONNX Runtime's errors have no common base
                raise InputError(f"{graph}.onnx does not run on this data: {error}") from error
            outputs = (value.name.removesuffix(NEXT) for value in session.get_outputs())
            pool = pool | dict(zip(outputs, results, strict=True))
        return pool


class Learner:
    """A bundle and what it has learnt. Each change is made whole or not at all.

    Inputs are the model's own tensors, by name if it has several. Threads may predict and save
    while another trains; they see the state from before that training.

    Args:
        folder: Written by `arctune bundle`. It is only read.
        state: The file that `save` writes. If it exists, the learner goes on from it.
        device: "cpu", "cuda" or "cuda:N".
        kernels: Use the arctune library. False gives stock ONNX Runtime.
        threads: The CPU threads of one run; by default one for each core.
    """

    def __init__(
        self,
        folder: Location,
        state: Location | None = None,
        device: str = "cpu",
        *,
        kernels: bool = True,
        threads: int | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
            raise InputError(f"threads must be a whole number of at least 1, not {threads!r}.")
        folder = Path(folder).expanduser()
        self._manifest = manifest = Manifest.read(folder)
        self._path = None if state is None else Path(state).expanduser()
        self._lock, self._saving, self._busy = threading.RLock(), threading.Lock(), False
        manifest.contents(folder, files.METADATA)
        path, data = folder / files.FIRST_STATE, manifest.contents(folder, files.FIRST_STATE)
        if self._path and same_file(self._path, path):
            raise InputError(
                f"{self._path} is part of the bundle. Name another file for the state."
            )
        if self._path and os.path.lexists(self._path):
            path, data = self._path, files.read_file(self._path)
        self._checksum = data[-8:]
        bundle_id, self._state = files.decode_state(data, path)
        if bundle_id != manifest.id:
            raise InputError(f"{path} belongs to another bundle than {folder}.")
        models = {name: manifest.contents(folder, f"{name}.onnx") for name in GRAPHS}
        self._graphs = Graphs(models, device, kernels, threads and int(threads))

    @property
    def classes(self) -> list[str]:
        return [name for name in _slots(self._state) if name]

    @property
    def examples(self) -> int:
        """How many are kept."""
        return len(self._state[names.EXAMPLES]) - 1

    def predict(self, inputs: Inputs, top: int = 1) -> list[Prediction]:
        """Classify each row. An `embedding` is the backbone's, before a bundle's projection."""
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top must be at least 1, and a whole number, not {top!r}.")
        state, found = self._state, []
        slots = _slots(state)
        given = {names.TOP: np.array([min(top, len(slots))], np.int64)}
        for _, pool in self._embedded(state, self._feeds(inputs)):
            pool = self._graphs.run(pool | given, "score")
            outputs = (names.BEST, names.SCORES, names.ACCEPTED, names.EMBEDDING)
            for best, scores, accepted, row in zip(*map(pool.__getitem__, outputs), strict=True):
                classes = tuple(slots[slot] for slot in best[best >= 0])
                found.append(
                    Prediction(classes, tuple(scores[best >= 0].tolist()), bool(accepted), row)
                )
        return found

    def add(self, inputs: Inputs, labels: Sequence[str]) -> None:
        """Keep labelled rows. They take effect at once, and a new name makes a new class."""
        feeds = self._feeds(inputs)
        given, count = np.array(labels, object), len(next(iter(feeds.values())))
        if given.shape not in ((count,), (count, 1)):
            raise InputError("Give a list with one label for each row.")
        with self._changing():
            state, slots = self._state, _slots(self._state)
            numbers = np.array([_slot_for(slots, label) for label in given.flat], np.int64)
            pool = state | {names.CLASSES: files.encode_names(slots)}
            for rows, new in self._embedded(state, feeds):
                new = new | {name: pool[name] for name in state} | {names.SLOTS: numbers[rows]}
                pool = self._graphs.run(new, "add")
            self._commit(pool)

    def remove(self, name: str) -> None:
        """Forget a class and its examples, and free its slot."""
        with self._changing():
            slots = _slots(self._state)
            name = _class_name(slots, name)
            if name not in slots:
                raise InputError(f"There is no class {name!r}.")
            given = {names.SLOTS: np.array([slots.index(name)])}
            self._commit(self._graphs.run(self._state | given, "forget"))

    def train(self, progress: Callable[[int, int, float], object] | None = None) -> bool:
        """Train on the kept examples, and return whether that finished.

        `progress` hears the steps done, all the steps, and the loss. A true result cancels.
        """
        with self._changing():
            pool = self._graphs.run(self._state, "start")
            steps = int(pool[names.STEP_COUNT][0])
            for step in range(steps):
                pool = self._graphs.run(pool, "step")
                if progress and progress(step + 1, steps, pool[LOSS].item()):
                    return False
            self._commit(pool)
            return True

    def save(self) -> None:
        """Replace the state's file in one step, unless another learner has changed it."""
        if self._path is None:
            raise InputError("This learner was opened without a file for its state.")
        with self._saving:
            data = files.encode_state(self._manifest.id, self._state)
            files.replace_state(self._path, data, self._checksum)
            self._checksum = data[-8:]

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise InputError("progress may predict and save, but not change the learner.")
            self._busy = True
            try:
                yield
            finally:
                self._busy = False

    def _commit(self, pool: Tensors) -> None:
        pool = self._graphs.run(pool, "settle")
        self._state = {name: pool[name] for name in self._state}

    def _feeds(self, inputs: Inputs) -> Tensors:
        wanted = {value.name: value.type for value in self._graphs.sessions["frozen"].get_inputs()}
        given = inputs if isinstance(inputs, Mapping) else {next(iter(wanted)): inputs}
        try:
            feeds = {name: np.atleast_1d(value) for name, value in given.items()}
        except ValueError as error:
            raise InputError("The rows of an input differ in their length.") from error
        texts = any(value.dtype.kind == "U" for value in feeds.values())
        if given is not inputs and (len(wanted) > 1 or texts):
            raise InputError(
                f"Give the model's input tensors, in a mapping of {', '.join(wanted)}. "
                "A learner reads no texts or files."
            )
        if sorted(given) != sorted(wanted):
            raise InputError(f"The model's inputs are {', '.join(wanted)}, not {', '.join(given)}.")
        for name, value in feeds.items():  # NumPy's usual floats are wider than a model's
            if value.dtype.kind == "f" and wanted[name] == "tensor(float)":
                with np.errstate(over="ignore"):  # such a row is refused as not finite
                    feeds[name] = value.astype(np.float32, copy=False)
        if len(set(map(len, feeds.values()))) > 1:
            raise InputError("The inputs differ in their number of rows.")
        return feeds

    def _embedded(self, state: Tensors, feeds: Tensors) -> Iterator[tuple[slice, Tensors]]:
        count, most = len(next(iter(feeds.values()))), self._manifest.rows
        for start in range(0, count, most):
            rows = slice(start, start + most)
            batch = {name: value[rows] for name, value in feeds.items()}
            pool = self._graphs.run(state | batch, "frozen", "embed")
            if pool[names.FAULTS][0]:
                raise InputError("The embedding of a row is not finite.")
            yield rows, pool


def _slots(state: Tensors) -> list[str]:
    return files.decode_names(state[names.CLASSES])


def _class_name(slots: list[str], label: object) -> str:
    """A class's own name, or else the label as `finetune` spells it."""
    name = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    name = name if name in slots else clean_name(name)
    several = isinstance(label, list | tuple | set | np.ndarray)
    if several or label is None or label != label or not name or "\0" in name:  # NaN is missing
        raise InputError(f"{label!r} cannot name a class.")
    return name


def _slot_for(slots: list[str], label: object) -> int:
    """Gives a new class the first vacant slot."""
    name = _class_name(slots, label)
    if name not in slots:
        if "" not in slots:
            raise InputError(
                f"There is no room for the class {name!r}. Remove one, or bundle with more --room."
            )
        slots[slots.index("")] = name
    return slots.index(name)
