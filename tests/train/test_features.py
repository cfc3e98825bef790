"""`finetune` on feature vectors."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import arctune
from arctune.autodiff import Builder
from arctune.model.export import CENTRES
from arctune.model.projection import Projection
from arctune.train import exporting
from arctune.train.batches import epoch_orders, rate_factor
from arctune.train.runners import StepRunner
from support.training import blobs, run_stock, saved, stock_accuracy, weights


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.onnx"


def test_the_demo_reaches_97_percent(device, out):
    pytest.importorskip("sklearn")
    demo = runpy.run_path(str(Path(__file__).parents[2] / "models" / "digits.py"))
    assert demo["run"](out, device) >= 0.97


def test_the_export_is_standard_and_scores_what_the_report_says(device, out):
    x, y = blobs(seed=1)
    report = arctune.finetune(blobs(), out, eval=(x, y), device=device)
    model = onnx.load(out)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [value.name for value in model.graph.output] == ["embedding", "scores"]
    assert stock_accuracy(out, y, x=x) == report.accuracy > 0.95
    assert report.baselines.nearest_neighbour < 0.7
    assert list(out.parent.iterdir()) == [out]


def test_centres_start_at_the_class_means(out):
    x, y = blobs()
    arctune.finetune((x, y), out, tune="head", epochs=0)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    means = np.array([unit[y == name].mean(0) for name in np.unique(y)])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(weights(out)[CENTRES], means, atol=1e-5)


@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (1e6, 0), (1, 1000)])
def test_units_do_not_matter(out, gain, offset):
    x, y = blobs()
    x = x * np.float32(gain) + np.float32(offset)
    x[:, 5] *= 1000
    assert arctune.finetune((x, y), out, eval=(x, y)).accuracy > 0.95


def test_one_feature_with_a_class_in_the_middle(out):
    y = np.arange(90) % 3
    x = (y + np.random.default_rng(0).normal(0, 0.1, 90))[:, None]
    assert arctune.finetune((x, y), out, eval=(x, y)).accuracy == 1


def test_one_example_of_each_class(out):
    x, y = np.random.default_rng(0).standard_normal((400, 32)), np.arange(400)
    report = arctune.finetune((x, y), out, eval=(x, y), epochs=2)
    assert report.accuracy == 1 and "no threshold" in str(report.notes)


def test_soft_labels_are_learnt_as_probabilities(out):
    x = np.eye(2, dtype="f").repeat(20, 0)
    y = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], "f").repeat(20, 0)
    report = arctune.finetune((x, y), out, epochs=200, scale=8)
    odds = np.exp(8 * run_stock(out, x=x)[1])
    assert report.facts["loss"] == "softmax"
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), y, atol=0.02)
    with pytest.raises(arctune.InputError, match="Soft labels need"):
        arctune.finetune((x, y), out, loss="arcface")


def test_sub_centres_separate_what_one_centre_cannot(out):
    x, y = blobs(noise=0.1)
    y = np.arange(len(y)) % 2  # each class is two opposite clusters
    one, several = (
        arctune.finetune((x, y), out, eval=(x, y), tune="head", sub_centres=count, batch_size=32)
        for count in (1, 4)
    )
    assert one.accuracy < 0.8 and several.accuracy > 0.95
    assert run_stock(out, x=x)[1].shape == (len(x), 2)


def test_sampled_classes_learn_as_well(device, out):
    random, y = np.random.default_rng(0), np.arange(600) % 50
    x = random.standard_normal((50, 32))[y] + random.standard_normal((600, 32)) * 0.3
    x += random.standard_normal((600, 3)) @ random.standard_normal((3, 32)) * 2  # shared noise
    data, held = (x[:400], y[:400]), (x[400:], y[400:])
    settings = {"eval": held, "batch_size": 8, "validation": 0, "device": device}
    whole, sampled = (arctune.finetune(data, out, sample_rate=r, **settings) for r in (1, 0.2))
    assert sampled.losses[0] < whole.losses[0]  # fewer rivals
    assert min(sampled.accuracy, whole.accuracy) > 0.95
    assert whole.baselines.nearest_class_mean < 0.5


def test_a_refit_equals_a_run_on_all_rows(out):
    data, whole = blobs(320), out.with_name("whole.onnx")
    assert arctune.finetune(data, out, epochs=1).recipes.refitted
    arctune.finetune(data, whole, epochs=1, validation=0)
    np.testing.assert_array_equal(weights(out)[CENTRES], weights(whole)[CENTRES])


def test_the_seed_decides_the_result(out):
    def centres(seed):
        arctune.finetune(blobs(), out, epochs=2, seed=seed)
        return weights(out)[CENTRES].tobytes()

    assert centres(1) == centres(1) != centres(2)


def test_each_epoch_has_its_own_order():
    orders = epoch_orders(np.arange(10, 60), seed=3)
    first, second = next(orders), next(orders)
    assert sorted(first) == sorted(second) == list(range(10, 60))
    assert first.tolist() != second.tolist()


def test_the_schedule():
    factors = [rate_factor(update, 6, 1 / 3, "cosine") for update in range(6)]
    np.testing.assert_allclose(factors, [0.5, 1, 1, 0.853553, 0.5, 0.146447], atol=1e-6)
    assert [rate_factor(update, 4, 0, "linear") for update in range(4)] == [1, 0.75, 0.5, 0.25]


def test_steps_that_are_not_finite_are_counted(out):
    b = Builder()
    product = b.op("Mul", b.input("x", "f", ["n", 12]), b.initializer("w", np.ones(12, "f")))
    root = saved(b.to_model([b.op("Sqrt", product)]), out.with_name("root.onnx"))
    x, y = blobs(64)
    x = abs(x)
    x[7] = 0  # where the root has no finite slope
    report = arctune.finetune(
        (x, y), out, backbone=root, tune="all", epochs=3, batch_size=16, validation=0
    )
    assert report.facts["skipped_steps"] == 3
    assert np.isfinite(weights(out)["w"]).all() and (weights(out)["w"] != 1).all()
    with pytest.raises(arctune.InputError, match="No step was finite"):
        arctune.finetune(
            (x, y), out, backbone=root, tune="all", epochs=3, batch_size=64, validation=0
        )


def test_a_wrong_export_is_caught_and_the_old_file_survives(out, monkeypatch):
    out.write_bytes(b"old")
    with monkeypatch.context() as patch:
        patch.setattr(Projection, "merge", lambda _, model, weights: model)
        with pytest.raises(arctune.ArctuneError, match="differs from the trained one"):
            arctune.finetune(blobs(width=32), out, epochs=1)
    assert out.read_bytes() == b"old"
    monkeypatch.delattr(StepRunner, "run")
    arctune.finetune(blobs(width=32), out, epochs=1, resume=True)
    assert json.loads(onnx.load(out).metadata_props[-1].value) == [f"class {n}" for n in range(4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": -1}, "epochs must be at least 0, not -1"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"learning_rate": float("nan")}, "learning_rate must be a finite number"),
        ({"validation": 1}, "validation must be below 1"),
        ({"loss": "hinge"}, "one of arcface, cosface"),
        ({"loss": "softmax", "margin": 0.1}, "has no margin"),
        ({"sample_rate": 1.5}, "sample_rate must be at most 1"),
        ({"sample_rate": 0.5, "sub_centres": 2}, "sample_rate needs"),
        ({"tune": "last:0"}, "tune must be head"),
        ({"tune": "all"}, "need a backbone"),
        ({"device": "tpu"}, "tpu"),
        ({"embedding_out": "/no/such/folder/e.onnx"}, "does not exist"),
        ({"eval": blobs(width=5)}, r"shape \(5,\)"),
    ],
)
def test_bad_arguments_are_named(out, arguments, message):
    with pytest.raises(arctune.InputError, match=message):
        arctune.finetune(blobs(), out, **arguments)


def test_one_class_is_refused(out):
    with pytest.raises(arctune.InputError, match="two classes"):
        arctune.finetune(blobs(classes=1), out)


@pytest.mark.parametrize("check", ["check_drop_in", "check_parity"])
def test_both_old_files_survive_if_either_export_fails(out, monkeypatch, check):
    def fail(*_):
        raise arctune.ArctuneError("differs")

    alone = out.with_name("alone.onnx")
    for path in (out, alone):
        path.write_bytes(b"old")
    monkeypatch.setattr(exporting, check, fail)
    with pytest.raises(arctune.ArctuneError, match="differs"):
        arctune.finetune(blobs(), out, embedding_out=alone, epochs=1)
    assert out.read_bytes() == alone.read_bytes() == b"old"
