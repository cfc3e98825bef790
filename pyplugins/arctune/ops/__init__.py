"""The arctune ops: graph builders, portable bodies and NumPy references."""

from arctune.ops import reference, shapes  # noqa: F401 (shapes registers the domain)
from arctune.ops._builders import (
    adagrad,
    cross_entropy,
    cross_entropy_grad,
    margin_cross_entropy,
    margin_cross_entropy_grad,
    margin_head,
    margin_head_adagrad,
    shuffle_batch,
    shuffle_batch_grad,
    softmax,
    softmax_grad,
    sparse_adagrad,
)
from arctune.ops.node import DOMAIN, make_node, opset
from arctune.ops.portable import make_portable

__all__ = [
    "DOMAIN",
    "adagrad",
    "cross_entropy",
    "cross_entropy_grad",
    "make_node",
    "make_portable",
    "margin_cross_entropy",
    "margin_cross_entropy_grad",
    "margin_head",
    "margin_head_adagrad",
    "opset",
    "reference",
    "shuffle_batch",
    "shuffle_batch_grad",
    "softmax",
    "softmax_grad",
    "sparse_adagrad",
]
