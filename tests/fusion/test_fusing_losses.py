"""Cross-entropies and margins in graphs written by hand: what is fused, and what must not be."""

import math

import numpy as np
import pytest

from support.fusion import (
    assert_close,
    margins,
    op_types,
    optimized,
    ours,
    parse,
    reasons,
    run,
    run_kernels,
)

CONSTANTS = """<int64[1] last = {1}, int64 classes = {7}, int64 first = {0}, int64 step = {1},
    float[2] off_on = {0, 1}, float one = {1}, float minus = {-1}, float zero = {0},
    float s = {16}, float m = {0.5}, float tiny = {1e-12}, int64 three = {3},
    float cos_m = {0.87758256}, float sin_m = {0.47942554}, int64[1] flat = {-1}>"""
COLUMN = "column = Unsqueeze(y, last)"
HOT = "hot = OneHot(y, classes, off_on)"
MASK = f"{COLUMN} all = Range(first, classes, step) mask = Equal(column, all)"
LOSS = 'loss = SoftmaxCrossEntropyLoss<reduction = "none">(z, y)'


def model_of(body, outputs="float[n] loss", inputs="", constants=""):
    text = CONSTANTS.replace(">", f", {constants}>") if constants else CONSTANTS
    return parse(f"g(float[n, 7] x, int64[n] y{inputs}) => ({outputs}) {text} {{ {body} }}")


def feeds(spread=1.0, labels=None, low=None):
    rng = np.random.default_rng(0)
    y = np.arange(21) % 7 if labels is None else np.array(labels, np.int64)
    x = rng.uniform(-spread if low is None else low, spread, (len(y), 7)).astype(np.float32)
    return {"x": x, "y": y}


def at_the_ends():
    """Targets at and next to ±1, each with a rival, so that the margin shows in the loss."""
    given = feeds()
    given["x"][:, 0], given["y"][:] = 0.9, 1
    given["x"][:4, 1] = 1, -1, 1 - 2**-24, -0.99
    return given


PICK = f"{COLUMN} p = GatherElements<axis = 1>(logs, column) q = Squeeze(p, last) loss = Neg(q)"
SUM = "p = Mul(logs, hot) q = ReduceSum<keepdims = 0>(p, last) loss = Neg(q)"
LOGS = {
    "log-softmax": "logs = LogSoftmax(x)",
    "log of softmax": "e = Softmax(x) logs = Log(e)",
    "log-sum-exp": "t = ReduceLogSumExp(x, last) logs = Sub(x, t)",
    "by hand": """k = ReduceMax(x, last) d = Sub(x, k) e = Exp(d) t = ReduceSum(e, last)
        u = Log(t) logs = Sub(d, u)""",
}
PICKS = {
    "gather": (PICK, [-1, -7, 3]),
    "gather-nd": (
        f"{COLUMN} q = GatherND<batch_dims = 1>(logs, column) loss = Mul(minus, q)",
        [-1, -7, 3],
    ),
    "one-hot": (f"{HOT} {SUM}", [-1, -100, 7, 3]),
    "mask": (f"{MASK} hot = Cast<to = 1>(mask) {SUM}", [-1, -100, 7, 3]),
}


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("logs", LOGS)
def test_log_and_gather(logs, pick):
    body, odd_labels = PICKS[pick]
    result = optimized(model_of(f"{LOGS[logs]} {body}"), feeds(9), feeds(9, odd_labels))
    assert margins(result.model) == (1, 0, 0, 1)
    assert not op_types(result.model) & {"LogSoftmax", "Softmax", "Log", "Exp", "OneHot"}


@pytest.mark.parametrize("hot", [HOT, f"{MASK} hot = Cast<to = 1>(mask)"])
def test_log_sum_minus_masked_target_has_a_loss_for_padding(hot):
    body = f"""{hot} t = ReduceLogSumExp<keepdims = 0>(x, last) p = Mul(x, hot)
        q = ReduceSum<keepdims = 0>(p, last) loss = Sub(t, q)"""
    assert "no label" in reasons(optimized(model_of(body), feeds(labels=[1, -100, 255])))


