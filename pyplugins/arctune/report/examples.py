"""Rows of the user's data that deserve a look: the worst mistakes, and suspected labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.decoding import Picture
from arctune.data.preprocessor import Preprocessor
from arctune.report.label_noise import Doubts

_MOST_MISTAKES, _MOST_SUSPECTS = 20, 1000
_LONGEST_TEXT = 300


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


def suspected_labels(data: Dataset, takes: Preprocessor, found: Doubts | None) -> Suspects | None:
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
        found = takes.excerpt(data, row)
        text, picture = (found, None) if isinstance(found, str) else (None, found)
        if text and len(text) > _LONGEST_TEXT:
            text = f"{text[: _LONGEST_TEXT - 3]}..."
        label = data.classes[_labels(data)[row]]
        examples.append(Example(data.place(row), label, data.classes[other], score, text, picture))
    return examples
