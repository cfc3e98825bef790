"""The ops as PyTorch functions: on arctune's kernels, with autograd, and exported as its nodes."""

from arctune.errors import SetupError
from arctune.utils.extras import install_advice

try:
    import torch  # noqa: F401
except ImportError as error:
    raise SetupError(f"arctune.torch needs PyTorch ({error}). {install_advice('torch')}") from error

from arctune.torch.functions import (
    adagrad_,
    adamw_,
    cross_entropy,
    margin_cross_entropy,
    margin_head,
    margin_head_adagrad_,
    shuffle_batch,
    softmax,
    sparse_adagrad_,
)

__all__ = [
    "adagrad_",
    "adamw_",
    "cross_entropy",
    "margin_cross_entropy",
    "margin_head",
    "margin_head_adagrad_",
    "shuffle_batch",
    "softmax",
    "sparse_adagrad_",
]
