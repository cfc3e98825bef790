"""Building and running gradient graphs, and finite differences to hold them against."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from arctune import runtime
from arctune.autodiff import Builder, gradients, normalize
from autodiff.cases import Values


def session(model, device="cpu", **options):
    return runtime.create_session(model, device, threads=1, tf32=False, **options)


def run(model, feeds, device="cpu"):
    names = [value.name for value in model.graph.input]
    return session(model, device).run(None, {name: feeds[name] for name in names})


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def spaced(rng, shape, low, high):
    """Shuffled, evenly spaced values: no two tie, and none lies at a round number's kink."""
    count = math.prod(shape)
    steps = (rng.permutation(count) + rng.uniform(0.27, 0.33)) / count
    return (low + (high - low) * steps).reshape(shape)


def case_model(case, dtype, dynamic):
    """The case's model and its differentiable inputs, whose values are exact in float16."""
    rng = np.random.default_rng(0)
    names, feeds, inputs, constants = [], {}, [], []
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for position, spec in enumerate(case.inputs):
        name = "" if spec is None else f"x{position}"
        names.append(name)
        if isinstance(spec, np.ndarray):
            value = spec.astype(dtype) if spec.dtype == np.float64 else spec
            constants.append(numpy_helper.from_array(value, name))
        elif spec is not None:
            shift = 0.071 * position
            spec = spec if isinstance(spec, Values) else Values(spec, shift - 2, shift + 2)
            values = spaced(rng, spec.shape, spec.low, spec.high)
            feeds[name] = np.asarray(values, np.float16).astype(dtype)
            free = range(9) if case.free is None else case.free if position == 0 else ()
            shape = [None if dynamic and i in free else size for i, size in enumerate(spec.shape)]
            inputs.append(helper.make_tensor_value_info(name, element_type, shape))
    results = [f"y{position}" for position in range(case.outputs)]
    node = helper.make_node(case.op, names, results, **case.attrs)
    outputs = [
        onnx.ValueInfoProto(name=name) for name in results[: 1 if case.op == "TopK" else None]
    ]
    graph = helper.make_graph([node], "case", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", case.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def seeds_for(outputs):
    rng = np.random.default_rng(1)
    return [np.asarray(rng.normal(size=y.shape), np.float16).astype(y.dtype) for y in outputs]


def backward_model(model, wrt, device="cpu", **options):
    """The graph from a model's inputs and from seed0, seed1, ... to the gradients of `wrt`."""
    b = Builder()
    seeds = {}
    for position, y in enumerate(b.include(normalize(model))):
        seeds[y] = b.input(f"seed{position}", b.dtype(y), b.info(y).shape)
    found = gradients(b, seeds, list(wrt), device=device, **options)
    return b.to_model([b.op("Identity", found[name]) for name in wrt])


def with_seeds(feeds, seeds):
    return feeds | {f"seed{position}": seed for position, seed in enumerate(seeds)}


def objective(forward, feeds, seeds):
    outputs = forward.run(None, feeds)
    return sum(np.sum(y.astype(np.float64) * seed) for y, seed in zip(outputs, seeds, strict=True))


def finite_differences(forward, feeds, seeds, name, step):
    """The central difference of sum(outputs * seeds) along each element of one input."""
    result = np.zeros(feeds[name].shape)
    for index in np.ndindex(result.shape):
        ends = []
        for sign in (1, -1):
            moved = feeds[name].copy()
            moved[index] += sign * step
            ends.append(objective(forward, feeds | {name: moved}, seeds))
        result[index] = (ends[0] - ends[1]) / (2 * step)
    return result


def assert_close(actual, expected, tolerance, what=""):
    """Within `tolerance` of the largest expected magnitude, so that zeros cannot pass."""
    assert actual.shape == expected.shape, what
    bound = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=what)
