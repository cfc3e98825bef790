"""The gradient rules, by family. Importing a family registers its rules."""

from arctune.autodiff.rules import activations, arithmetic, custom, linear, reductions, shapes

__all__ = ["activations", "arithmetic", "custom", "linear", "reductions", "shapes"]
