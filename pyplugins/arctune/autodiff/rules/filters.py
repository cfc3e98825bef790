"""The gradient of a convolution's filter, for which ONNX has no op.

dW[m, c, tap] is the sum over samples and outputs of dy[n, m, output] * x[n, c, input(output, tap)].
"""

import math
from collections.abc import Sequence

import numpy as np

from arctune.autodiff import symbolic
from arctune.autodiff.builder import Builder
from arctune.autodiff.rules.common import size_product, static, transposed
from arctune.autodiff.rules.windows import Window


def filter_gradient(
    b: Builder, x: str, dy: str, shape: Sequence[int], window: Window, groups: int, device: str
) -> str:
    pointwise = max(*window.kernel, *window.strides) == 1 and not any(window.before + window.after)
    if groups == 1 and (pointwise or symbolic.is_concrete(b.shape(x)[2:] + b.shape(dy)[2:])):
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
        offsets = np.arange(window.kernel[axis]) * window.dilations[axis] - window.before[axis]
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