def test_log_sum_minus_gathered_target():
    body = f"""{COLUMN} t = ReduceLogSumExp<keepdims = 0>(x, last)
        p = GatherElements<axis = 1>(x, column) q = Squeeze(p, last) loss = Sub(t, q)"""
    assert optimized(model_of(body), feeds(3), feeds(labels=[-1, -7, 3])).fused


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_sum_over_everything_and_division_by_the_batch(reduction):
    body = f"""{HOT} logs = LogSoftmax(x) p = Mul(hot, logs) q = {reduction}<keepdims = 0>(p)
        shape = Shape(logs) rows = Gather(shape, first) n = Cast<to = 1>(rows) loss = Div(q, n)"""
    result = optimized(model_of(body, "float loss"), feeds(9), feeds(9, [2]))
    assert "LogSoftmax" not in op_types(result.model)


def test_labels_cleaned_before_the_gather():
    body = """logs = LogSoftmax(x) clean = Max(y, first) column = Unsqueeze(clean, last)
        p = GatherElements<axis = 1>(logs, column) loss = Squeeze(p, last)"""
    assert optimized(model_of(body), feeds(9, [-100, -1, 4])).fused


def test_a_graph_without_ignore_index_ignores_nothing():
    result = optimized(model_of(f"z = Identity(x) {LOSS}"), feeds(9))
    with pytest.raises(Exception, match="out of range"):
        run_kernels(result.model, feeds(9, [-100]))


def test_empty_batch():
    result = optimized(model_of(f"logs = LogSoftmax(x) {PICK}"))
    assert run_kernels(result.model, feeds(9, []))[0].shape == (0,)


@pytest.mark.parametrize(
    "body",
    [
        f"logs = Log(x) {PICK}",
        f"{COLUMN} p = GatherElements<axis = 1>(x, column) q = Log(p) loss = Squeeze(q, last)",
        f"e = Softmax(x) f = Add(e, tiny) logs = Log(f) {HOT} {SUM}",
        f"e = Softmax(x) f = Clip(e, tiny, one) logs = Log(f) {PICK}",
        'logs = Log(x) loss = NegativeLogLikelihoodLoss<reduction = "none">(logs, y)',
    ],
)
def test_probabilities(body):
    result = optimized(model_of(body), feeds(70, low=0.001))
    assert [node.op_type for node in ours(result.model)] == ["CrossEntropy"]


@pytest.mark.parametrize(("logs", "fused"), [("Log", True), ("LogSoftmax", False)])
def test_soft_labels(logs, fused):
    model = model_of(f"logs = {logs}(x) {SUM}", inputs=", float[n, 7] hot")
    result = optimized(model, feeds(low=0.01) | {"hot": feeds(2, low=0)["x"][::-1].copy()})
    assert bool(result.fused) == fused
    assert fused or "soft" in reasons(result)


def test_probabilities_that_are_an_output_too():
    model = model_of(f"e = Softmax(x) logs = Log(e) {PICK}", "float[n] loss, float[n, 7] e")
    assert [node.op_type for node in ours(optimized(model, feeds(9)).model)] == ["CrossEntropy"]


@pytest.mark.parametrize(
    "tail", [PICK, 'loss = NegativeLogLikelihoodLoss<reduction = "none">(logs, y)']
)
def test_label_smoothing_needs_all_the_logarithms(tail):
    body = f"""logs = LogSoftmax(x) {tail} mean = ReduceMean<keepdims = 0>(logs, last)
        smoothed = Sub(loss, mean)"""
    result = optimized(model_of(body, "float[n] smoothed"))
    assert not result.fused
    assert "shares 'logs' with ReduceMean" in reasons(result)


def test_softmax_along_the_rows_is_no_cross_entropy():
    assert not optimized(model_of(f"logs = LogSoftmax<axis = 0>(x) {PICK}")).fused


