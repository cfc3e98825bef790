"""Building graphs with onnx.helper and with onnxscript."""

import inspect
import re

import numpy as np
import pytest
from onnx import helper
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

import arctune
from arctune import ops, runtime
from arctune.ops import reference
from arctune.ops.description import SHARDING
from arctune.ops.table import OPS
from arctune.script import ops as fused
from support.cases import generator

BETAS = {"beta1": 0.5, "beta2": 0.75}


def attributes(node):
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


@pytest.mark.parametrize("op_type", [k for k, op in OPS.items() if op.builder and not op.variadic])
def test_builder_and_reference_follow_the_signature(op_type):
    signature, name = OPS[op_type], re.sub(r"(?<=.)([A-Z][a-z])", r"_\1", op_type).lower()
    builder = getattr(ops, name)
    parameters = inspect.signature(builder).parameters
    by_letters = {key.replace("_", ""): key for key in parameters}
    tensors = {by_letters[t.lower()]: t for t in (*signature.inputs, *signature.outputs)}
    defaults = {key: value for key, value in signature.defaults.items() if key in parameters}
    assert set(signature.attributes) - set(defaults) <= set(SHARDING)
    for function in (builder, getattr(reference, name)):
        assert {k: inspect.signature(function).parameters[k].default for k in defaults} == defaults

    given = {
        key: 1 - value if value in (0, 1) else value + index + 2
        for index, (key, value) in enumerate(defaults.items())
    }
    given |= {
        k: value
        for k, value in [("products", 16), ("k", 3), ("sub_centres", 2), *BETAS.items()]
        if k in given
    }
    node = builder(**tensors, **given, name="n")
    assert (node.op_type, node.domain, node.name) == (op_type, "ai.arctune", "n")
    assert (node.input, node.output) == ([*signature.inputs], [*signature.outputs])
    assert {key: attributes(node)[key] for key in given} == pytest.approx(given)


def test_the_builder_of_adamw_takes_groups():
    defaults = OPS["AdamW"].own_defaults
    for function in (ops.adamw, reference.adamw):
        parameters = inspect.signature(function).parameters
        assert all(parameters[k].default == v for k, v in defaults.items() if k in parameters)
    given = BETAS | {"epsilon": 0.25, "weight_decay": 2.0, "min_decay_rank": 2}
    node = ops.adamw("r", "s", "t", [[*"abcd"], [*"efgh"]], outputs=[[*"ACD"], [*"EGH"]], **given)
    assert ("".join(node.input), "".join(node.output)) == ("rstabcdefgh", "ACDEGH")
    assert attributes(node).items() >= (given | {"groups": 2, "master_weights": 0}).items()
    node = ops.adamw("r", "s", "t", [[*"abcde"]], outputs=[[*"ACDE"]])
    assert attributes(node).items() >= {"groups": 1, "master_weights": 1}.items()
    with pytest.raises(arctune.InputError, match="AdamW: expected groups of 4 inputs"):
        ops.adamw("r", "s", "t", [[*"abc"], [*"defgh"]], outputs=[[*"ACD"], [*"EGH"]])


def test_attributes_get_their_declared_types():
    node = ops.margin_cross_entropy_grad("x", "l", "d", dlogits="g", scale=30, detach_margin=True)
    values = attributes(node)
    assert (type(values["scale"]), type(values["detach_margin"])) == (float, int)
    assert values["plugin_namespace"] == b"ai.arctune"
    assert "plugin_outputs" not in values


def test_optional_tensors():
    outputs = {"param_out": "a", "moment_out": "b", "master_param_out": "c"}
    node = ops.adagrad("p", "g", "m", "lr", master_param="w", **outputs)
    assert list(node.input) == ["p", "g", "m", "lr", "", "w"]
    assert attributes(node)["plugin_outputs"] == 0b111
    assert list(ops.margin_cross_entropy("x", "l", loss="y").output) == ["y"]


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        (["x", "l"], {"margin": 0.5}, "unknown attribute 'margin'.*margin1"),
        (["x", "l"], {"scale": "64"}, "scale: expected a number, got '64'"),
        (["x", "l"], {"scale": 1e39}, "scale: expected a finite number"),
        (["x", "l"], {"ignore_index": 2**63}, "ignore_index: expected a 64-bit integer"),
        (["x"], {}, "Label: expected a tensor"),
        ("xl", {}, "expected a list of tensor names"),
    ],
)
def test_mistakes_are_reported_as_the_node_is_made(inputs, attrs, message):
    with pytest.raises(arctune.InputError, match=f"MarginCrossEntropy: {message}"):
        ops.make_node("MarginCrossEntropy", inputs, ["loss"], **attrs)


def test_onnxscript_graph_and_eager_mode():
    @script()
    def step(x: FLOAT[3, 4], label: INT64[3], dloss: FLOAT[3]) -> (FLOAT[3, 4], FLOAT[3]):
        grad, loss = fused.MarginCrossEntropyGrad(x, label, dloss, scale=8, detach_margin=True)
        new_x, _moment, _master = fused.Adagrad(x, grad, op.Abs(x), 0.5, None, x + x)
        return fused.Softmax(new_x, axis=0), loss

    x = generator().uniform(-0.9, 0.9, (3, 4)).astype(np.float32)
    feeds = {"x": x, "label": np.array([1, 0, 3]), "dloss": np.ones(3, np.float32)}
    grad, loss = reference.margin_cross_entropy_grad(*feeds.values(), scale=8, detach_margin=True)
    y = reference.softmax(reference.adagrad(x, grad, abs(x), 0.5, None, 2 * x)[0], axis=0)

    model = step.to_model_proto()
    for results in (
        runtime.create_session(model).run(None, feeds),
        runtime.create_session(arctune.make_portable(model), kernels=False).run(None, feeds),
        step(*feeds.values()),
    ):
        np.testing.assert_allclose(results[0], y, rtol=1e-4)
        np.testing.assert_allclose(results[1], loss, rtol=1e-4)


def test_onnxscript_knows_every_op():
    for op_type, signature in OPS.items():
        names = [name for name, x in signature.inputs.items() if not x.grouped]
        names += ["Groups"] * signature.variadic
        assert [x.name for x in getattr(fused, op_type).op_schema.inputs] == names
    with pytest.raises(AttributeError, match="no op 'Relu'"):
        fused.Relu(0)


@pytest.mark.parametrize("op_type", OPS)
def test_every_op_has_a_reference(op_type):
    assert op_type.lower() in {name.replace("_", "") for name in ops.reference.__all__}
