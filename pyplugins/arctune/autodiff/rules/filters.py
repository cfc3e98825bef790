"""The gradient of a convolution's filter, for which ONNX has no op.

dW[m, c, tap] is the sum over samples and outputs of dy[n, m, output] * x[n, c, input(output, tap)].
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from arctune.autodiff.rules.common import size_product, static, summed, transposed, zeros
from arctune.autodiff.rules.linear import swapped
from arctune.autodiff.rules.windows import Window
from arctune.graph import symbolic
from arctune.graph.builder import Builder

_MOST_TAPS = 49
# On a GPU, products per sample beat one product over all of them for images at least this large.
_LARGE_IMAGE = 32 * 32


def filter_gradient(
    b: Builder, x: str, dy: str, shape: Sequence[int], window: Window, groups: int, device: str
) -> str:
    """Picks among three formulations with the same result."""
    if not symbolic.is_concrete(b.shape(x)[1:] + b.shape(dy)[1:]):
        strides, pads = window.strides, window.before + window.after
        if groups == max(*window.kernel, *strides) == 1 and not any(pads):
            return by_product(b, x, dy, shape, window)
        return by_convolution(b, x, dy, shape, window, groups)
    places = math.prod(static(b.shape(dy)[2:], "an image"))
    tappable = len(window.kernel) == 2 and math.prod(window.kernel) <= min(_MOST_TAPS, places - 1)
    large = places >= _LARGE_IMAGE
    if tappable and (groups > 1 or (device == "cuda" and large and shape[0] <= 4 * shape[1])):
        return by_taps(b, x, dy, shape, window, groups)
    if groups == 1:
        return by_product(b, x, dy, shape, window)
    return by_convolution(b, x, dy, shape, window, groups)


def by_convolution(
    b: Builder, x: str, dy: str, shape: Sequence[int], window: Window, groups: int
) -> str:
    """Convolves x with dy, with samples as channels. Any sizes may be dynamic."""
    batch, _, *sizes = b.shape(x)
    spatial = window.axes
    grouped = b.reshape(x, [batch, groups, shape[1], *sizes])
    images = transposed(b, grouped, [2, 1, 0, *(axis + 1 for axis in spatial)])
    images = b.reshape(images, [shape[1], size_product([groups, batch]), *sizes])
    taps = b.op(
        "Conv",
        images,
        transposed(b, dy, [1, 0, *spatial]),
        group=groups,
        strides=window.dilations,
        dilations=window.strides,
        pads=window.before + window.after,
    )
    if list(b.shape(taps)[2:]) != window.kernel:
        taps = b.op("Slice", taps, [0] * len(spatial), window.kernel, spatial)
    return transposed(b, taps, [1, 0, *spatial])


def _positions(per_axis: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Joins [place, tap] tables of each axis to one flat table; padding points past the end."""
    flat, inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for table, size in zip(per_axis, sizes, strict=True):
        shape = (len(flat) * len(table), -1)
        table = table[None, :, None, :]
        flat = (flat[:, None, :, None] * size + table).reshape(shape)
        inside = (inside[:, None, :, None] & (table >= 0) & (table < size)).reshape(shape)
    return np.where(inside, flat, math.prod(sizes))


