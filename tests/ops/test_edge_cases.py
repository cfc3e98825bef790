"""Inputs on which similar kernels have gone wrong, and the corners of the contract."""

import math

import numpy as np
import pytest

from support import cases
from support.backends import FLOATS, Case
from support.cases import generator
from support.compare import assert_same_bits, check

INF, NAN = np.inf, np.nan


def f32(values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("cosines", "attrs", "expected"),
    [
        pytest.param([1, 0.9], {}, 1.64836, id="cosine of 1"),
        pytest.param([1.0000001, 0.9], {}, 1.64836, id="cosine just past 1"),
        pytest.param([-0.95, -0.9], {}, 5.34265, id="angle past pi"),
        pytest.param([-0.99, -0.9], {}, 2.42470, id="angle further past pi"),
        pytest.param([-0.8, 1], {}, 127.3422, id="probability below 1e-30"),
        pytest.param([0.5, 0.3], {"margin2": 0.3, "margin3": 0.2}, 17.8086, id="all margins"),
        pytest.param([7, 9], {"margin2": 0, "scale": 1}, math.log1p(math.e**2), id="no clamp"),
    ],
)
def test_margin_loss(backend, cosines, attrs, expected):
    loss, _ = backend.run(Case("MarginCrossEntropy", [f32([cosines]), [0]], attrs))
    case = Case("MarginCrossEntropyGrad", [f32([cosines]), [0], f32([1])], attrs)
    gradient, same_loss = backend.run(case)
    assert [*loss, *same_loss] == pytest.approx([expected] * 2, rel=2e-5)
    assert np.isfinite(gradient).all()
    check(backend, case)


@pytest.mark.parametrize(("detach", "expected"), [(0, -73.8803), (1, -64)])
def test_slope_of_the_margin(backend, detach, expected):
    inputs = [f32([[0.5, 0.95]]), [0], f32([1])]
    gradient, _ = backend.run(Case("MarginCrossEntropyGrad", inputs, {"detach_margin": detach}))
    assert gradient[0] == pytest.approx([expected, 64], rel=1e-5)


def test_float64_cosines_next_to_one(backend):
    targets = [1, -1, 1 - 1e-15, 1 - 1e-12, 1 - 4e-7, 1 - 6e-7, -1 + 1e-9, 0, 1e-300]
    logits = np.stack([targets, np.ones(len(targets))], axis=1)
    inputs = [logits, np.zeros(len(targets), np.int64), np.ones(len(targets))]
    check(backend, Case("MarginCrossEntropyGrad", inputs))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_infinities_and_nan(backend, dtype, width, axis):
    x = np.full((7, width), -INF)
    x[0, -1], x[1, 0], x[2], x[3], x[4], x[5] = 2, -300, -300, 0, 0, 0
    x[4, 1], x[5, -1] = INF, NAN
    (y,) = backend.run(Case("Softmax", [np.moveaxis(x, 1, axis).astype(dtype)], {"axis": axis}))
    y = np.moveaxis(y, axis, 1).astype(np.float64)
    np.testing.assert_array_equal(y[:2], np.isfinite(x[:2]))
    np.testing.assert_allclose(y[2:4], float(dtype.type(1 / width)), rtol=1e-6)
    assert np.isnan(y[4:]).all()


def test_float16_sums_pass_2048(backend):
    (y,) = backend.run(Case("Softmax", [np.zeros((1, 4096), np.float16)]))
    assert (y == 1 / 4096).all()


def test_masked_classes_in_the_fused_loss(backend):
    logits = np.full((2, 4500), -INF, np.float32)
    logits[0, [4400, 4499]], logits[1, [0, 1]] = (1, 3), (-2, 2)
    inputs = [logits, [4400, 1], f32([1, 1])]
    check(backend, Case("MarginCrossEntropyGrad", inputs, {"margin2": 0, "scale": 1}))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_soft_label_of_zero_adds_nothing(backend, dtype):
    x = np.array([[0, 1], [NAN, 1], [-1, 1], [INF, 1]], dtype)
    label, dloss = np.array([[0, 1]] * 4, dtype), np.full(4, 3, cases.accumulator(dtype))
    (loss,) = backend.run(Case("CrossEntropy", [x, label], {"soft_label": 1}))
    (dx,) = backend.run(Case("CrossEntropyGrad", [x, label, dloss], {"soft_label": 1}))
    assert loss.tolist() == [0] * 4
    assert dx.tolist() == [[0, -3]] * 4


