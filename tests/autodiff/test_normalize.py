"""Whole-model rewrites keep what a model computes."""

import numpy as np
import onnx
import pytest

from arctune.autodiff import Builder, coverage, fold_batch_normalization, free_batch, normalize
from arctune.errors import InputError
from autodiff import harness


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def op_types(model):
    return [node.op_type for node in model.graph.node]


def checked(model, x, rewrite=normalize):
    """The rewritten model, once it is found valid and equal, and the original unchanged."""
    before = model.SerializeToString()
    result = rewrite(model)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    for ours, theirs in zip(*(harness.run(m, {"x": x}) for m in (result, model)), strict=True):
        harness.assert_close(ours, theirs, 1e-5)
    return result


@pytest.mark.parametrize("opset", range(11, 25))
def test_every_opset_becomes_18(opset):
    model = harness.parse(
        """g (float[n, 1, 4] x) => (float[n, 1, 3] y) {
            w = Constant<value = float[2, 1, 1] {1, -2}>()
            a = Conv(x, w)
            b = AveragePool<kernel_shape = [2]>(a)
            c = Softmax<axis = 1>(b)
            v = Constant<value = float[1, 2, 1] {3, 4}>()
            y = Conv(c, v)
        }""",
        opset,
    )
    result = checked(model, random(3, 1, 4))
    assert [(entry.domain, entry.version) for entry in result.opset_import] == [("", 18)]
    assert coverage(result).trainable == ["w", "v"]
    assert normalize(result) == result


@pytest.mark.parametrize(
    "node",
    ['Pad<mode = "wrap">(x, pads)', "AveragePool<kernel_shape = [2], dilations = [2]>(x)"],
)
def test_a_model_that_needs_a_newer_opset_keeps_it_and_trains(node):
    text = (
        f"g (float[2,1,4] x) => (float[2,1,?] y) <int64[6] pads = {{0,0,1,0,0,2}}> {{y = {node}}}"
    )
    model, feeds = harness.parse(text, 19), {"x": random(2, 1, 4)}
    assert checked(model, feeds["x"]).opset_import[0].version == 19
    forward = harness.session(model)
    seeds = harness.seeds_for(forward.run(None, feeds))
    (dx,) = harness.run(harness.backward_model(model, ["x"]), harness.with_seeds(feeds, seeds))
    harness.assert_close(dx, harness.finite_differences(forward, feeds, seeds, "x", 0.25), 1e-5)


def test_functions_are_inlined_and_initializers_leave_the_inputs():
    model = harness.parse(
        """g (float[n, 2] x, float[2] w) => (float[n, 2] y) <float[2] w = {1, 2}> {
            unused = Neg(x)
            y = local.Layer(x, w)
        }
        <domain: "local", opset_import: ["": 13]>
        Layer (a, w) => (b) {
            shift = Constant<value_floats = [1.0, 2.0]>()
            c = Mul(a, w)
            b = Add(c, shift)
        }""",
        13,
    )
    result = normalize(model)
    assert (op_types(result), list(result.functions)) == (["Mul", "Add"], [])
    assert [value.name for value in result.graph.input] == ["x"]
    assert len(coverage(result).trainable) == 2
    assert harness.run(result, {"x": np.float32([[3, 4]])})[0].tolist() == [[4, 10]]


@pytest.mark.parametrize(
    ("axis", "square", "end", "fused"),
    [
        (-1, "Pow(c, two)", "Add(shift, scaled)", ["LayerNormalization"]),
        (2, "Mul(c, c)", "Add(scaled, x)", ["LayerNormalization", "Add"]),
        (1, "Pow(c, two)", "Add(scaled, shift)", None),
        (-1, "Abs(c)", "Add(scaled, shift)", None),
    ],
)
def test_spelled_out_layer_normalization(axis, square, end, fused):
    model = harness.parse(
        f"""g (float[n, 3, 3] x) => (float[n, 3, 3] y)
        <float two = {{2}}, float small = {{0.1}}, float[3] gain = {{1, 2, 3}},
         float[3] shift = {{4, 5, 6}}> {{
            mean = ReduceMean<axes = [{axis}]>(x)
            c = Sub(x, mean)
            square = {square}
            variance = ReduceMean<axes = [{axis}]>(square)
            padded = Add(variance, small)
            deviation = Sqrt(padded)
            unit = Div(c, deviation)
            scaled = Mul(unit, gain)
            y = {end}
        }}""",
        11,
    )
    assert op_types(checked(model, random(2, 3, 3))) == (fused or op_types(model))


@pytest.mark.parametrize(("result", "remaining"), [("Relu(n)", 0), ("Add(n, c)", 1)])
def test_folding_batch_normalization_keeps_values_and_gradients(result, remaining):
    model = harness.parse(f"""
        g (float[b, 1, 4] x) => (float[b, 2, 3] y)
        <float[2, 1, 2] w = {{1, 2, -3, 4}}, float[2] bias = {{1, -1}}, float[2] scale = {{0, 3}},
         float[2] shift = {{1, 2}}, float[2] mean = {{-1, 1}}, float[2] variance = {{2, 3}}> {{
            c = Conv(x, w, bias)
            n = BatchNormalization(c, scale, shift, mean, variance)
            y = {result}
        }}""")
    feeds, weights = {"x": random(2, 1, 4), "seed0": random(2, 2, 3)}, coverage(model).trainable
    folded = checked(normalize(model), feeds["x"], fold_batch_normalization)
    assert op_types(folded).count("BatchNormalization") == remaining
    results = (harness.run(harness.backward_model(m, weights), feeds) for m in (folded, model))
    for ours, theirs in zip(*results, strict=True):
        harness.assert_close(ours, theirs, 1e-5)