def tap_tables(
    window: Window, inputs: Sequence[int], outputs: Sequence[int], split: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Where each place and tap reads x, and where it reads dy.

    With `split`, the first axis's taps shift dy and the others shift x. A 3x3 filter then needs
    three copies of each, not nine of x.
    """
    of_x, of_dy = [], []
    for axis, (size, count) in enumerate(zip(inputs, outputs, strict=True)):
        offsets = np.array(window.offsets(axis))
        if split and axis == 0:
            places = np.arange(size)[:, None]
            of_x.append(places)
            of_dy.append(places - offsets)
        else:
            places = np.arange(count)[:, None]
            of_x.append(places * window.strides[axis] + offsets)
            of_dy.append(places)
    return _positions(of_x, inputs), _positions(of_dy, outputs)


def _patches(b: Builder, x: str, table: np.ndarray | None) -> str:
    """[N, C, ...] as [N * place, tap * C]."""
    batch, channels, *sizes = b.shape(x)
    places = size_product(sizes)
    rows = transposed(b, b.reshape(x, [batch, channels, places]), [0, 2, 1])
    if table is not None and not np.array_equal(table, np.arange(places)[:, None]):
        if table.max() == places:
            rows = b.op("Pad", rows, [0, 0, 0, 0, 1, 0])
        rows = b.op("Gather", rows, table, axis=1)
    shape = b.shape(rows)
    return b.reshape(rows, [size_product(shape[:2]), size_product(shape[2:])])


def by_product(b: Builder, x: str, dy: str, shape: Sequence[int], window: Window) -> str:
    """One matrix product of shifted copies, channels last."""
    filters, channels = shape[:2]
    of_x = of_dy = None
    first = 1
    if symbolic.is_concrete(b.shape(x)[2:] + b.shape(dy)[2:]):
        split = window.strides[0] == 1 and filters <= 2 * channels
        inputs, outputs = (static(b.shape(value)[2:], "an image") for value in (x, dy))
        of_x, of_dy = tap_tables(window, inputs, outputs, split)
        first = of_dy.shape[1]
    product = b.op("Gemm", _patches(b, dy, of_dy), _patches(b, x, of_x), transA=1)
    product = b.reshape(product, [first, filters, math.prod(window.kernel) // first, channels])
    # Two simple transposes are far faster than the one that they amount to.
    product = b.reshape(transposed(b, product, [1, 0, 2, 3]), [filters, -1, channels])
    return b.reshape(transposed(b, product, [0, 2, 1]), shape)


def by_taps(b: Builder, x: str, dy: str, shape: Sequence[int], window: Window, groups: int) -> str:
    """One batched product per tap of a 2-D filter, channels first.

    Row taps shift dy and column taps shift x, so a 3x3 filter copies each only twice. A product
    with a 0/1 matrix moves the columns, which on a GPU is faster than any copying op.
    """
    batch = b.shape(x)[0]
    channels, height, width = static(b.shape(x)[1:], "an image")
    filters, rows, columns = static(b.shape(dy)[1:], "an image")
    (row_stride, column_stride), products = window.strides, []
    planes = size_product([batch, groups])

    @cache
    def phase(first: int) -> str:
        return x if row_stride == 1 else b.op("Slice", x, [first], [height], [2], [row_stride])

    @cache
    def of_x(first: int, offset: int) -> str:
        lines, count = phase(first), len(range(first, height, row_stride))
        chosen = np.arange(width)[:, None] == np.arange(columns) * column_stride + offset
        if not np.array_equal(chosen, np.eye(width)):
            lines = b.reshape(lines, [size_product([batch, channels, count]), width])
            lines = b.op("Gemm", lines, chosen.astype(b.dtype(x)))
        return swapped(b, b.reshape(lines, [planes, shape[1], count * columns]))

    @cache
    def of_dy(shift: int, count: int) -> str:
        flat = b.reshape(dy, [size_product([batch, filters]), rows * columns])
        if (shift, count) != (0, rows):
            flat = b.op("Pad", flat, [0, shift * columns, 0, (count - rows - shift) * columns])
        return b.reshape(flat, [planes, filters // groups, count * columns])

    size = filters * shape[1]
    for row in window.offsets(0):
        shift, first = divmod(row, row_stride)
        count = len(range(first, height, row_stride))
        for column in window.offsets(1):
            if count and -rows < shift < count:
                product = b.op("MatMul", of_dy(shift, count), of_x(first, column))
                products.append(summed(b, b.reshape(product, [batch, size]), [0]))
            else:  # This row of the filter only ever meets padding.
                products.append(zeros(b, [1, size], b.dtype(x)))
    return b.reshape(swapped(b, b.op("Concat", *products, axis=0)), shape)
