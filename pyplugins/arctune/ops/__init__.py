"""The arctune ops: graph builders, portable bodies and NumPy references."""

from arctune.ops._node import DOMAIN, make_node, opset

__all__ = ["DOMAIN", "make_node", "opset"]