def test_a_branch_that_the_shapes_decide_is_taken():
    model = harness.parse(
        """g (float[n, 3, 1] x) => (float[n, 3] y) <float[3] w = {1, 2, 3}, int64[1] one = {1}> {
            last = Shape<start = 2>(x)
            single = Equal(last, one)
            squeezed = If(single) <
                then_branch = t () => (float[n, 3] u) {
                    axes = Constant<value = int64[1] {2}>()
                    u = Squeeze(x, axes)
                },
                else_branch = e () => (float[n, 3] v) { v = Flatten(x) }>
            y = Mul(squeezed, w)
        }""",
    )
    result = checked(model, random(2, 3, 1))
    assert op_types(result) == ["Squeeze", "Identity", "Mul"]
    assert coverage(result, wrt=["x", "w"]).trainable == ["x", "w"]


def test_pooling_moves_before_relu():
    text = """g (float[n, 2, 6] x) => (float[n, 2, 4] y) {
        a = Relu(x)
        y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1]>(a)
    }"""
    assert op_types(checked(harness.parse(text), random(3, 2, 6))) == ["MaxPool", "Relu"]


def test_free_batch():
    model = harness.parse("""
        g (float[1, 2, 4] x) => (float[1, 12] y)
        <float[1, 1, 4] token = {1, 2, 3, 4}, int64[4] heads = {1, 3, 2, 2},
         int64[3] merged = {2, 3, 2}, int64[4] apart = {1, 2, 3, 2}, int64[3] back = {3, 1, 4},
         int64[2] flat = {1, -1}> {
            a = Concat<axis = 1>(token, x)
            b = Reshape(a, heads)
            c = Transpose<perm = [0, 2, 1, 3]>(b)
            d = Reshape(c, merged)
            e = Softmax<axis = 1>(d)
            f = Reshape(e, apart)
            h = Transpose<perm = [2, 0, 1, 3]>(f)
            i = Reshape(h, back)
            j = Transpose<perm = [1, 0, 2]>(i)
            y = Reshape(j, flat)
        }""")
    x, freed = random(5, 2, 4), free_batch(normalize(model))
    expected = np.concatenate([harness.run(model, {"x": row[None]})[0] for row in x])
    harness.assert_close(harness.run(freed, {"x": x})[0], expected, 1e-6)
    assert Builder(freed).shape("y") == ("batch", 12)


SHAPE_CHAIN = """
    g (float[n, t, 6] x) => (float[?, ?, ?] y)
    <int64 one = {1}, int64[1] zero = {0}, int64[1] rest = {-1}, int64[1] three = {3}> {
        shape = Shape(x)
        length = Gather(shape, one)
        listed = Unsqueeze(length, zero)
        target = Concat<axis = 0>(rest, listed, three)
        y = Reshape(x, target)
    }"""


def test_sizes_are_followed_through_shape_computations():
    assert Builder(normalize(harness.parse(SHAPE_CHAIN))).shape("y") == ("2*n", "t", 3)


def test_static_inputs_leave_no_shape_computation():
    b = Builder()
    b.input("x", np.float32, [4, 5, 6])
    outputs = b.include(normalize(harness.parse(SHAPE_CHAIN)))
    assert (b.shape("y"), op_types(b.to_model(outputs))) == ((8, 5, 3), ["Reshape"])


def test_placeholder_size_names_are_not_taken_to_be_equal():
    model = harness.parse("g (float[a, b, c] x) => (float[a, b, c] y) { y = Neg(x) }")
    first, *others = model.graph.input[0].type.tensor_type.shape.dim
    first.dim_value = -1
    for dim in others:
        dim.dim_param = "?"
    shape = Builder(normalize(model)).shape("y")
    assert len(set(shape)) == 3
    assert all(isinstance(size, str) for size in shape)


def test_bad_models_get_clear_errors():
    model = harness.parse("g (float[2, 3] x) => (float[2, 3] y) { y = MatMul(x, x) }", 13)
    with pytest.raises(InputError, match=r"MatMul node 'y' does not fit.*\(2, 3\)"):
        normalize(model)
    with pytest.raises(InputError, match="opset 13; normalize"):
        Builder(model)
    model.graph.initializer.add(name="w", data_location=onnx.TensorProto.EXTERNAL)
    with pytest.raises(InputError, match="external data of 'w' is not loaded"):
        normalize(model)
    with pytest.raises(InputError, match="reads 'z', which nothing defines"):
        normalize(harness.parse("g (float[2] x) => (float[2] y) { y = Add(x, z) }"))
