"""Dropping the tokens that the embedding does not need changes the cost, and nothing else."""

import numpy as np
import onnx
import pytest

import arctune
from arctune.graph.builder import Builder
from arctune.model.cost import Costs
from arctune.runtime import create_session
from arctune.train import network
from arctune.train.class_token import without_other_tokens
from support.training import changed, sentences, transformer, weights

TOKENS, WIDTH = 5, 8
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def first(b, x):
    return [b.op("Gather", x, b.const(0, np.int64), axis=1)]


def with_omissions(b, x):
    b.multi("LayerNormalization", ["x", normal(WIDTH)], ["unit", "", None])
    return b.op("Clip", b.op("Add", x, "unit"), None, 1.0)


def layers(between=lambda b, x: x, outputs=first):
    """Two dense layers, and a sum that goes round them."""
    b = Builder()
    x = b.input("x", np.float32, ["n", TOKENS, WIDTH])
    y = b.op("LayerNormalization", b.op("MatMul", x, normal(WIDTH, WIDTH)), normal(WIDTH))
    y = b.op("MatMul", between(b, b.op("Add", y, normal(1, 1, WIDTH))), normal(WIDTH, WIDTH))
    return b.to_model(outputs(b, b.op("Add", b.op("Tanh", y), x)))


@pytest.mark.parametrize(
    ("model", "spared"),
    [
        (layers(), 2),
        (layers(with_omissions), 2),
        (layers(lambda b, x: b.op("Softmax", x, axis=1)), 1),
        (layers(lambda b, x: b.op("Sub", x, b.op("ReduceMean", x, [1]))), 1),
        (layers(lambda b, x: b.op("Add", x, normal(TOKENS, WIDTH))), 1),
        (layers(lambda b, x: b.op("Add", x, normal(1, TOKENS, 1))), 1),
        (layers(lambda b, x: b.op("MatMul", normal(TOKENS, TOKENS), x)), 1),
        (layers(lambda b, x: b.op("LayerNormalization", x, normal(TOKENS, WIDTH), axis=1)), 1),
        (layers(outputs=lambda b, x: [*first(b, x), x]), 0),
        (layers(outputs=lambda b, x: [*first(b, x), b.op("ReduceMean", x, [1])]), 0),
        (layers(outputs=lambda b, x: [*first(b, x), b.op("Shape", x)]), 0),
        (layers(outputs=lambda b, x: [b.op("Gather", x, [0, 1], axis=1)]), 0),
        (layers(outputs=lambda b, x: [b.op("Gather", x, [0], axis=2)]), 0),
    ],
    ids=lambda value: "model" if isinstance(value, onnx.ModelProto) else None,
)
def test_only_layers_after_the_last_mixing_of_tokens_are_spared(model, spared):
    narrow, feeds = without_other_tokens(model), {"x": normal(3, TOKENS, WIDTH)}
    for found, wanted in zip(
        *(create_session(m).run(None, feeds) for m in (narrow, model)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)
    before, after = (Costs(m, (TOKENS, WIDTH)).of([]).frozen for m in (model, narrow))
    assert before - after == spared * (TOKENS - 1) * WIDTH**2


def test_a_product_whose_rank_only_the_model_states_is_left_alone():
    b = Builder()
    (y,) = b.multi("FastGelu", [b.input("x", np.float32, ["n", TOKENS, WIDTH])], 1, "com.microsoft")
    b.add(onnx.helper.make_node("MatMul", [y, b.const(normal(WIDTH, WIDTH))], ["states"]))
    b.declare("states", np.float32, ["n", TOKENS, WIDTH])
    model = b.to_model(first(b, "states"))
    model.graph.value_info.append(
        onnx.helper.make_tensor_value_info("states", onnx.TensorProto.FLOAT, ["n", TOKENS, WIDTH])
    )
    assert Builder(without_other_tokens(model)).rank("states") == 3


@pytest.mark.parametrize("tune", ["all", "last", "lora:2", "norms"])
def test_training_ends_with_the_same_weights(tmp_path, monkeypatch, tune):
    pytest.importorskip("tokenizers")
    encoder, narrowed = transformer(tmp_path), []
    settings = {"backbone": encoder, "pooling": "first", "tune": tune, "validation": 0, "epochs": 2}

    def watched(model):
        narrowed.append((result := without_other_tokens(model)) is not model)
        return result

    for name, change in {"narrow": watched, "whole": lambda model: model}.items():
        monkeypatch.setattr(network, "without_other_tokens", change)
        arctune.finetune(sentences(96), tmp_path / f"{name}.onnx", **settings)
    assert narrowed == [True] and changed(encoder, tmp_path / "narrow.onnx")
    narrow, whole = (weights(tmp_path / f"{name}.onnx") for name in ("narrow", "whole"))
    assert narrow.keys() == whole.keys()
    for name, value in whole.items():
        np.testing.assert_allclose(narrow[name], value, atol=1e-4, err_msg=name)
