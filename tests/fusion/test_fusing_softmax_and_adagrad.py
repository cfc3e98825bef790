import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import arctune
from support.fusion import (
    assert_close,
    op_types,
    optimized,
    ours,
    parse,
    reasons,
    run,
    run_kernels,
)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def softmax(shape, body="y = Softmax(x)", kind="float", opset=18):
    dims = ", ".join(map(str, shape))
    return parse(f"g({kind}[{dims}] x) => ({kind}[{dims}] y) {{ {body} }}", opset)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "reason"),
    [
        (["n", 1000], -1, np.float32, None),
        (["n", 999], -1, np.float32, "no faster on float32 rows of 999"),
        (["n", "w"], -1, np.float32, "dynamic"),
        (["n", 10, 1, 1], 1, np.float32, "no faster"),
        (["n", 5, "h", "w"], 1, np.float32, None),
        (["n", 10], -1, np.float16, None),
        (["n", 10], -1, np.float64, None),
    ],
)
def test_softmax_where_it_is_faster(shape, axis, dtype, reason):
    kind = {np.float32: "float", np.float16: "float16", np.float64: "double"}[dtype]
    model = softmax(shape, f"y = Softmax<axis = {axis}>(x)", kind)
    feeds = {"x": 8 * normal(*(n if isinstance(n, int) else 3 for n in shape), dtype=dtype)}
    tolerance = 8 * np.finfo(dtype).eps
    result = optimized(model, feeds, tolerance=tolerance)
    assert (not result.fused and reason in reasons(result)) if reason else result.fused
    assert optimized(model, feeds, tolerance=tolerance, softmax="always").fused
    assert not optimized(model, softmax="never").fused


@pytest.mark.parametrize("opset", [7, 11, 13, 22])
@pytest.mark.parametrize("body", ["y = Softmax(x)", "y = Softmax<axis = 2>(x)"])
def test_old_softmax_flattens(opset, body):
    model = softmax(["n", 3, 4, 5], body, opset=opset)
    assert optimized(model, {"x": 4 * normal(2, 3, 4, 5)}, softmax="always").fused


def test_attention_is_left_to_the_runtime():
    model = softmax([2048, 2048], "p = Softmax(x) q = Identity(p) y = MatMul(q, x)")
    result = optimized(model)
    assert not result.fused
    assert "attention" in reasons(result)


def test_old_attention_is_neither_converted_for_a_softmax_nor_flattened():
    body = """s = Shape(x) r = Reshape(x, s) p = Softmax<axis = 2>(r) z = MatMul(p, x)
        y = Softmax<axis = 2>(z)"""
    model = softmax(["n", 6, 6], body, "double", opset=11)
    assert "not worth a newer opset" in reasons(optimized(model))
    result = optimized(model, {"x": normal(2, 6, 6, dtype=np.float64)}, softmax="always")
    assert "Flatten" not in op_types(result.model)
    assert result.notes == ["The opset went from 11 to 18, which portable bodies need."]


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("e = Exp(x) t = ReduceSum(e, a) y = Div(e, t)", True),
        ("t = ReduceLogSumExp(x, a) d = Sub(x, t) y = Exp(d)", True),
        (
            """k = ReduceMax(x, a) d = Sub(x, k) e = Exp(d) t = ReduceSum(e, a)
            r = Reciprocal(t) y = Mul(r, e)""",
            True,
        ),
        ("e = Exp(x) t = ReduceSum<keepdims = 0>(e, a) y = Div(e, t)", False),
        ("e = Exp(x) t = ReduceSum(e, a) y = Div(x, t)", False),
        ("e = Exp(x) t = ReduceSum(e, a) u = Add(t, tiny) y = Div(e, u)", False),
        ("e = Exp(x) t = ReduceSum(e, a) p = Div(e, t) y = Add(p, e)", False),
    ],
)
def test_spelled_out_softmax(body, fused):
    constants = "a = Constant<value_ints = [1]>() tiny = Constant<value_float = 1e-12>()"
    result = optimized(softmax([6, 6], f"{constants} {body}"), {"x": 4 * normal(6, 6)})
    assert bool(result.fused) == fused


def adagrad(body, kind="float", grad="3, 4", inputs=""):
    return parse(f"""g({kind}[3, 4] p, {kind}[{grad}] g, {kind}[3, 4] h, {kind} lr{inputs})
        => ({kind}[3, 4] p2, {kind}[3, 4] h2)
        <{kind} eps = {{1}}, {kind} two = {{2}}, {kind} minus = {{-3}}> {{ {body} }}""")


