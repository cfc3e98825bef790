"""An exported model, opened for use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from arctune import report, runtime
from arctune.data import Dataset, DiskArray, ReadOptions, load_preprocessor
from arctune.data.inputs import Inputs
from arctune.data.labels import clean_name, listed
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.data.opening import open_for_features
from arctune.data.preprocessing import check_inputs
from arctune.errors import InputError
from arctune.inference.scorer import MOST_SCORES
from arctune.model.damage import blaming
from arctune.model.export import read_header, read_parts
from arctune.report.accuracy import unseen_class_notes
from arctune.report.threshold import threshold_against
from arctune.runtime.rows import run_rows
from arctune.utils.files import check_writable
from arctune.utils.progress import progress_bar

Location = str | PathLike[str]

_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Prediction:
    """One input's best classes with their cosines, the best first, and its unit embedding.

    `accepted` is False where the best score is below the model's threshold.
    """

    classes: tuple[str, ...]
    scores: tuple[float, ...]
    accepted: bool
    embedding: np.ndarray

    @property
    def label(self) -> str | None:
        """The best class, or None for an input that is rejected as unknown."""
        return self.classes[0] if self.accepted else None


class Classifier:
    """A model written by `finetune`, run by stock ONNX Runtime.

    Its methods take data as `finetune` does: a file, a folder, or inputs and labels in memory.

    Args:
        path: The model's file.
        device: "cpu", "cuda" or "cuda:N".
        progress: Show progress bars on a terminal.
    """

    def __init__(self, path: Location, device: str = "cpu", *, progress: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._device, self._progress = device, progress
        with blaming(self.path):
            self._header = read_header(self.path)
            self._preprocessor = load_preprocessor(self._header.signature)
            check_inputs(self._header.signature, self._preprocessor)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file for itself."""
        return partial(Classifier, progress=self._progress), (self.path.absolute(), self._device)

    @property
    def classes(self) -> Sequence[str]:
        return self._header.classes

    @property
    def threshold(self) -> float | None:
        return self._header.threshold

    def open(self, data: Any, *, labelled: bool = True, read: ReadOptions | None = None) -> Dataset:
        """Open data as the kind of input that this model takes."""
        takes = self._preprocessor
        features = takes.columns if isinstance(takes, FeaturePreprocessor) else ()
        return open_for_features(data, takes.kind, labelled, read or ReadOptions(), features)

    def predict(self, data: Any, top: int = 1) -> list[Prediction]:
        """Classify each row. Labels in the data are ignored."""
        return list(self.stream(data, top))

    def stream(self, data: Any, top: int = 1) -> Iterator[Prediction]:
        """Yield what `predict` returns, without holding it all."""
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top must be at least 1, and a whole number, not {top!r}.")
        if isinstance(data, list | np.ndarray) and np.iterable(data) and len(data) == 0:
            return
        threshold = -np.inf if self.threshold is None else self.threshold
        for block in self._blocks(self.open(data, labelled=False), min(top, len(self.classes))):
            for numbers, scores, embedding in zip(*block, strict=True):
                names = tuple(self.classes[number] for number in numbers.tolist())
                accepted = bool(scores[0] >= threshold)
                yield Prediction(names, tuple(scores.tolist()), accepted, embedding)

    def evaluate(self, data: Any) -> report.Report:
        """Score labelled data. Classes that the model lacks test verification and rejection."""
        rows, count = self.open(data).with_classes(self.classes), len(self.classes)
        assert rows.labels is not None
        unseen = rows.labels >= count
        predicted, scores, embeddings = self._classify(rows, keep=unseen)
        result = report.Report(
            title=self.path.name,
            facts={"classes": count, "rows": len(rows), "device": self._device},
            classification=report.classification(rows.labels, predicted, self.classes),
            verification=report.verification(embeddings, rows.labels[unseen]),
            notes=[*rows.notes, *unseen_class_notes(rows, self.classes)],
            measured_on=rows.source,
        )
        if self.threshold is not None:
            result.rejection = report.rejection(
                self.threshold, scores, rows.labels, predicted, count
            )
        return result

    def enroll(self, data: Any = None, *, out: Location, remove: Sequence[str] = ()) -> Classifier:
        """Write a model without the classes in `remove` and with those of `data`, and open it.

        A new class's centre is the mean of its embeddings. Nothing is trained, so the other
        classes' scores stay as they are. To replace a class, remove it and add it in one call.
        """
        out = Path(out).expanduser()
        check_writable(out)
        names = [remove] if isinstance(remove, str) else remove
        removed = {clean_name(str(name)) for name in names}
        if data is None and not removed:
            raise InputError("Give examples of classes to add, or classes to remove.")
        if missing := removed.difference(self.classes):
            raise InputError(f"{self.path} has no class {listed(sorted(missing))}.")
        kept = [number for number, name in enumerate(self.classes) if name not in removed]
        classes = [self.classes[number] for number in kept]
        added, means = ([], None) if data is None else self._new_classes(self.open(data), classes)
        if not classes and not added:
            raise InputError("That would remove every class.")
        with blaming(self.path):
            parts = read_parts(self.path, self._header)
            centres = parts.centres[kept]
            if means is not None:
                centres = np.concatenate([centres, means[:, None].repeat(centres.shape[1], axis=1)])
            parts.save(out, centres, [*classes, *added], self._header.thresholds)
        return self._reopened(out)

    def calibrate(
        self, data: Any, *, accept: float | None = None, reject: float | None = None
    ) -> report.Rejection:
        """Find a threshold on labelled data that the model was not trained on.

        Args:
            data: Rows of the model's classes are known, and all others unknown.
            accept: The share of known rows to accept; 0.95 by default.
            reject: Instead, the share of unknown rows to reject.
        """
        if accept is not None and reject is not None:
            raise InputError("Choose a share to accept or a share to reject, not both.")
        share = next(value for value in (accept, reject, 0.95) if value is not None)
        if not 0 < share <= 1:
            raise InputError(f"The share must be above 0 and at most 1, as in 0.95, not {share}.")
        rows, count = self.open(data).with_classes(self.classes), len(self.classes)
        assert rows.labels is not None
        used = rows.labels < count if reject is None else rows.labels >= count
        if not used.any():
            which = "the model's classes" if reject is None else "a class that the model lacks"
            raise InputError(f"{rows.source} has no rows of {which}.")
        predicted, scores, _ = self._classify(rows, keep=np.zeros(len(rows), bool))
        choose = report.calibrate_threshold if reject is None else threshold_against
        return report.rejection(choose(scores[used], share), scores, rows.labels, predicted, count)

    def with_threshold(self, threshold: float | None, *, out: Location) -> Classifier:
        """Write the model with this threshold, or with none, and open it."""
        if threshold is not None and not -1.001 <= threshold <= 1.001:
            raise InputError(f"A threshold is a cosine, from -1 to 1, not {threshold}.")
        out = Path(out).expanduser()
        check_writable(out)
        with blaming(self.path):
            parts = read_parts(self.path, self._header)
            parts.save(
                out,
                parts.centres,
                self.classes,
                replace(self._header.thresholds, overall=threshold),
            )
        return self._reopened(out)

    def _reopened(self, path: Path) -> Classifier:
        result = Classifier(path, self._device, progress=self._progress)
        if path.samefile(self.path):
            self._header = result._header
            vars(self).pop("_session", None)
        return result

    @cached_property
    def _session(self) -> Any:
        return runtime.create_session(self.path, self._device, kernels=False)

    def _run(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        session = self._session
        try:
            return run_rows(session, feeds, ["embedding", "scores"])
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise InputError(f"{self.path} does not run on this data: {error}") from error

    def _new_classes(self, data: Dataset, present: Sequence[str]) -> tuple[list[str], np.ndarray]:
        assert data.labels is not None
        used, labels = np.unique(data.labels, return_inverse=True)
        names = [data.classes[number] for number in used.tolist()]
        if repeated := sorted(set(names).intersection(present)):
            raise InputError(
                f"The model already has {listed(repeated)}. Leave those rows out, or also remove "
                "those classes to replace them."
            )
        _, _, embeddings = self._classify(data, keep=np.ones(len(data), bool))
        return names, report.class_means(embeddings, labels, len(names))[:]

    def _classify(
        self, data: Dataset, keep: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, DiskArray]:
        """Each row's best class and its score, and the embeddings of the rows to keep."""
        predicted, best = np.empty(len(data), np.int64), np.empty(len(data), np.float32)
        kept = DiskArray(np.float32, self._header.centres_shape[1:])
        rows = slice(0, 0)
        for numbers, scores, embeddings in self._blocks(data, 1):
            rows = slice(rows.stop, rows.stop + len(numbers))
            predicted[rows], best[rows] = numbers[:, 0], scores[:, 0]
            kept.append(embeddings[keep[rows]])
        return predicted, best, kept

    def _blocks(self, data: Dataset, top: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the best classes, their scores and the embeddings of consecutive rows."""
        inputs = Inputs(data, self._preprocessor, self._header.signature)
        centres, width = self._header.centres_shape
        most_rows = 1 if self._header.quantises_by_batch else MOST_SCORES // centres
        bar = progress_bar("Classifying", len(data), "rows", self._progress)
        with bar, blaming(self.path):
            for block in data.batches(max(1, min(_BLOCK_ROWS, MOST_SCORES // (8 * top)))):
                size = block.stop - block.start
                numbers, best = np.empty((size, top), np.int64), np.empty((size, top), np.float32)
                embeddings = np.empty((size, width), np.float32)
                for rows in inputs.batches(np.arange(block.start, block.stop), most_rows):
                    places = rows - block.start
                    outputs = self._run(inputs.feeds(rows))
                    embeddings[places], numbers[places] = outputs[0], _best(outputs[1], top)
                    best[places] = np.take_along_axis(outputs[1], numbers[places], axis=1)
                    bar.update(len(rows))
                if not (finite := np.isfinite(embeddings).all(axis=1)).all():
                    place = data.place(block.start + int(finite.argmin()))
                    raise InputError(f"The model's embedding of {place} is not finite.")
                if not np.isfinite(best).all():
                    raise InputError(f"{self.path} is damaged: its scores are not finite.")
                yield numbers, best, embeddings


def _best(scores: np.ndarray, top: int) -> np.ndarray:
    if top == 1:
        return scores.argmax(axis=1, keepdims=True)
    best = np.stack([np.sort(np.argpartition(row, -top)[-top:]) for row in scores])
    order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1, kind="stable")
    return np.take_along_axis(best, order, axis=1)
