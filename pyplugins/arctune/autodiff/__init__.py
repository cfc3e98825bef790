"""Reverse-mode automatic differentiation of ONNX graphs."""

from arctune.autodiff import rules as _rules  # noqa: F401  (fills the rule table)
from arctune.autodiff.analysis import Coverage, coverage
from arctune.autodiff.batch import free_batch
from arctune.autodiff.builder import Builder
from arctune.autodiff.folding import fold_batch_normalization
from arctune.autodiff.normalize import normalize
from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.sweep import SparseGradient, gradients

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
