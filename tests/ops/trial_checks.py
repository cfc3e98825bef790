"""Every adapter, on ops that none of them has heard of. test_trial_ops.py runs this file."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxscript import FLOAT, script
from onnxscript import opset18 as standard

import arctune
from arctune import InputError, ops, runtime
from arctune.ops.shapes import output_types
from arctune.ops.table import OPS
from arctune.script import ops as fused
from native.trial.trial_ops import DESCEND, POWERS, powers_reference
from support.backends import model_of, parse_model
from trt.conftest import adapter, builder, plugin_library, trt, use_adapter  # noqa: F401
from trt.networks import build

OPS.clear()
OPS.update(Powers=POWERS, Descend=DESCEND)

RNG = np.random.default_rng(0)
X, W = RNG.uniform(0.5, 1, 3).astype("f4"), RNG.uniform(0.5, 1, (5, 2)).astype("f4")
POWERS_TEXT = "g (float[n] X, float[m, 2] W) => (Y) {Y = ai.arctune.Powers<k = 4>(X, W)}"
INFERS_GROUPS = int(runtime.import_onnxruntime().__version__.split(".")[1]) >= 28
MIXED = [((2, 3), "f4"), ((4,), "f8"), ((), "f4"), ((0, 2), "f4")]
MANY = [((number % 3 + 1,), "f4") for number in range(40)]  # more tensors than a mask has bits


class Step:
    """A node of Descend, with a group for each shape and type."""

    def __init__(self, layouts, counted, prefix=""):
        self.feeds, self.expected = {"rate": np.array(0.5, "f4")}, {}
        for number, (shape, dtype) in enumerate(layouts):
            param, grad = (np.asarray(RNG.normal(size=shape), dtype) for _ in range(2))
            self.feeds |= {f"{prefix}p{number}": param, f"{prefix}g{number}": grad}
            self.expected[f"{prefix}p{number}.next"] = np.asarray(param - 0.5 * grad, dtype)
            if counted:
                self.feeds[f"{prefix}s{number}"] = np.array([number])
                self.expected[f"{prefix}s{number}.next"] = np.array([number + 1])
        self.node = ops.make_node("Descend", [*self.feeds], [*self.expected], counted=counted)

    def model(self):
        return model_of([self.node], declared(self.feeds), declared(self.expected))

    def check(self, results):
        for result, wanted in zip(results, self.expected.values(), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-6, strict=True)


def declared(arrays):
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]


def sessions(model):
    """On the kernels, on the bodies, and on the kernels of a portable model."""
    portable = arctune.make_portable(model)
    opened = partial(runtime.create_session, threads=1)
    return opened(model), opened(portable, kernels=False), opened(portable)


def test_dimensions_in_a_call():
    for attributes in ({}, {"k": 4}):
        expected = powers_reference(X, W, **attributes).astype("f4")
        y = arctune.call("Powers", X, W, **attributes)
        np.testing.assert_allclose(y, expected, rtol=1e-6, strict=True)
    with pytest.raises(InputError, match="Powers: k: expected a value of at least 1, got 0"):
        arctune.call("Powers", X, W, k=0)
    with pytest.raises(InputError, match=r"Y: expected shape \[3, 5, 2\], got \[3, 5, 4\]"):
        arctune.call("Powers", X, W, out=y)


def test_dimensions_in_sessions_and_graphs():
    model = parse_model(POWERS_TEXT)
    opened = sessions(model)
    assert opened[0].get_outputs()[0].shape == ["n", "m", 4]
    for session in opened:
        (y,) = session.run(None, {"X": X, "W": W})
        np.testing.assert_allclose(y, powers_reference(X, W, k=4), rtol=1e-5)
    inputs = [(TensorProto.FLOAT, ["n"]), (TensorProto.FLOAT, ["m", 2])]
    assert output_types(model.graph.node[0], inputs) == [(TensorProto.FLOAT, ["n", "m", 4])]


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("layouts", [MIXED, MIXED[:1], MANY], ids=["mixed", "one", "many"])
def test_groups_everywhere(layouts, counted):
    step = Step(layouts, counted)
    results = arctune.call("Descend", 0.5, *[*step.feeds.values()][1:], counted=counted)
    step.check(results if isinstance(results, tuple) else [results])
    for session in sessions(step.model()):
        step.check(session.run(None, step.feeds))
    onnx.checker.check_model(arctune.make_portable(step.model()), full_check=True)

    def types(arrays):
        return [(helper.np_dtype_to_tensor_dtype(x.dtype), [*x.shape]) for x in arrays.values()]

    assert output_types(step.node, types(step.feeds)) == types(step.expected)


def test_groups_update_in_place():
    step = Step(MIXED[:3], counted=True)
    names = [name.removesuffix(".next") for name in step.expected]
    copies = {name: x.copy() for name, x in step.feeds.items()}
    state = [copies[name] for name in names]
    arctune.call("Descend", *copies.values(), out=state, counted=True)
    step.check(state)
    swapped = [state[0], state[3], state[2], np.zeros(1, "i8"), *state[4:]]
    with pytest.raises(InputError, match=r"StepsOut_0: .* of Steps_0, got .* overlaps Steps_1"):
        arctune.call("Descend", *copies.values(), out=swapped, counted=True)

    session = runtime.create_session(step.model())
    binding, wrap = session.io_binding(), runtime.import_onnxruntime().OrtValue.ortvalue_from_numpy
    values = {name: wrap(x) for name, x in step.feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_ortvalue_output(f"{name}.next", values[name])
    session.run_with_iobinding(binding)
    step.check([values[name].numpy() for name in names])


def test_the_runtime_learns_the_types_of_groups():
    step = Step(MIXED[:2], counted=True)
    model = step.model()
    if INFERS_GROUPS:
        for output in model.graph.output:
            output.ClearField("type")
    session = runtime.create_session(model)
    assert [output.shape for output in session.get_outputs()] == [[2, 3], [1], [4], [1]]
    step.check(session.run(None, step.feeds))


def test_portable_nodes_with_different_numbers_of_groups():
    first, second = Step(MIXED, True, "a"), Step(MIXED[:2], True, "b")
    feeds, outputs = first.feeds | second.feeds, declared(first.expected | second.expected)
    model = model_of([first.node, second.node], declared(feeds), outputs)
    portable = arctune.make_portable(model)
    assert len(portable.graph.node) == 3 and arctune.make_portable(portable) == portable
    for session in sessions(model):
        results = session.run(None, feeds)
        first.check(results[:8])
        second.check(results[8:])
    model.graph.node[1].CopyFrom(Step(MIXED, False, "b").node)
    with pytest.raises(InputError, match="Descend: the nodes' groups hold different tensors"):
        arctune.make_portable(model)


def test_bad_groups_are_refused():
    for inputs, attributes, message in [
        ([X, X, X], {}, "Grad_1: expected a tensor, got none"),
        ([X, X, X, X], {"groups": 1}, r"expected at most 3 inputs \(groups is 1\), got 5"),
        ([X, X], {"groups": 10**9}, "groups: expected a value of at least 1 and at most 4096"),
        ([X, X, X, X.astype("f8")], {}, "Grad_1: expected float32, got float64"),
        ([X, X, X, W], {}, "Grad_1: expected the shape of Param_1"),
    ]:
        with pytest.raises(InputError, match=f"Descend: {message}"):
            arctune.call("Descend", 0.5, *inputs, **attributes)

    step = Step(MIXED[:2], counted=False)
    model = step.model()
    del model.graph.node[0].output[-1], model.graph.output[-1]
    with pytest.raises(Exception, match="Descend: outputs: expected 2, as groups is 2, got 1"):
        runtime.create_session(model)
    model = step.model()
    model.graph.output[1].type.tensor_type.elem_type = TensorProto.FLOAT16
    with pytest.raises(Exception, match=r"ParamOut_1: expected float64|tensor\(float16\)"):
        runtime.create_session(model).run(None, step.feeds)


def test_validate():
    for model in (parse_model(POWERS_TEXT), Step(MIXED[:3], counted=True).model()):
        result = arctune.validate(model, backends=["portable", "cpu"])
        assert result.ok, result


def test_onnxscript():
    @script()
    def step(x: FLOAT[3], w: FLOAT[5, 2]) -> (FLOAT[3], FLOAT[5, 2], FLOAT[3, 5, 3]):
        new_x, new_w = fused.Descend(0.5, x, x, w, standard.Neg(w), groups=2)
        return new_x, new_w, fused.Powers(new_x, new_w, k=3)

    session = runtime.create_session(step.to_model_proto())
    for results in (step(X, W), session.run(None, {"x": X, "w": W})):
        np.testing.assert_allclose(results[2], powers_reference(X / 2, W * 1.5, k=3), rtol=1e-5)


def test_torch():
    torch = pytest.importorskip("torch")
    from arctune.torch import library

    x, w = torch.tensor(X), torch.tensor(W)
    np.testing.assert_allclose(
        library.apply("Powers", x, w, k=3), powers_reference(X, W, k=3), 1e-6
    )
    torch.library.opcheck(torch.ops.arctune.powers.default, (x, w, 3, 1))

    rate, params, steps = torch.tensor(0.5), [x.clone(), w.clone().T], [torch.tensor([7])]
    torch.library.opcheck(torch.ops.arctune.descend.default, (rate, params, [x, w.T], [], 0, 1))
    with pytest.raises(InputError, match="Steps: expected 2 tensors, got 1"):
        library.update("Descend", rate, params, [x, w.T], steps, outputs=1, counted=1)
    steps.append(torch.tensor([9]))
    library.update("Descend", rate, params, [x, w.T], steps, outputs=1, counted=1)
    torch.testing.assert_close(
        [params, torch.cat(steps)], [[x / 2, w.T / 2], torch.tensor([8, 10])]
    )


def test_tensorrt_dimensions(builder, adapter):  # noqa: F811
    shapes = {"X": ([1], [3], [8]), "W": [5, 2]}
    model = parse_model(POWERS_TEXT.replace("m, 2", "5, 2").replace("(Y)", "(float[n, 5, 4] Y)"))
    assert build(model, shapes)[1:] == (["Powers"], [((-1, 5, 4), "FLOAT")])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layouts", [MIXED[:1], MANY], ids=["one", "many"])
def test_tensorrt_groups(builder, adapter, layouts, in_place):  # noqa: F811
    step = Step(layouts, counted=True)
    names = {"float32": "FLOAT", "int64": "INT64"}
    expected = [(x.shape, names[x.dtype.name]) for x in step.expected.values()]
    assert build(step.model(), in_place=in_place)[1:] == (["Descend"], expected)
