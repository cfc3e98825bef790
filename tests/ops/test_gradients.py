"""Each gradient op against central differences of its forward op, on the same back end."""

import numpy as np
import pytest

from support import cases
from support.backends import Case
from support.cases import MARGINS, generator

SHAPE = (5, 4)
STEP = 1e-6


def assert_gradient(backend, forward, upstream, gradient):
    x, *others = forward.inputs
    numeric = np.empty_like(x)
    for index in np.ndindex(x.shape):
        step = np.zeros_like(x)
        step[index] = STEP
        above, below = (
            backend.run(Case(forward.op, [x + side, *others], forward.attrs))[0]
            for side in (step, -step)
        )
        numeric[index] = np.sum((above - below) * upstream) / (2 * STEP)
    assert np.abs(numeric).max() > 0.01
    np.testing.assert_allclose(gradient, numeric, rtol=1e-6, atol=1e-7 * np.abs(numeric).max())


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(backend, axis):
    rng = generator(axis)
    forward = Case("Softmax", [rng.normal(size=SHAPE)], {"axis": axis})
    (y,), dy = backend.run(forward), rng.normal(size=SHAPE)
    assert_gradient(backend, forward, dy, *backend.run(Case("SoftmaxGrad", [y, dy], forward.attrs)))


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy(backend, soft):
    case = cases.cross_entropy_grad(generator(), SHAPE, np.float64, soft=soft)
    forward = Case("CrossEntropy", case.inputs[:2], case.attrs)
    assert_gradient(backend, forward, case.inputs[2], *backend.run(case))


@pytest.mark.parametrize("family", MARGINS)
def test_margin_cross_entropy(backend, family):
    case = cases.margin_grad(generator(family), SHAPE, np.float64, outputs=1, **MARGINS[family])
    forward = Case("MarginCrossEntropy", case.inputs[:2], case.attrs)
    assert_gradient(backend, forward, case.inputs[2], *backend.run(case))


def test_shuffle_batch(backend):
    rng = generator()
    forward = Case("ShuffleBatch", [rng.normal(size=SHAPE), 3])
    order, dout = backend.run(forward)[1], rng.normal(size=SHAPE)
    assert_gradient(backend, forward, dout, *backend.run(Case("ShuffleBatchGrad", [dout, order])))
