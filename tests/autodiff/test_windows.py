"""Convolution gradients over random geometries, in each formulation, against a direct sum."""

import numpy as np
import pytest

from arctune.autodiff import Builder, gradients
from arctune.autodiff.rules import filters
from arctune.autodiff.rules.windows import Window
from autodiff import harness


def direct(x, weight, dy, window, groups):
    """The gradients of x and of the filter, one tap and one output at a time."""
    dx, dw = np.zeros(x.shape), np.zeros(weight.shape)
    for place in np.ndindex(dy.shape[2:]):
        g = dy[..., *place].reshape(len(x), groups, -1)
        for tap in np.ndindex(*window.kernel):
            at = np.multiply(place, window.strides) + np.multiply(tap, window.dilations)
            at -= window.before
            if (at >= 0).all() and (at < x.shape[2:]).all():
                w = weight[..., *tap].reshape(groups, -1, weight.shape[1])
                inputs = x[..., *at].reshape(len(x), groups, -1)
                dw[..., *tap] += np.einsum("ngm,ngc->gmc", g, inputs).reshape(weight.shape[:2])
                dx[..., *at] += np.einsum("ngm,gmc->ngc", g, w).reshape(x.shape[:2])
    return dx, dw


def add_case(b, feeds, seed, device):
    """Adds a random Conv, and yields each of its gradients with the value that it must have."""
    rng = np.random.default_rng(seed)
    kernel, strides, dilations = rng.integers(1, 4, (3, 2)).tolist()
    before, after = rng.integers(0, 4, (2, 2)).tolist()
    window, groups = Window(kernel, strides, dilations, before, after), 1 + seed % 2
    sizes = np.maximum(np.subtract(window.spans, before) - after, 1) + rng.integers(0, 5, 2)
    shape = [groups * int(rng.integers(1, 6)), 2, *kernel]

    def new(name, shape, free=()):
        feeds[f"{name}{seed}"] = rng.normal(size=shape).astype(np.float32)
        sizes = [None if axis in free else int(size) for axis, size in enumerate(shape)]
        return b.input(f"{name}{seed}", np.float32, sizes)

    x, weight = new("x", [3, 2 * groups, *sizes], free=[0]), new("w", shape)
    y = b.op(
        "Conv", x, weight, strides=strides, dilations=dilations, pads=before + after, group=groups
    )
    dy = new("dy", [3, *b.shape(y)[1:]], free=[0])
    dx, dw = direct(feeds[x], feeds[weight], feeds[dy], window, groups)
    what = f"{window}, {groups} groups, on {sizes}"
    yield f"dx, {what}", gradients(b, {y: dy}, [x], device=device)[x], dx
    for formulation in (filters.by_convolution, filters.by_taps):
        yield f"{formulation.__name__}, {what}", formulation(b, x, dy, shape, window, groups), dw
    if groups == 1:
        yield f"by_product, {what}", filters.by_product(b, x, dy, shape, window), dw


@pytest.mark.parametrize("first_seed", [0, 30])
def test_every_formulation_matches_the_direct_sum(device, first_seed):
    b, feeds = Builder(), {}
    seeds = range(first_seed, first_seed + 30)
    checks = [check for seed in seeds for check in add_case(b, feeds, seed, device)]
    results = harness.run(b.to_model([name for _, name, _ in checks]), feeds, device)
    for (what, _, expected), result in zip(checks, results, strict=True):
        harness.assert_close(result, expected, 1e-5, what)