SEQUENCES = """g(float[b, t, 7] x, int32[b, t] y) => (float[b, {}] loss)
    <int64[1] last = {{2}}, int64[1] one = {{1}}, int64[1] end = {{1000000}}>
    {{ logs = LogSoftmax(x) {} column = Unsqueeze(z, last)
    p = GatherElements<axis = 2>(logs, column) loss = Squeeze(p, last) }}"""


def test_sequences():
    given = {"x": feeds(9)["x"].reshape(3, 7, 7), "y": feeds()["y"].reshape(3, 7).astype(np.int32)}
    assert optimized(parse(SEQUENCES.format("t", "z = Identity(y)")), given).fused
    result = optimized(parse(SEQUENCES.format("u", "z = Slice(y, one, end, one)")), given)
    assert not result.fused
    assert "fewer labels" in reasons(result)


@pytest.mark.parametrize(
    "body",
    [
        'loss = SoftmaxCrossEntropyLoss<reduction = "none", ignore_index = 2>(x, y)',
        """logs = LogSoftmax<axis = 1>(x) column = Unsqueeze(y, one)
        p = GatherElements<axis = 1>(logs, column) loss = Squeeze(p, one)""",
    ],
)
def test_classes_before_height_and_width(body):
    head = "g(float[n, 7, h, w] x, int64[n, h, w] y) => (float[n, h, w] loss)"
    rng = np.random.default_rng(0)
    given = {
        "x": rng.standard_normal((2, 7, 3, 4), np.float32),
        "y": rng.integers(7, size=(2, 3, 4)),
    }
    assert optimized(parse(f"{head} <int64[1] one = {{1}}> {{ {body} }}"), given).fused


def test_classes_that_were_last_are_not_transposed():
    model = parse("""g(float[b, t, 7] x, int64[b, t] y) => (float loss) {
        z = Transpose<perm = [0, 2, 1]>(x) loss = SoftmaxCrossEntropyLoss(z, y) }""")
    given = {"x": feeds(9)["x"].reshape(3, 7, 7), "y": feeds()["y"].reshape(3, 7)}
    assert "Transpose" not in op_types(optimized(model, given).model)


def test_float16_keeps_its_type_and_sums_in_float32():
    model = parse("""g(float16[n, 7] x, int64[n] y) => (float16 loss) {
        loss = SoftmaxCrossEntropyLoss(x, y) }""")
    given = feeds(9, np.arange(20_000) % 7)  # The sum of the losses is past 65,504.
    half = given | {"x": given["x"].astype(np.float16)}
    wide = half["x"].astype(np.float64)
    expected = np.mean(np.log(np.exp(wide).sum(1)) - wide[np.arange(len(wide)), given["y"]])
    assert_close(run_kernels(optimized(model).model, half), [np.float16(expected)], 1e-3)


def test_float64_keeps_a_scale_that_float32_cannot_hold():
    model = parse("""g(double[n, 7] x, int64[n] y) => (double loss) <double s = {3.3}> {
        z = Mul(x, s) loss = SoftmaxCrossEntropyLoss(z, y) }""")
    given = feeds(9) | {"x": feeds(9)["x"].astype(np.float64)}
    assert margins(optimized(model, given, tolerance=1e-12).model) == (1, 0, 0, 1)


def with_margin(moved, others="x", **options):
    body = f"{MASK} {moved} w = Where(mask, moved, {others}) z = Mul(s, w) {LOSS}"
    return model_of(body, **options)


ACOS = "a = Acos(c) b = Add(m, a) moved = Cos(b)"
ANGLE_SUM = """q = Mul(x, x) r = Sub(one, q) v = Clip(r, {}, one) sine = Sqrt(v)
    e = Mul(sine, sin_m) f = Mul(cos_m, x) moved = Sub(f, e)"""
ARCFACE = pytest.approx((1, 0.5, 0, 16), rel=1e-6, abs=0)


