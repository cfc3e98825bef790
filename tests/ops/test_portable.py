"""make_portable as a pass over models. The bodies' values are tested with the other back ends."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import arctune
from arctune import make_portable, runtime
from arctune.ops import reference
from support import cases, every_op
from support.backends import FLOATS, model_of, parse_model, run_session
from support.cases import KERNELS, generator
from support.compare import assert_outputs

X = generator().normal(size=(3, 4))


def runs(model, feeds):
    """The outputs of the checked portable model, without the library and with it."""
    portable = make_portable(model)
    onnx.checker.check_model(portable, full_check=True)
    assert make_portable(portable) == portable
    for kernels in (False, True):
        yield run_session(runtime.create_session(portable, kernels=kernels, threads=1), feeds)


def test_every_type_and_variant_in_one_model():
    made = [make(generator(), (5, 4), dtype) for make in KERNELS.values() for dtype in FLOATS]
    # One body cannot serve AdamW both with master weights and without.
    made = [case for case in made if not case.attrs.get("master_weights")]
    made.append(cases.Case("ShuffleBatch", [np.arange(5)], {"startup_seed": 9}))
    graphs = [
        onnx.compose.add_prefix_graph(c.model(True).graph, f"{i}.") for i, c in enumerate(made)
    ]
    model = model_of(
        *([x for g in graphs for x in getattr(g, f)] for f in ("node", "input", "output"))
    )
    feeds = {f"{i}.{name}": x for i, case in enumerate(made) for name, x in case.feeds.items()}
    for results in runs(model, feeds):
        for case in made:
            assert_outputs(case, [results.pop(0) for _ in range(case.outputs)])


@pytest.mark.parametrize("version", [11, 17, 18, 21, 22, 23])
def test_opsets(version):
    model, feeds = every_op.model(), every_op.feeds(3)
    model.opset_import[0].version, model.ir_version = version, 7 if version < 18 else 10
    for results in runs(model, feeds):
        every_op.assert_results(results, feeds)


def test_old_nodes_and_functions_keep_their_meaning():
    text = """g (double[3, 4] x) => (double[3] y) {
        p = ai.arctune.Softmax<axis = 0>(x)
        y = local.RowSums(p) }
    <domain: "local", opset_import: ["": 11]>
    RowSums (a) => (b) { b = ReduceSum<axes = [1], keepdims = 0>(a) }"""
    for (y,) in runs(parse_model(text, version=11), {"x": X}):
        np.testing.assert_allclose(y, reference.softmax(X, axis=0).sum(1), rtol=1e-12)


@pytest.mark.parametrize("version", [16, 18])
def test_nodes_in_subgraphs(version):
    text = """g (double[3, 4] x, bool flag, int64 count) => (double[3, 4] y) {
        y = If(flag) <
            then_branch = a () => (double[3, 4] looped) {
                looped = Loop(count, flag, x) <
                    body = b (int64 i, bool go, double[3, 4] z) => (bool on, double[3, 4] p) {
                        on = Identity(go)
                        p = ai.arctune.Softmax(z) }> },
            else_branch = c () => (double[3, 4] q) { q = ai.arctune.Softmax<axis = 0>(x) }> }"""
    twice, down = reference.softmax(reference.softmax(X)), reference.softmax(X, axis=0)
    for flag, expected in [(True, twice), (False, down)]:
        feeds = {"x": X, "flag": np.array(flag), "count": np.array(2)}
        for (y,) in runs(parse_model(text, version), feeds):
            np.testing.assert_allclose(y, expected, rtol=1e-12)


def test_nodes_in_functions_called_with_different_types():
    text = """g (double[3, 4] x, float[3, 4] w, int64[3] label) => (double[3] a, float[3] b) {
        a = local.Outer<s = 2.0>(x, label)
        negated = local.Other(w)
        b = local.Outer<s = 3.0>(negated, label) }
    <domain: "local", opset_import: ["local": 1]>
    Outer <s> (v, l) => (r) { r = local.Inner<t: float = @s>(v, l) }
    <domain: "local", opset_import: ["ai.arctune": 1]>
    Inner <t> (v, l) => (r) {
        r = ai.arctune.MarginCrossEntropy<margin2 = 0.0, scale: float = @t>(v, l) }
    <domain: "local", opset_import: ["": 18]>
    Other (v) => (r) { r = Neg(v) }"""
    model, label = parse_model(text), np.array([0, 3, 1])
    del model.opset_import[1]
    assert {f.name for f in make_portable(model).functions} == {"Other", "MarginCrossEntropy"}
    for a, b in runs(model, {"x": X, "w": X.astype(np.float32), "label": label}):
        for actual, x, scale, rtol in [(a, X, 2, 1e-12), (b, -X, 3, 1e-4)]:
            expected, _ = reference.margin_cross_entropy(x, label, margin2=0, scale=scale)
            np.testing.assert_allclose(actual, expected, rtol=rtol)


def test_float64_reaches_a_node_through_another_ones_loss():
    text = """g (double[3, 4] x, int64[3] label) => (float[3] y) {
        p = ai.arctune.Softmax(x)
        loss = ai.arctune.CrossEntropy(p, label)
        q = ai.arctune.Softmax(loss)
        y = Cast<to = 1>(q) }"""
    nodes = make_portable(parse_model(text)).graph.node[:3]
    assert {helper.get_node_attr_value(node, "accumulator") for node in nodes} == {
        TensorProto.DOUBLE
    }


@pytest.mark.parametrize("kernel", KERNELS)
def test_inputs_may_be_initializers(kernel):
    """The runtime then folds parts of the body as it loads it, in branches not taken too."""
    case = KERNELS[kernel](generator(), (260, 5), np.float32)
    model = case.model(static=True)
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in case.feeds.items())
    del model.graph.input[:]
    for results in runs(model, {}):
        assert_outputs(case, results)


def test_argument_and_metadata_are_left_alone(tmp_path):
    model = every_op.model()
    model.opset_import[0].version = 17
    helper.set_model_props(model, {"classes": '["é"]'})
    before = model.SerializeToString()
    portable = make_portable(model)
    assert model.SerializeToString() == before
    assert portable.metadata_props == model.metadata_props
    assert [function.name for function in portable.functions] == every_op.OPS
    onnx.save(model, tmp_path / "model.onnx")
    assert make_portable(tmp_path / "model.onnx") == portable


def test_model_without_our_nodes_is_unchanged():
    model = parse_model("g (float[2] x) => (float[2] y) { y = Softmax(x) }", version=11)
    assert make_portable(model) == model


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = ai.arctune.Sofmax(x)", "no op 'Sofmax'"),
        ("y = ai.arctune.Softmax(x, x)", "at most 1 inputs"),
        ("y = ai.arctune.SoftmaxGrad(x)", "SoftmaxGrad: dY"),
        ("y = ai.arctune.Softmax<axis = 1.5>(x)", "axis: expected a 64-bit integer, got 1.5"),
        ("y = ai.arctune.MarginCrossEntropy<nranks = 2>(x, x)", "no portable body"),
        ("y, m, w = ai.arctune.Adagrad(x, x, x, x)", "MasterParam"),
        ("h = local.Unknown(x)  y = ai.arctune.Softmax(h)", "whether 'h' is float64"),
    ],
)
def test_bad_nodes(node, message):
    with pytest.raises(arctune.InputError, match=message):
        make_portable(parse_model(f"g (double[2] x) => (y) {{ {node} }}"))


def test_bad_models(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    for source in (tmp_path / "text.onnx", tmp_path / "absent.onnx"):
        with pytest.raises(arctune.InputError, match=source.name):
            make_portable(source)
    model = every_op.model()
    model.opset_import[1].version = 2
    with pytest.raises(arctune.InputError, match="version 2"):
        make_portable(model)


@pytest.mark.parametrize("kernel", KERNELS)
def test_bodies_load_without_warnings(kernel, capfd):
    model = make_portable(KERNELS[kernel](generator(), (3, 5), np.float32).model())
    runtime.create_session(model, kernels=False, threads=1)
    assert capfd.readouterr().err == ""


def test_newest_opset_that_the_runtime_takes():
    model, feeds = every_op.model(), every_op.feeds(3, rows=300)
    plain = parse_model("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    for version in range(onnx.defs.onnx_opset_version(), 22, -1):
        plain.opset_import[0].version = model.opset_import[0].version = version
        with contextlib.suppress(Exception):
            runtime.create_session(plain, kernels=False)
            break
    for results in runs(model, feeds):
        every_op.assert_results(results, feeds)


def test_bodies_run_on_each_device(device):
    session = runtime.create_session(make_portable(every_op.model()), device, kernels=False)
    feeds = every_op.feeds(4, rows=300)
    every_op.assert_results(session.run(None, feeds), feeds)
