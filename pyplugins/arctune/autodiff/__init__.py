"""Reverse-mode automatic differentiation of ONNX graphs."""

from arctune.autodiff import rules as _rules  # noqa: F401  (fills the rule table)
from arctune.autodiff.analysis import Coverage, coverage
from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.sweep import SparseGradient, gradients
from arctune.graph.batch import free_batch
from arctune.graph.builder import Builder
from arctune.graph.folding import fold_batch_normalization
from arctune.graph.normalize import normalize

__all__ = [
    "Builder",
    "Call",
    "Coverage",
    "NoRuleError",
    "SparseGradient",
    "coverage",
    "fold_batch_normalization",
    "free_batch",
    "gradients",
    "normalize",
    "register_rule",
]