@pytest.mark.parametrize("bound", [1, 1 - 1e-7, 1 - 1e-4, 0.99])
def test_clamp_of_the_target(bound):
    constants = f"float low = {{{-bound}}}, float high = {{{bound}}}"
    model = with_margin(f"c = Clip(x, low, high) {ACOS}", constants=constants)
    result = optimized(model, at_the_ends(), feeds(1.5))
    assert margins(result.model) == ARCFACE
    assert ("Clip" in op_types(result.model)) == (bound < 1)


def test_clamp_of_all_cosines_stays_where_they_may_pass_it():
    result = optimized(with_margin(f"c = Clip(x, minus, one) {ACOS}", "c"), feeds(1.5))
    assert margins(result.model) == ARCFACE


def test_clamp_of_the_other_classes_only():
    moved = f"c = Identity(x) {ACOS} d = Clip(x, minus, one)"
    given = feeds(1.5)
    given["x"][np.arange(21), given["y"]] = 0.3
    assert margins(optimized(with_margin(moved, "d"), given).model) == (1, 0, 0, 16)


def test_angle_sum_states_its_assumption():
    result = optimized(with_margin(ANGLE_SUM.format("tiny")), at_the_ends())
    assert margins(result.model) == ARCFACE
    assert "'x' is taken to hold cosines" in result.fused[0].detail


def test_angle_sum_of_what_may_be_no_cosines():
    model = with_margin(ANGLE_SUM.format("zero"))
    model.graph.input[0].name = "raw"
    model.graph.node.insert(0, parse("g(float x) => (float y) { x = Softplus(raw) }").graph.node[0])
    result = optimized(model, {"raw": feeds(9)["x"], "y": feeds()["y"]})
    assert margins(result.model) == (1, 0, 0, 16)
    assert "on the targets alone" in result.fused[0].detail


@pytest.mark.parametrize(
    ("moved", "words"),
    [
        ("moved = Tanh(x)", "Tanh"),
        ("k = Equal(x, m) d = Sub(x, m) moved = Where(k, x, d)", "changes formula"),
        ("k = Equal(column, three) d = Sub(x, m) moved = Where(k, x, d)", "tests a label"),
        ("k = Less(all, three) d = Sub(x, m) moved = Where(k, x, d)", "tests a label"),
        ("k = Gather(by_class, column) moved = Sub(x, k)", "'by_class'"),
        ("k = Size(x) d = Cast<to = 1>(k) e = Div(one, d) moved = Sub(x, e)", "dynamic size"),
    ],
)
def test_near_misses_keep_their_margin(moved, words):
    model = with_margin(moved, constants="float[7] by_class = {1, 1, 1, 0.5, 1, 1, 1}")
    result = optimized(model, at_the_ends(), feeds())
    assert margins(result.model) == (1, 0, 0, 16)
    assert words in reasons(result)


@pytest.mark.parametrize(
    "moved",
    [
        ANGLE_SUM.format("small"),
        ANGLE_SUM.format("zero").replace("cos_m", "m"),
        "q = Mul(x, x) r = Add(q, q) moved = Sub(r, one)",
        "q = Sub(x, m) r = Max(q, minus, x) moved = Clip(r, , m)",
    ],
)
def test_other_margins_are_applied_to_the_targets_alone(moved):
    model = with_margin(moved, constants="float small = {1e-6}")
    result = optimized(model, at_the_ends(), feeds(3))
    assert margins(result.model) == (1, 0, 0, 16)
    assert "on the targets alone" in result.fused[0].detail
    assert not any(
        "x" in node.input[:1] for node in result.model.graph.node if node.op_type == "Mul"
    )


BUMPS = {
    "tent": "d = Abs(off) e = Div(d, width) f = Sub(one, e) bump = Relu(f)",
    "bell": "d = Div(off, width) e = Mul(d, d) f = Neg(e) bump = Exp(f)",
}


