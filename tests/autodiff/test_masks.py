"""Attention in which some query sees no key."""

import numpy as np
import pytest

from arctune.autodiff import normalize
from arctune.graph.precision import with_half_products
from autodiff import harness
from autodiff.cases import case

HEADS = [(2, 2, 3, 4)] * 3
# The second query is masked, and causality takes the first one's only key.
SEEN = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1]], bool)
BIAS = np.where(SEEN, 0, -np.inf)


def check(model, reference, feeds, tolerance):
    """The gradients of `model`, against finite differences of `reference` in float32."""
    single = {name: value.astype(np.float32) for name, value in feeds.items()}
    forward = harness.session(reference)
    results = harness.run(normalize(model), feeds)
    harness.assert_close(results[0], forward.run(None, single)[0], tolerance)
    seeds = harness.seeds_for(results)
    found = harness.run(harness.backward_model(model, feeds), harness.with_seeds(feeds, seeds))
    for name, gradient in zip(feeds, found, strict=True):
        expected = harness.finite_differences(forward, single, seeds, name, 1e-2)
        harness.assert_close(gradient, expected, tolerance, name)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float16, 1e-2)])
@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", [SEEN, BIAS], ids=["boolean", "additive"])
def test_the_attention_op(mask, causal, opset, dtype, tolerance):
    attention = case("Attention", *HEADS, mask, opset=opset, is_causal=causal)
    model, feeds = harness.case_model(attention, dtype, False)
    check(model, harness.case_model(attention, np.float32, False)[0], feeds, tolerance)


def spelled_out(hidden, ending):
    bias = ", ".join(hidden if masked else "0" for masked in ~SEEN.ravel())
    return harness.parse(f"""
        g (float[3, 4] q, float[4, 3] k, float[3, 4] v) => (float[3, 4] y)
        <float[3, 3] bias = {{{bias}}}, float zero = {{0}}, bool[3, 1] blind = {{0, 1, 0}}> {{
            scores = MatMul(q, k)
            biased = Add(scores, bias)
            p = Softmax(biased)
            {ending}
            y = MatMul(safe, v)
        }}""")


def operands():
    rng, shapes = np.random.default_rng(0), {"q": (3, 4), "k": (4, 3), "v": (3, 4)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        "lost = IsNaN(p) safe = Where(lost, zero, p)",
        "safe = Where(blind, zero, p)",
        "same = Cast<to = 1>(p) sees = Not(blind) safe = Where(sees, same, zero)",
    ],
)
def test_a_softmax_whose_empty_rows_are_replaced(ending, half):
    model = spelled_out("-inf", ending)
    trained = with_half_products(normalize(model)) if half else model
    check(trained, model, operands(), 1e-2 if half else 1e-3)


def test_mixed_precision_keeps_a_finite_mask_finite():
    model = spelled_out("-1e9", "safe = Identity(p)")
    (result,) = harness.run(with_half_products(normalize(model)), operands())
    harness.assert_close(result, harness.run(model, operands())[0], 1e-2)
