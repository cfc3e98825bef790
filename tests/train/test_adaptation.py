"""LoRA, norms and biases, and what each costs."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from arctune import runtime
from arctune.autodiff import Builder, fold_batch_normalization, gradients
from arctune.errors import InputError
from arctune.graph.edits import with_weights
from arctune.graph.precision import with_half_products
from arctune.model.blocks import choose_adaptation
from arctune.model.cost import Cost, Costs
from arctune.model.lora import Lora
from arctune.train.inspection import inspect_backbone
from support.training import cnn, saved


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f") * 0.3


def shared(b, x, w):
    return b.op("Gemm", b.op("Tanh", b.op("MatMul", x, w)), b.op("Identity", w), transB=1)


def normalised(b, x, w):
    statistics = [(1 + noise(12, seed=seed) ** 2).astype(b.dtype(x)) for seed in range(4)]
    return b.op("BatchNormalization", b.op("Conv", x, w), *statistics)


def biased(b, x, w):
    return b.op("Gemm", x, w, noise(12).astype(b.dtype(x)), alpha=0.5, beta=2.0)


LAYERS = {  # the shapes of x and w, and the layer
    "matmul": ((3, 5, 10), (10, 12), lambda b, x, w: b.op("MatMul", x, w)),
    "on the left": ((3, 10, 5), (12, 10), lambda b, x, w: b.op("MatMul", w, x)),
    "transposed": ((3, 10), (12, 10), lambda b, x, w: b.op("MatMul", x, b.op("Transpose", w))),
    "gemm": ((3, 10), (10, 12), biased),
    "gemm tt": ((10, 3), (12, 10), lambda b, x, w: b.op("Gemm", x, w, transA=1, transB=1)),
    "gemm left": ((3, 10), (10, 12), lambda b, x, w: b.op("Gemm", w, x, transA=1, transB=1)),
    "shared": ((3, 10), (10, 12), shared),
    "conv": (
        (2, 4, 7, 7),
        (12, 4, 3, 3),
        lambda b, x, w: b.op("Conv", x, w, strides=[2, 2], pads=[1] * 4),
    ),
    "groups": ((2, 8, 9), (24, 4, 3), lambda b, x, w: b.op("Conv", x, w, group=2, dilations=[2])),
    "batch norm": ((2, 4, 5, 5), (12, 4, 3, 3), normalised),
}


def layer(kind, dtype="f"):
    x_shape, w_shape, add = LAYERS[kind]
    b = Builder()
    x, w = b.input("x", dtype, x_shape), b.initializer("w", noise(*w_shape).astype(dtype))
    return b.to_model([add(b, x, w)]), noise(*x_shape, seed=1).astype(dtype)


def run(model, x):
    return runtime.create_session(model).run(None, {"x": x})


def values(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def moved(model, names):
    return {name: noise(*values(model)[name].shape, seed=i) / 2 for i, name in enumerate(names)}


def assert_near(got, expected, tolerance):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
@pytest.mark.parametrize("kind", LAYERS)
def test_lora_starts_unchanged_and_merges_to_what_it_learnt(kind, dtype, tolerance):
    (model, x), lora = layer(kind, dtype), Lora(["w"], 2)
    adapted, names = lora.apply(model)
    assert [values(adapted)[name].dtype for name in names] == [np.float32] * 2
    assert lora.merge(model, values(adapted)) == model
    assert_near(run(adapted, x), run(model, x), tolerance)
    trained = moved(adapted, names)
    merged = lora.merge(model, trained)
    assert with_weights(merged, values(model)) == model != merged
    assert_near(run(with_weights(adapted, trained), x), run(merged, x), tolerance)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_gradients_match_differences_of_the_merged_model(kind, half):
    (model, x), lora = layer(kind), Lora(["w"], 2)
    adapted, names = lora.apply(model)
    trained = moved(adapted, names)
    adapted = fold_batch_normalization(with_weights(adapted, trained))
    b = Builder(with_half_products(adapted) if half else adapted)
    seed = noise(*run(model, x)[0].shape, seed=5)
    found = gradients(b, {model.graph.output[0].name: b.const(seed)}, names)
    backward = b.to_model(list(found.values()))
    products = [n for n in backward.graph.node if n.op_type in ("Conv", "Gemm", "MatMul")]
    assert b.shape("w") not in [b.shape(node.output[0]) for node in products]
    for name, gradient in zip(names, run(backward, x), strict=True):
        step = 1e-2 * gradient / np.linalg.norm(gradient) + 1e-3 * noise(*gradient.shape, seed=6)
        above, below = (
            np.vdot(run(lora.merge(model, trained | {name: trained[name] + change}), x), seed)
            for change in (step, -step)
        )
        expected = (above - below) / 2
        assert np.vdot(gradient, step) == pytest.approx(expected, rel=1e-2 if half else 2e-3)


def test_lora_leaves_tables_and_small_weights_alone():
    b = Builder()
    shapes = {"tied": (30, 10), "small": (10, 2), "wide": (2, 10), "w": (10, 10)}
    for name, shape in shapes.items():
        b.initializer(name, noise(*shape))
    y = b.op("Gather", "tied", b.input("x", np.int64, ["n"]))
    for name in ("small", "wide", "w"):
        y = b.op("MatMul", y, name)
    model = b.to_model([b.op("Gemm", y, "tied", transB=1)])
    assert choose_adaptation(model, "lora:2", (), 0)[0] == ["w"]
    with pytest.raises(InputError, match="large enough for LoRA of rank 16"):
        choose_adaptation(model, "lora", (), 0)


def test_the_seed_decides_the_start():
    first, again, other = (Lora(["w"], 2, seed).apply(layer("conv")[0]) for seed in (1, 1, 2))
    assert first == again != other


def test_patterns_train_in_full_beside_lora_in_the_last_blocks():
    model = cnn()
    weights, transform = choose_adaptation(model, "lora:2", ["b.weight"], 0, last=1)
    assert weights == ["unit2.a.weight", "unit2.b.weight"]
    adapted, names = transform.apply(model)
    assert names == ["unit2.a.weight.lora.left", "unit2.a.weight.lora.right", "unit2.b.weight"]
    before, after = values(model), values(transform.merge(model, moved(adapted, names)))
    assert {name for name in before if (before[name] != after[name]).any()} == set(weights)


def test_norms_are_found_by_structure():
    b = Builder()

    def weight(name, *shape):
        return b.initializer(name, 1 + noise(*shape) ** 2)

    y = b.op("Mul", b.input("x", "f", ["n", 4, 6]), weight("input scale", 6))
    y = b.op("Add", weight("bias", 6), b.op("MatMul", y, weight("matrix", 6, 6)))
    y = b.op("Add", y, weight("positions", 1, 4, 6))
    y = b.op("LayerNormalization", y, weight("gain", 6), weight("shift", 6))
    y = b.op("Mul", y, b.op("Unsqueeze", weight("layer scale", 6), [0]))
    y = b.op("Conv", y, weight("filter", 4, 4, 1), weight("filter bias", 4))
    y = b.op("BatchNormalization", y, *(weight(n, 4) for n in ("gamma", "beta", "mean", "var")))
    found, _ = choose_adaptation(b.to_model([y]), "norms", (), 0)
    assert set(found) == {"bias", "gain", "shift", "layer scale", "filter bias", "gamma", "beta"}


@pytest.mark.parametrize("batch", ["n", 4])
def test_costs_of_two_dense_layers(batch):
    b = Builder()
    y = b.op("MatMul", b.input("x", "f", [batch, "t", 10]), b.initializer("v", noise(10, 20)))
    y = b.op(
        "MatMul", b.op("Add", y, b.initializer("c", noise(20))), b.initializer("w", noise(20, 30))
    )
    costs, v, w = Costs(b.to_model([y]), (7,)), 7 * 10 * 20, 7 * 20 * 30
    assert costs.of([]) == Cost(v + w, 0, 0)
    assert costs.by_blocks("all") == [Cost(v, w, w), Cost(0, v + w, v + 2 * w)]
    assert costs.by_blocks("norms")[-1] == Cost(v, w, w)
    narrow = 7 * 2 * (20 + 30)
    assert costs.by_blocks("lora:2")[0] == Cost(v, w + narrow, 2 * narrow)


def test_costs_of_convolutions_and_of_unknown_shapes():
    assert Costs(layer("conv")[0], ()).of([]).frozen == 12 * 4 * 4 * (4 * 3 * 3)
    b = Builder()
    b.add(onnx.helper.make_node("Odd", [b.input("x", "f", ["n", 10])], ["y"], domain="other"))
    b.add(onnx.helper.make_node("MatMul", ["y", b.initializer("w", noise(10, 20))], ["z"]))
    assert Costs(b.to_model(["z"]), (10,)).of([]).frozen == 200


def test_inspect_counts_the_state_of_light_choices(tmp_path):
    b = Builder()
    x, w = b.input("x", "f", ["n", 64]), b.initializer("w", noise(64, 48))
    path = saved(
        b.to_model([b.op("Gemm", x, w, b.initializer("c", noise(48)))]), tmp_path / "m.onnx"
    )
    found = inspect_backbone(path, path, None, 32, None)
    state = {one["tune"]: one["state_bytes"] for one in found["choices"] + found["light_choices"]}
    own = {tune: (state[tune] - state["projection"]) / 16 for tune in ("norms", "lora", "all")}
    assert own == {"norms": 48, "lora": 16 * (64 + 48), "all": 65 * 48}