@pytest.mark.parametrize("bump", BUMPS.values(), ids=BUMPS)
@pytest.mark.parametrize("weight", ["hot", "one"])
@pytest.mark.parametrize("centre", [0.3003, -41.5])
def test_a_difference_on_a_narrow_interval(bump, weight, centre):
    body = f"""{HOT} off = Sub(x, centre) {bump} extra = Mul(bump, {weight})
        margin = Mul(hot, m) moved = Sub(x, margin) z = Add(moved, extra) {LOSS}"""
    given = feeds()
    given["x"][:, 0] = centre
    model = model_of(body, constants=f"float centre = {{{centre}}}, float width = {{1e-5}}")
    assert optimized(model, given).fused


@pytest.mark.parametrize("clamp", ["Min(y, top)", "Clip(y, first, top)"])
def test_a_fixed_ceiling_on_the_labels_of_dynamic_classes(clamp):
    model = parse(f"""g(float[n, c] x, int64[n] y) => (float[n] loss)
        <int64 first = {{0}}, int64 top = {{20000}}, int64[1] last = {{1}}, float m = {{0.5}}> {{
        cut = {clamp} column = Unsqueeze(cut, last) t = GatherElements<axis = 1>(x, column)
        u = Sub(t, m) z = ScatterElements<axis = 1>(x, column, u) {LOSS} }}""")
    given = {"x": np.zeros((2, 20002), np.float32), "y": np.array([20001, 1])}
    assert "clamps a label" in reasons(optimized(model, given))


def test_margin_on_other_labels():
    body = f"""hot = OneHot(other, classes, off_on) d = Mul(hot, m) z = Sub(x, d) {LOSS}"""
    model = model_of(body, inputs=", int64[n] other")
    result = optimized(model, feeds() | {"other": feeds()["y"][::-1].copy()})
    assert margins(result.model) == (1, 0, 0, 1)


def test_margin_that_can_be_overridden():
    model = with_margin("moved = Sub(x, m)", inputs=", float m")
    result = optimized(model, feeds(), feeds() | {"m": np.array(0.1, np.float32)})
    assert margins(result.model) == (1, 0, 0, 16)
    assert "'m', which is known only at run time" in reasons(result)


def test_constants_behind_casts_and_arithmetic():
    moved = f"""d = Constant<value = double {{28.5}}>()
        e = Constant<value_float = {math.pi / 180}>()
        f = CastLike(d, x) angle = Mul(e, f) a = Acos(x) b = Add(a, angle) moved = Cos(b)"""
    result = optimized(with_margin(moved), at_the_ends())
    assert margins(result.model) == pytest.approx((1, math.radians(28.5), 0, 16), rel=1e-6)


def test_logits_that_are_an_output_keep_their_margin():
    model = with_margin("moved = Sub(x, m)", outputs="float[n] loss, float[n, 7] z")
    result = optimized(model, feeds())
    assert margins(result.model) == (1, 0, 0, 1)
    assert "shares 'z' with the model's outputs" in reasons(result)


def test_margin_before_a_spelled_out_loss():
    body = f"""{HOT} d = Mul(hot, m) w = Sub(x, d) z = Div(w, m) logs = LogSoftmax(z) {SUM}"""
    result = optimized(model_of(body), feeds(3), feeds(3, [-1, -100, 7, 2]))
    assert margins(result.model) == (1, 0, 0.5, 2)


def test_identity_matrix_as_one_hot():
    eye = ", ".join(map(str, np.eye(7, dtype=int).flat))
    body = f"hot = Gather(eye, y) d = Mul(hot, m) z = Sub(x, d) {LOSS}"
    result = optimized(model_of(body, constants=f"float[7, 7] eye = {{{eye}}}"), feeds(3))
    assert margins(result.model) == (1, 0, 0.5, 1)
    assert not result.model.graph.initializer


def test_on_either_device(device):
    model = model_of(f"logs = LogSoftmax(x) {HOT} {SUM}")
    given = feeds(9, [-1, -100, 7, 3])
    assert_close(run_kernels(optimized(model).model, given, device), run(model, given))
