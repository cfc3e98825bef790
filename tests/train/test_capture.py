"""Steps that train a backbone, as CUDA graphs."""

import numpy as np
import onnx
import pytest

import arctune
from arctune.autodiff import Builder
from arctune.model.export import CENTRES
from arctune.runtime import create_session
from arctune.train import runners
from arctune.train.capture import length_buckets, peak_bytes, replayable
from arctune.train.examples import Examples
from arctune.train.runners import StepRunner
from support import training
from train.test_checkpoints import assert_resumes_exactly
from train.test_step import make_step, start

SETTINGS = {"epochs": 2, "batch_size": 8, "optimiser": "adamw", "backbone_rate": 1e-3}
SETTINGS |= {"validation": 0}


def texts(rows=96):
    """From 2 to 27 words, so that they fill several buckets."""
    short, labels = training.sentences(rows)
    return [" ".join([text] * (1 + row % 7 // 3)) for row, text in enumerate(short)], labels


@pytest.fixture
def steps(monkeypatch):
    """Whether each step that runs is a captured one."""
    seen, run = [], StepRunner.run
    monkeypatch.setattr(StepRunner, "run", lambda self: seen.append(self.captured) or run(self))
    return seen


def ending_in(op_type):
    b = Builder(training.cnn())
    return b.to_model([b.op("Add", "features", b.op("Mul", b.op(op_type, "features"), 1e-6))])


@pytest.mark.parametrize(
    ("lengths", "buckets"),
    [
        ([5], [5]),
        (range(1, 101), [48, 80, 96, 100]),
        ([7] * 5000 + [512], [8]),
        ([3] * 50 + [20] * 50, [8, 20]),
    ],
)
def test_buckets_are_few_and_never_pass_the_longest_row(lengths, buckets):
    assert length_buckets(np.array(lengths)) == buckets


@pytest.mark.parametrize("tune", ["last", "all"])
def test_padding_changes_no_result(encoder, tmp_path, monkeypatch, tune):
    def trained():
        out = tmp_path / "out.onnx"
        report = arctune.finetune(texts(48), out, backbone=encoder, tune=tune, **SETTINGS)
        return report.losses, training.weights(out)

    losses, weights = trained()
    widths, feeds = set(), Examples.step_feeds

    def padded(self, rows):
        self.buckets = [16, 40]
        widths.add((batch := feeds(self, rows))["attention_mask"].shape[1])
        return batch

    monkeypatch.setattr(Examples, "step_feeds", padded)
    padded_losses, padded_weights = trained()
    assert widths == {16, 40}
    np.testing.assert_allclose(padded_losses, losses, rtol=1e-4, atol=1e-5)
    for name, value in weights.items():
        np.testing.assert_allclose(padded_weights[name], value, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_gather_nd_becomes_a_gather(depth):
    b, random = Builder(), np.random.default_rng(0)
    inputs = b.input("x", "f", [3, "t", 5]), b.input("at", np.int64, [2, "t", depth])
    model = b.to_model([b.op("GatherND", *inputs)])
    feeds = {"x": random.random((3, 4, 5), "f"), "at": random.integers(-3, 3, (2, 4, depth))}
    static = replayable(model, {name: value.shape for name, value in feeds.items()})
    assert "GatherND" not in {node.op_type for node in static.graph.node}
    got, expected = (create_session(each).run(None, feeds)[0] for each in (static, model))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("op_type", ["RandomUniformLike", "Atan"])
def test_ops_that_do_not_replay_are_found(op_type):
    assert replayable(ending_in("Tanh"), {"image": [2, 3, 8, 8]})
    assert replayable(ending_in(op_type), {"image": [2, 3, 8, 8]}) is None


def test_the_peak_counts_what_is_held_at_once():
    b = Builder()
    first = b.op("Neg", b.input("x", "f", [100]))
    third = b.op("Neg", b.op("Neg", first))
    assert peak_bytes(b.to_model([b.op("Add", first, third)])) == 3 * 400
    frozen = b.to_model([b.op("Gather", np.ones(5000, "f"), b.cast(first, np.int64))])
    assert 21_200 < peak_bytes(frozen) < 21_300


def test_running_out_of_memory_while_capturing_leaves_the_step_uncaptured(monkeypatch):
    def exhausted(*_):
        raise RuntimeError("Failed to allocate memory for requested buffer")

    monkeypatch.setattr(runners, "gpu_bytes", lambda _: 2**30)
    monkeypatch.setattr(runners, "captured", exhausted)
    centres = start()[CENTRES]
    assert StepRunner(make_step(), centres.copy(), "cpu").capture([{}], centres) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("tune", "precision"), [("last", "float32"), ("all", "float16")])
def test_captured_texts_train_as_uncaptured_ones(
    encoder, tmp_path, monkeypatch, steps, tune, precision
):
    def trained():
        settings = SETTINGS | {"tune": tune, "precision": precision, "device": "cuda"}
        return arctune.finetune(texts(), tmp_path / "out.onnx", backbone=encoder, **settings).losses

    got = trained()
    assert steps and all(steps)
    steps.clear()
    monkeypatch.setattr(StepRunner, "capture", lambda *_: 0)
    np.testing.assert_allclose(got, trained(), rtol=2e-2, atol=2e-2)
    assert not any(steps)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["texts", "images"])
def test_resuming_captured_steps_gives_the_same_bits(encoder, tmp_path, monkeypatch, steps, kind):
    data, backbone = texts(), encoder
    if kind == "images":
        data, backbone = training.stripes(), training.saved(training.cnn(), tmp_path / "cnn.onnx")
    settings = SETTINGS | {"tune": "all", "precision": "float16", "device": "cuda"}
    assert_resumes_exactly(
        monkeypatch, 13, data, tmp_path / "out.onnx", backbone=backbone, **settings
    )
    assert all(steps)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["an op that does not replay", "a node on the CPU"])
def test_a_model_that_cannot_be_captured_still_trains(tmp_path, steps, capfd, form):
    b = Builder(training.cnn())
    if form == "a node on the CPU":  # The CUDA provider has no such kernel for int16.
        whole = b.cast(b.op("Sign", b.cast(b.op("Abs", "features"), np.int16)), np.int8)
        extra = b.cast(b.op("Clip", b.op("Max", whole, whole), 0, 1), "f")
    else:
        extra = b.op("Atan", "features")
    onnx.save(b.to_model([b.op("Add", "features", extra)]), path := tmp_path / "cnn.onnx")
    settings = SETTINGS | {"tune": "all", "epochs": 6, "backbone_rate": 0.01, "device": "cuda"}
    report = arctune.finetune(training.stripes(), tmp_path / "out.onnx", backbone=path, **settings)
    assert steps and not any(steps) and np.mean(report.losses[-9:]) < np.mean(report.losses[:9])
    assert "graph capture" not in capfd.readouterr().err
