"""Runs a model on every back end, and compares each with a NumPy reference."""

from arctune.convert.validation.generation import generate_inputs
from arctune.convert.validation.job import validate
from arctune.convert.validation.results import Validation

__all__ = ["Validation", "generate_inputs", "validate"]
