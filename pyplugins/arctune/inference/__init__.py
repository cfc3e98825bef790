"""Using a trained model: prediction, evaluation, enrolment and the rejection threshold."""

from arctune.inference.classifier import Classifier, Prediction

__all__ = ["Classifier", "Prediction"]
