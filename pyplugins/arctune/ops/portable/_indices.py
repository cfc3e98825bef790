"""Index arithmetic that several bodies share."""

from arctune.ops.portable._body import Body, Value

_OUT_OF_RANGE = 2**62


def checked(b: Body, indices: Value) -> Value:
    """Makes a gather or scatter fail on a negative index, which ONNX would count from the end."""
    return b.Where(indices < 0, _OUT_OF_RANGE, indices)


def product(b: Body, dimensions: Value) -> Value:
    """The product, shaped [1], also of no dimensions."""
    return b.ReduceProd(b.Concat([1], dimensions, axis=0))


def last_positions(b: Body, indices: Value, size: Value) -> Value:
    """For each of `size` values, its last position in `indices`, or -1."""
    positions = b.Range(0, b.Size(indices), 1)
    return b.ScatterElements(b.Expand(-1, size), checked(b, indices), positions, reduction="max")
