"""Reading a function's optional inputs.

A skipped input may only be passed on to an optional or variadic input of a standard op, so each
reader picks an op that hands such an input back unchanged.
"""

from arctune.ops.portable._body import Body, Value


def integer_or(b: Body, given: Value, default: Value) -> Value:
    """A one-element integer input, as a scalar: the bounds of Clip."""
    return b.Clip(default, given, given)


def float_or(b: Body, given: Value, default: Value) -> Value:
    """A one-element float input, as a scalar: 0 * 0 + C in Gemm, which keeps a NaN."""
    zero = b.ConstantOfShape([1, 1]).to(default)
    return b.Where(b.is_given(given), b.Gemm(zero, zero, given).reshape([]), default)


def tensor_or(b: Body, given: Value, default: Value) -> Value:
    """A float input shaped like `default`: a term of Sum, in a branch that runs only if given."""
    # ONNX Runtime folds constants even in a branch not taken, and would crash on the skipped term.
    return b.branch(
        b.is_given(given),
        lambda: b.Sum(b.opaque_zero().to(default), given),
        lambda: default,
    )
