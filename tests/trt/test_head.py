"""The fused head's two ops, which take float32 only and have error bounds of their own."""

import pytest

import arctune
from support import cases, heads
from trt.life_cycle import Layer, assert_no_errors
from trt.networks import build, layouts
from trt.nodes import HEAD_MAKERS, make_case, profile_of

SHAPES = [(5, 33), (130, 1000), (64, 7)]


@pytest.mark.parametrize("kind", HEAD_MAKERS)
def test_it_builds(builder, adapter, kind):
    calls = [make_case(kind, shape) for shape in SHAPES]
    case = calls[0]
    for convert in (lambda model: model, arctune.make_portable):
        assert build(convert(case.model(static=True)))[1:] == ([case.op], layouts(case))
        assert build(convert(case.model()), profile_of(*calls))[1] == [case.op]
    assert build(case.model(static=True), in_place=True)[1] == [case.op]


@pytest.mark.parametrize("pair", ["library", "python to python"])
def test_build_serialise_and_recreate(drive, pair):
    layers = [
        Layer(kind, [make_case(kind, shape) for shape in SHAPES], in_place=True)
        for kind in HEAD_MAKERS
    ]
    results = drive(pair, layers)
    assert_no_errors(results)
    assert [result.aliases for result in results] == [[-1] * 4] * 2 + [[0, 1]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("pair", ["library", "cpp to python"])
@pytest.mark.parametrize("products", [heads.FLOAT16, heads.FLOAT32], ids=["float16", "float32"])
def test_enqueue_is_within_the_bounds(drive, pair, products):
    rng, attrs = cases.generator("head", products), {"products": products, "scale": 16.0}
    for sampled in (False, True):
        calls = [
            heads.head(rng, n, 128, classes, sampled=sampled, **attrs) for n, classes in SHAPES
        ]
        expectations = [heads.Expectation(case, products) for case in calls]
        updates = [expectation.update() for expectation in expectations]
        layers = [Layer("head", calls), Layer("update", updates), Layer("in place", updates, True)]
        results = drive(pair, layers, on_gpu=True)
        assert_no_errors(results)
        for position, expectation in enumerate(expectations):
            expectation.check_head(results[0].outputs[position])
            for result in results[1:]:
                expectation.check_update(updates[position], result.outputs[position])
