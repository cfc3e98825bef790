"""Rules for matrix products."""

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.rules.common import scaled, size_product, transposed, unbroadcast
from arctune.graph.builder import Builder


def swapped(b: Builder, x: str) -> str:
    """`x` with its last two axes exchanged. The runtime folds this into the next MatMul."""
    rank = b.rank(x)
    return transposed(b, x, [*range(rank - 2), rank - 1, rank - 2])


def _as_matrix(b: Builder, x: str) -> str:
    *rows, width = b.shape(x)
    return b.reshape(x, [size_product(rows), width])


def _copied_transpose(b: Builder, x: str) -> str:
    """Goes through another rank, so that the runtime cannot fold it into a product."""
    return b.op("Squeeze", swapped(b, b.op("Unsqueeze", x, [0])), [0])


def over_rows(b: Builder, left: str, right: str, device: str) -> str:
    """left.T @ right. The CPU's Gemm is up to a third slower with transA than after a copy."""
    if device != "cpu":
        return b.op("Gemm", left, right, transA=1)
    wide, narrow = b.shape(left)[1], b.shape(right)[1]
    if isinstance(wide, int) and isinstance(narrow, int) and wide > 2 * narrow:
        return _copied_transpose(b, over_rows(b, right, left, device))
    return b.op("Gemm", _copied_transpose(b, left), right)


@register_rule("MatMul")
def matmul(b: Builder, call: Call) -> list[str | None]:
    left, right = call.inputs
    dy = call.dy
    if b.rank(right) == 1:
        right, dy = b.op("Unsqueeze", right, [-1]), b.op("Unsqueeze", dy, [-1])
    if b.rank(left) == 1:
        left, dy = b.op("Unsqueeze", left, [0]), b.op("Unsqueeze", dy, [-2])
    if b.rank(right) == 2:
        # A weight: one product over all rows, not one per sample and then a sum.
        left, dy = _as_matrix(b, left), _as_matrix(b, dy)
        d_left, d_right = b.op("Gemm", dy, right, transB=1), over_rows(b, left, dy, call.device)
    else:
        # ONNX Runtime 1.23 folds a float64 Transpose too, and then finds no kernel.
        flip = _copied_transpose if b.dtype(dy) == "float64" else swapped
        d_left = unbroadcast(b, b.op("MatMul", dy, flip(b, right)), b.shape(left))
        d_right = unbroadcast(b, b.op("MatMul", flip(b, left), dy), b.shape(right))
    return [b.reshape(d_left, b.shape(call.x)), b.reshape(d_right, b.shape(call.inputs[1]))]


@register_rule("Gemm")
def gemm(b: Builder, call: Call) -> list[str | None]:
    left, right = call.inputs[:2]
    flip_left, flip_right = call.attr("transA", 0), call.attr("transB", 0)
    alpha = call.attr("alpha")
    if flip_left:
        d_left = b.op("Gemm", right, call.dy, transA=flip_right, transB=1, alpha=alpha)
    else:
        d_left = b.op("Gemm", call.dy, right, transB=1 - flip_right, alpha=alpha)
    if flip_right:
        d_right = b.op("Gemm", call.dy, left, transA=1, transB=flip_left, alpha=alpha)
    else:
        d_right = b.op("Gemm", left, call.dy, transA=1 - flip_left, alpha=alpha)
    if 2 not in call.wanted:
        return [d_left, d_right]
    d_bias = unbroadcast(b, call.dy, b.shape(call.inputs[2]))
    return [d_left, d_right, scaled(b, d_bias, call.attr("beta", 1.0))]


@register_rule("Einsum")
def einsum(b: Builder, call: Call) -> list[str | None]:
    """An operand's gradient is the same sum with that operand and the result exchanged."""
    equation = call.attr("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    gradients: list[str | None] = [None] * len(terms)
    for i in call.wanted:
        others = ",".join([result, *terms[:i], *terms[i + 1 :]])
        letters = terms[i].replace("...", ".")
        lost = "." in others and "." not in letters
        if not arrow or lost or len(set(letters)) < len(letters) or set(letters) - set(others):
            raise NoRuleError(f"with the equation {equation}")
        operands = [call.dy, *call.inputs[:i], *call.inputs[i + 1 :]]
        gradient = b.op("Einsum", *operands, equation=f"{others}->{terms[i]}")
        gradients[i] = unbroadcast(b, gradient, b.shape(call.inputs[i]))
    return gradients
