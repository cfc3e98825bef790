"""Rows of the user's data that deserve a look: the worst mistakes, and suspected labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.decoding import Levels
from arctune.data.modalities.images import ImagePreprocessor
from arctune.data.preprocessor import Preprocessor
from arctune.report.label_noise import doubt_labels
from arctune.report.similarity import Embeddings

_MOST_MISTAKES, _MOST_SUSPECTS = 20, 1000
_LONGEST_TEXT = 300


@dataclass(frozen=True)
class Picture:
    """An image's file, and the range of its pixels if they have more than 8 bits."""

    path: Path
    levels: Levels | None = None


@dataclass(frozen=True)
class Example:
    """The row at `place` is labelled `label`, and looks like `predicted`."""

    place: str
    label: str
    predicted: str
    score: float
    text: str | None = None
    picture: Picture | None = field(default=None, metadata={"json": False})


@dataclass(frozen=True)
class Suspects:
    """`count` of the `checked` rows, among `rows` in all, look mislabelled. The surest are kept."""

    count: int
    checked: int
    rows: int
    examples: Sequence[Example]


def worst_mistakes(
    data: Dataset, takes: Preprocessor, predicted: np.ndarray, scores: np.ndarray, class_count: int
) -> list[Example]:
    """The wrong answers with the highest scores. Labels from `class_count` up are unseen."""
    labels = _labels(data)
    wrong = np.flatnonzero((labels != predicted) & (labels < class_count))
    rows = wrong[np.argsort(-scores[wrong], kind="stable")[:_MOST_MISTAKES]]
    return _examples(data, takes, rows, predicted[rows], scores[rows])


def suspected_labels(
    data: Dataset, takes: Preprocessor, embeddings: Embeddings, gain: np.ndarray
) -> Suspects | None:
    """From embeddings that were not trained on these labels. Soft labels are not judged."""
    found = None if data.has_soft_labels else doubt_labels(embeddings, _labels(data), gain)
    if found is None:
        return None
    surest = (part[:_MOST_SUSPECTS] for part in (found.rows, found.classes, found.probabilities))
    return Suspects(len(found.rows), found.checked, len(data), _examples(data, takes, *surest))


def _labels(data: Dataset) -> np.ndarray:
    assert data.labels is not None
    return data.labels


def _examples(
    data: Dataset, takes: Preprocessor, rows: np.ndarray, predicted: np.ndarray, scores: np.ndarray
) -> list[Example]:
    examples = []
    for row, other, score in zip(rows.tolist(), predicted.tolist(), scores.tolist(), strict=True):
        text = picture = None
        if data.kind == "text":
            text = data.inputs([row])[0]
            text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
        elif isinstance(takes, ImagePreprocessor):
            picture = Picture(Path(data.inputs([row])[0]).absolute(), takes.levels)
        label = data.classes[_labels(data)[row]]
        examples.append(Example(data.place(row), label, data.classes[other], score, text, picture))
    return examples
