"""Sorting and inlining keep what a model computes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser

from arctune import InputError
from arctune.graph import passes
from arctune.graph.nodes import all_nodes, set_nodes

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def model_of(body, functions=(), opset=18):
    text = f"""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        main (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ {body} }}"""
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    return parser.parse_model(text + "".join(header + function for function in functions))


def run(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]


BRANCH = """c = Constant <value = bool {1}> ()
    %s = If (c) <then_branch = a () => (float[2, 3, 4] p) { t = Neg(%s) p = Abs(t) },
                 else_branch = b () => (float[2, 3, 4] q) { q = Identity(%s) }>"""
TWO = "Two (a) => (b, c) { b = Neg(a) c = Exp(b) }"
CALLS = {
    "nested": (
        "t = local.Outer(x) y = local.Outer(t)",
        ["Outer (a) => (b) { t, u = local.Two(a) b = Add(t, u) }", TWO],
        lambda x: np.exp(x - np.exp(-x)) + x - np.exp(-x),
    ),
    "fewer outputs": ("y = local.Two(x)", [TWO], lambda x: -x),
    "skipped output": ('"", y = local.Two(x)', [TWO], lambda x: np.exp(-x)),
    "returned input": ("y = local.Same(x)", ["Same (a) => (a) { b = Neg(a) }"], lambda x: x),
    "default attribute": (
        "y = local.Leaky(x)",
        ["Leaky <s: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @s> (a) }"],
        lambda x: np.maximum(x, x / 2),
    ),
    "name of a later branch": (
        "u = local.F(x) " + BRANCH % ("y", "u", "u"),
        ["F (a) => (b) { t = Neg(a) b = Exp(t) }"],
        lambda x: np.exp(-x),
    ),
    "branch in a function": (
        "t = local.F(x) y = local.F(t)",
        ["F (a) => (r) { " + BRANCH % ("r", "a", "a") + " }"],
        np.abs,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_inlining(name):
    body, functions, expected = CALLS[name]
    model = model_of(body, functions)
    names = {name for node in model.graph.node for name in node.output if name}
    passes.inline(model)
    assert not model.functions
    assert not any(node.domain for node in all_nodes(model.graph.node))
    assert names <= {name for node in model.graph.node for name in node.output}
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(run(model), expected(X), rtol=1e-5, atol=1e-6)


def test_only_the_wanted_functions_are_inlined():
    model = model_of(*CALLS["nested"][:2])
    passes.inline(model, lambda function: function.name == "Outer")
    assert [function.name for function in model.functions] == ["Two"]
    assert [node.op_type for node in model.graph.node] == ["Two", "Add"] * 2


def test_a_body_of_another_opset_is_read_as_the_runtime_reads_it():
    model = model_of("y = local.F(x)", ["F (a) => (b) { b = Softmax <axis = 1> (a) }"], opset=11)
    expected = run(model)
    passes.inline(model)
    np.testing.assert_array_equal(run(model), expected)


def test_recursion_is_refused():
    with pytest.raises(InputError, match="cannot be inlined"):
        passes.inline(model_of("y = local.F(x)", ["F (a) => (b) { b = local.F(a) }"]))


def test_sorting_sees_what_branches_read():
    model = model_of("u = Exp(x) " + BRANCH % ("y", "u", "u"))
    branch = model.graph.node[2].attribute[0].g
    set_nodes(branch, reversed(branch.node))
    set_nodes(model.graph, reversed(model.graph.node))
    passes.sort(model.graph)
    passes.check_defined(model.graph)
    order = [node.op_type for node in all_nodes(model.graph.node)]
    assert order == ["Constant", "Exp", "If", "Neg", "Abs", "Identity"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = Neg(y) y = Neg(t)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = Neg(t)", "reads 't', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", "defines 'y' twice"),
        ("t = Neg(x)", "Nothing defines the output 'y'"),
    ],
)
def test_broken_graphs(body, message):
    graph = model_of(body).graph
    with pytest.raises(InputError, match=message):
        passes.sort(graph)
        passes.check_defined(graph)
