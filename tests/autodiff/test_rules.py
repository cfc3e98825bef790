"""Every rule against finite differences of the runtime's own forward op."""

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from arctune.autodiff.registry import RULES
from arctune.graph.inlining import EXPANDED
from autodiff import harness
from autodiff.cases import CASES

# Ops that are computed in float32 whatever their type, by the runtime or by their definition.
NARROW = {"Cast", "LayerNormalization", "GroupNormalization", "RMSNormalization", "Attention"}


def has_float64_kernel(case):
    try:
        harness.session(harness.case_model(case, np.float64, dynamic=False)[0])
    except (ort_state.NotImplemented, ort_state.InvalidGraph, ort_state.Fail):
        return False
    return case.op not in NARROW


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rule_matches_finite_differences(case):
    exact = has_float64_kernel(case)
    model, feeds = harness.case_model(case, np.float64 if exact else np.float32, dynamic=False)
    forward = harness.session(model)
    seeds = harness.seeds_for(forward.run(None, feeds))
    step = 2**-20 if exact else 2**-8
    expected = {x: harness.finite_differences(forward, feeds, seeds, x, step) for x in feeds}
    assert any(gradient.any() for gradient in expected.values())

    single = 1e-5 if exact else 1e-3
    variants = [(np.float32, False, "cpu", single), (np.float32, True, "cpu", single)]
    variants += [(np.float32, False, "cuda", single)]
    variants += [(np.float16, False, "cpu", 1e-2)] * (case.op != "Celu")  # Celu is float32 only.
    variants += [(np.float64, True, "cpu", 1e-7)] * exact
    for dtype, dynamic, tuned_for, tolerance in variants:
        model, feeds = harness.case_model(case, dtype, dynamic)
        backward = harness.backward_model(model, feeds, tuned_for)
        typed = seeds if case.op == "Cast" else [seed.astype(dtype) for seed in seeds]
        results = harness.run(backward, harness.with_seeds(feeds, typed))
        for name, result in zip(feeds, results, strict=True):
            what = f"{name} in {dtype.__name__}, dynamic={dynamic}, tuned for {tuned_for}"
            assert result.dtype == dtype, what
            harness.assert_close(result, expected[name], tolerance, what)
        if not dynamic:
            assert "Shape" not in {node.op_type for node in backward.graph.node}


def test_every_rule_has_a_case():
    standard = {op for op, entry in RULES.items() if "." not in op and entry.inputs != []}
    assert standard | set(EXPANDED) == {case.op for case in CASES}
