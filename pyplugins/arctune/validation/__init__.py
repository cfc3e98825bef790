"""Runs a model on every back end, and compares each with a NumPy reference."""

from arctune.validation.generation import generate_inputs
from arctune.validation.job import validate
from arctune.validation.results import Validation

__all__ = ["Validation", "generate_inputs", "validate"]
