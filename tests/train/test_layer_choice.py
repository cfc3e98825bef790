"""The clips choose the layer of a backbone that gives hidden states."""

import numpy as np
import onnx
import pytest

import arctune
from arctune.autodiff import Builder
from arctune.train.layer_choice import _sample
from arctune.train.opening import open_inputs
from arctune.train.settings import Settings
from support.sound import speakers
from support.training import changed, weights


def hidden_states(path, forgets, time_first=False, activation="Identity"):
    """Bands, then two dense layers. If it `forgets`, the last keeps nothing but the noise."""
    b = Builder()
    x = b.op("Unsqueeze", b.input("input_values", np.float32, ["B", "T"]), [1])
    bands = np.sin(np.outer(np.arange(1, 33), np.arange(64)) * 0.09)[:, None] * np.hanning(64)
    x = b.op("Conv", x, b.initializer("bands", bands.astype("f")), strides=[40])
    x = b.op(activation, b.op("Abs", x))
    x = b.op("Transpose", x, perm=[2, 0, 1] if time_first else [0, 2, 1])
    x = b.op("Relu", b.op("MatMul", x, b.initializer("middle", np.eye(32, dtype="f"))))
    last = np.diag(np.arange(32) >= 24 * forgets).astype("f")
    x = b.op("MatMul", x, b.initializer("last", last))
    x = b.op("Add", x, b.initializer("the_only_bias", np.zeros(32, "f")))
    x = b.op("Transpose", x, perm=[1, 0, 2] if time_first else [0, 1, 2], out="last_hidden_state")
    onnx.save(b.to_model([x]), path)
    return path


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return speakers(tmp_path_factory.mktemp("voices"), 10)


def test_a_layer_that_forgets_the_classes_is_cut_off(tmp_path, voices):
    path, out, alone = hidden_states(tmp_path / "b.onnx", True), tmp_path / "m", tmp_path / "e"
    options = {"backbone": path, "epochs": 1, "validation": 0.2}
    report = arctune.finetune(voices, out, eval=voices, embedding_out=alone, **options)
    assert report.accuracy == 1 and "last" not in weights(out)
    tensor = report.facts["embedding"]
    assert f"of 3 (--embedding {tensor})" in " ".join(report.notes)
    assert [value.name for value in onnx.load(alone).graph.output][1:] == ["embedding"]
    arctune.finetune(voices, tmp_path / "named", embedding=tensor, **options)
    assert not changed(out, tmp_path / "named")


@pytest.mark.parametrize("tune", ["head", "projection", "lora:2", "last", "last:2", "all"])
def test_every_tune_starts_from_the_layer_that_keeps_the_classes(tmp_path, voices, tune):
    path, out = hidden_states(tmp_path / "b.onnx", True), tmp_path / "m"
    options = {"tune": tune, "epochs": 2, "validation": 0}
    report = arctune.finetune(voices, out, backbone=path, eval=voices, **options)
    assert report.accuracy == 1 and "last" not in weights(out)


@pytest.mark.parametrize(
    ("forgets", "asked"),
    [
        (False, {}),
        (True, {"tune": "last:3"}),
        (True, {"tune": "norms"}),
        (True, {"tune_weights": "last"}),
        (True, {"pooling": "mean"}),
        (True, {"embedding": "last_hidden_state"}),
    ],
)
def test_the_last_layer_stays_if_it_is_as_good_or_asked_for(tmp_path, voices, forgets, asked):
    path = hidden_states(tmp_path / "b.onnx", forgets)
    backbone, inputs, _ = open_inputs(voices, path, path, None, Settings(**asked), None, None)
    assert backbone.tensor == "last_hidden_state"
    assert "cut after" not in " ".join(inputs.preprocessor.notes)


def test_a_cut_never_blocks_the_weights_that_were_asked_for(tmp_path, voices):
    path = hidden_states(tmp_path / "b.onnx", True, activation="Asinh")  # it has no gradient rule
    settings = {"tune": "last", "epochs": 1, "validation": 0}
    report = arctune.finetune(voices, tmp_path / "m", backbone=path, **settings)
    assert "last" in changed(path, tmp_path / "m")
    assert any("--tune last cannot train there" in note for note in report.notes)


def test_layers_that_put_time_first_are_passed_over(tmp_path, voices):
    path = hidden_states(tmp_path / "b.onnx", True, time_first=True)
    backbone, _, _ = open_inputs(voices, path, path, None, Settings(), None, None)
    assert backbone.tensor == "last_hidden_state"


def test_the_sample_is_bounded_even_and_seeded():
    labels = np.repeat([0, 1, 2, 3], [900, 30, 3, 1])
    rows = _sample(labels, 48, 0)
    assert np.bincount(labels[rows]).tolist() == [16, 16, 3]
    assert np.array_equal(rows, _sample(labels, 48, 0))
    many = np.arange(1000) // 5
    assert np.unique(many[_sample(many, 48, 0)], return_counts=True)[1].tolist() == [4] * 12
    assert not len(_sample(np.arange(9), 48, 0))