STATE = {
    "p": normal(3, 4),
    "g": normal(3, 4, seed=1),
    "h": normal(3, 4, seed=2) ** 2,
    "lr": np.array(0.3, np.float32),
}
MOMENT = "q = Mul(g, g) h2 = Add(h, q)"
ROOT = "r = Sqrt(h2) d = Add(r, eps)"
STEP = "u = Mul(lr, g) v = Div(u, d) p2 = Sub(p, v)"


@pytest.mark.parametrize(
    "body",
    [
        f"{MOMENT} {ROOT} {STEP}",
        f"q = Pow(g, two) h2 = Add(q, h) r = Sqrt(h2) d = Add(eps, r) {STEP}",
        f"{MOMENT} d = Sqrt(h2) {STEP}",
        f"{MOMENT} {ROOT} u = Div(g, d) v = Mul(u, minus) p2 = Add(v, p)",
        f"{MOMENT} {ROOT} u = Div(lr, d) v = Mul(g, u) w = Neg(v) p2 = Add(p, w)",
        f"{MOMENT} {ROOT} u = Reciprocal(d) v = Mul(u, g) w = Div(v, lr) p2 = Sub(p, w)",
        f"""c = Mul(g, lr) k = Mul(c, c) q = Mul(k, eps) h2 = Add(h, q) {ROOT}
        v = Div(c, d) p2 = Sub(p, v)""",
    ],
)
def test_adagrad_arithmetic(body):
    result = optimized(adagrad(body), STATE)
    assert [node.op_type for node in ours(result.model)] == ["Adagrad"]
    assert "Sqrt" not in op_types(result.model)


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (f"{MOMENT} s = Add(h2, eps) d = Sqrt(s) {STEP}", {}, "under the root"),
        (f"{MOMENT} r = Sqrt(h2) d = Add(r, lr) {STEP}", {}, "not a constant"),
        (f"{MOMENT} {ROOT} {STEP}", {"inputs": ", float eps"}, "not a constant"),
        (f"{MOMENT} {ROOT} {STEP}", {"grad": "4"}, "differ in shape"),
        (f"{MOMENT} {ROOT} {STEP}", {"kind": "float16"}, "not float32"),
        (f"{MOMENT} {ROOT} v = Div(g, d) w = Add(p, h2) p2 = Sub(w, v)", {}, "new moment"),
        (f"k = Mul(g, g) q = Mul(k, two) h2 = Add(h, q) {ROOT} {STEP}", {}, ""),  # RMSprop's
        (f"{MOMENT} {ROOT} v = Div(h, d) p2 = Sub(p, v)", {}, ""),
        (f"{MOMENT} {ROOT} v = Div(g, d) p2 = Sub(v, p)", {}, ""),
        (f"{MOMENT} {ROOT} u = Div(g, d) v = Mul(u, h) p2 = Sub(p, v)", {}, ""),
    ],
)
def test_other_arithmetic_is_left(body, options, reason):
    result = optimized(adagrad(body, **options))
    assert not result.fused
    assert reason in reasons(result)


def test_new_moment_read_before_the_step():
    body = f"{MOMENT} early = Neg(h2) {ROOT} u = Div(g, d) late = Sub(p, u) p2 = Add(late, early)"
    assert optimized(adagrad(body), STATE).fused


@pytest.mark.parametrize(
    "attributes", ["", "<decay_factor = 0.2, norm_coefficient = 0.1, epsilon = 0.01>"]
)
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_preview_adagrad_runs_afterwards(attributes, kind, dtype, device):
    model = parse(
        f"""g(float r, int64 t, {kind}[n, 4] a, {kind} b, {kind}[n, 4] da, {kind} db,
        {kind}[4] ha, {kind} hb) => ({kind}[n, 4] a2, {kind} b2, {kind}[n, 4] ha2, {kind} hb2) {{
        a2, b2, ha2, hb2 = ai.onnx.preview.training.Adagrad{attributes}(r, t, a, b, da, db, ha, hb)
        }}""",
        imports=', "ai.onnx.preview.training": 1',
    )
    shapes = {"a": (3, 4), "b": (), "da": (3, 4), "db": (), "ha": (4,), "hb": ()}
    feeds = {name: normal(*s, dtype=dtype, seed=i) for i, (name, s) in enumerate(shapes.items())}
    feeds |= {"r": np.array(0.3, np.float32), "t": np.array(5)}
    feeds |= {name: np.asarray(feeds[name] ** 2) for name in ("ha", "hb")}
    expected = [np.asarray(x) for x in ReferenceEvaluator(model).run(None, feeds)]
    result = arctune.optimize(model).model
    assert len(ours(result)) == 2
    assert "ai.onnx.preview.training" not in {entry.domain for entry in result.opset_import}
    assert_close(run_kernels(result, feeds, device), expected, 1e-6)
    assert_close(run(result, feeds), expected, 1e-6)
