"""The report of `evaluate`."""

from __future__ import annotations

import numpy as np

from arctune import report
from arctune.data import Dataset, DiskArray
from arctune.inference.snapshot import Snapshot
from arctune.report.accuracy import unseen_class_notes
from arctune.report.advice import next_steps
from arctune.report.examples import worst_mistakes
from arctune.report.preprocessing import preprocessing_record


def evaluation_report(
    title: str,
    device: str,
    model: Snapshot,
    data: Dataset,
    predicted: np.ndarray,
    scores: np.ndarray,
    unseen: DiskArray,
) -> report.Report:
    """`scores` are on the threshold's scale, and `unseen` embeds the rows of unseen classes."""
    classes, labels = model.header.classes, data.labels
    assert labels is not None
    count = len(classes)
    cosines = np.where(scores > 0, scores * model.factors[predicted], scores)
    result = report.Report(
        title=title,
        facts={"classes": count, "rows": len(data), "device": device},
        classification=report.classification(labels, predicted, classes),
        verification=report.verification(unseen, labels[labels >= count]),
        notes=[*data.notes, *unseen_class_notes(data, classes)],
        measured_on=data.source,
        mistakes=worst_mistakes(data, model.preprocessor, predicted, cosines, count),
        preprocessing=preprocessing_record(model.preprocessor),
    )
    if (threshold := model.header.threshold) is not None:
        result.rejection = report.rejection(threshold, scores, labels, predicted, count)
    result.advice = next_steps(result)
    return result
