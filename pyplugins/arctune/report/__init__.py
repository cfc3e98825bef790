"""Measuring a model in bounded memory, and showing the result as text, JSON or a web page."""

from arctune.report.accuracy import Baselines, Classification, baselines, classification
from arctune.report.escaping import printable
from arctune.report.pairs import Verification, verification
from arctune.report.results import Epoch
from arctune.report.similarity import class_means, nearest
from arctune.report.summary import Report
from arctune.report.threshold import Rejection, calibrate_threshold, rejection

__all__ = [
    "Baselines",
    "Classification",
    "Epoch",
    "Rejection",
    "Report",
    "Verification",
    "baselines",
    "calibrate_threshold",
    "class_means",
    "classification",
    "nearest",
    "printable",
    "rejection",
    "verification",
]
