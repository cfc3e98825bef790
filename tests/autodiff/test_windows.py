"""Convolution gradients over random geometries, in each formulation, against a direct sum."""

import numpy as np
import pytest

from arctune.autodiff import Builder, NoRuleError, gradients
from arctune.autodiff.rules import filters
from arctune.autodiff.rules.windows import Window
from autodiff import harness
from autodiff.cases import case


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


def same_padded(op, mode, size, kernel, stride, dilation):
    inputs = [(1, 1, size, 2), *[(1, 1, kernel, 1)] * (op == "Conv")]
    window = {"kernel_shape": [kernel, 1], "strides": [stride, 1], "dilations": [dilation, 1]}
    one = case(op, *inputs, opset=19, auto_pad=mode, **window)
    return harness.case_model(one, np.float32, False)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "Conv"])
@pytest.mark.parametrize("geometry", [(7, 3, 1, 1), (8, 3, 2, 1), (7, 2, 2, 1), (9, 2, 4, 1)])
def test_same_padding_matches_what_the_runtime_computes(op, mode, geometry):
    model, feeds = same_padded(op, mode, *geometry)
    forward = harness.session(model)
    seeds = harness.seeds_for(forward.run(None, feeds))
    found = harness.run(harness.backward_model(model, feeds), harness.with_seeds(feeds, seeds))
    for name, gradient in zip(feeds, found, strict=True):
        expected = harness.finite_differences(forward, feeds, seeds, name, 1e-2)
        harness.assert_close(gradient, expected, 1e-3, name)


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize(
    ("geometry", "reason"), [((7, 3, 1, 2), "dilations"), ((8, 2, 4, 1), "strides past")]
)
def test_pools_that_the_runtime_pads_in_its_own_way_are_refused(op, geometry, reason):
    model, feeds = same_padded(op, "SAME_UPPER", *geometry)
    with pytest.raises(NoRuleError, match=reason):
        harness.backward_model(model, feeds)