def test_infinite_logarithms_count_as_1e20(backend):
    x = f32([[0, 1], [INF, 1], [1e-42, 1]])
    expected = [1e20, -1e20, -math.log(x[2, 0])]
    (hard,) = backend.run(Case("CrossEntropy", [x, [0, 0, 0]]))
    (soft,) = backend.run(Case("CrossEntropy", [x, f32([[0.5, 0.5]] * 3)], {"soft_label": 1}))
    assert hard == pytest.approx(expected, rel=1e-5)
    assert 2 * soft == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("ignored", [-100, -1, 1, 2**40])
@pytest.mark.parametrize("width", [3, 5000])
def test_ignored_rows_are_exactly_zero(backend, ignored, width):
    x = np.full((3, width), 0.25, np.float32)
    x[0, :3] = NAN, INF, 0
    inputs, attrs = [x, [ignored, ignored, 0], f32([1, NAN, 1])], {"ignore_index": ignored}
    outputs = [
        *backend.run(Case("CrossEntropy", inputs[:2], attrs)),
        *backend.run(Case("CrossEntropyGrad", inputs, attrs)),
        *backend.run(Case("MarginCrossEntropy", inputs[:2], attrs, outputs=1)),
        *backend.run(Case("MarginCrossEntropyGrad", inputs, attrs)),
    ]
    for output in outputs:
        assert (output[:2] == 0).all()
        assert np.isfinite(output[2]).all() and output[2].any()


def test_repeated_rows_are_summed_before_the_update(backend):
    inputs = [f32([[1], [1]]), [0, 0], f32([[1], [1]]), f32([[0], [0]]), f32(0.5)]
    param, moment = backend.run(Case("SparseAdagrad", inputs, {"epsilon": 0}))
    assert (param.tolist(), moment.tolist()) == ([[0.5], [1]], [[4], [0]])


def test_repeated_rows_are_summed_in_order_of_position(backend):
    grad = f32([2**24, 5, 1, 1, -(2**24), 3])  # In float32, 2^24 + 1 is 2^24.
    inputs = [f32([0, 0]), [1, 0, 1, 1, 1, 1], grad, f32([0, 0]), f32(1)]
    assert backend.run(Case("SparseAdagrad", inputs))[1].tolist() == [25, 9]


def test_more_than_65535_sparse_rows(backend):
    check(backend, cases.sparse_adagrad(generator(), (70000, 2), np.float32, count=66000))


def test_float16_weight_survives_a_zero_gradient(backend):
    inputs = [np.float16([1]), np.float16([0]), f32([0]), f32(0.1)]
    assert backend.run(Case("Adagrad", inputs, {"epsilon": 1e-8}))[0].tolist() == [1]


def test_master_weight_keeps_steps_too_small_for_float16(backend):
    inputs = [np.float16([1]), np.float16([1]), f32([0]), f32(1e-5), None, f32([1])]
    param, _, master = backend.run(Case("Adagrad", inputs))
    assert (param[0], master[0]) == (1, pytest.approx(1 - 1e-5, abs=1e-7))


@pytest.mark.parametrize("make", [cases.adagrad, cases.sparse_adagrad])
@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_grad_scale_of_zero_skips_the_step(backend, make, master, dtype):
    case = make(generator(), (9, 37), dtype, scale=0.0, master=master, epsilon=0.0)
    case.feeds["Grad"][::2], case.feeds["Grad"][1::4] = NAN, INF
    state = [case.feeds[name.removesuffix("Out")] for name in case.output_names]
    assert_same_bits(backend.run(case), state)


def test_sparse_update_keeps_the_bits_of_other_rows(backend):
    case = cases.sparse_adagrad(generator(), (50, 7), np.float16, count=6, master=True)
    others = np.setdiff1d(np.arange(50), case.feeds["Rows"])
    state = [case.feeds[name.removesuffix("Out")][others] for name in case.output_names]
    assert_same_bits([output[others] for output in backend.run(case)], state)


def test_rows_of_no_width(backend):
    for make in (cases.softmax, cases.softmax_grad, cases.adagrad, cases.sparse_adagrad):
        check(backend, make(generator(), (3, 0), np.float32))
    empty = np.zeros((3, 0), np.float32)
    check(backend, Case("CrossEntropy", [empty, empty], {"soft_label": 1}))
