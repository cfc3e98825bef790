"""Training goes on from a classifier's centres, classes and loss."""

import json

import numpy as np
import pytest

import arctune
from arctune import Classifier, InputError, finetune, import_head
from arctune.cli import main
from support import training

NAMES = ["zebra", "ant", "moth", "unseen"]  # not in the order that the trainer would choose
CENTRES = np.random.default_rng(0).standard_normal((4, 12)).astype(np.float32) + 1


@pytest.fixture(autouse=True)
def head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("w.npy", CENTRES.T)
    import_head("w.npy", "head.onnx", classes=NAMES, trained_with="CosFaceLoss", scale=20)


def data(noise=0.3, shift=0.0):
    random, numbers = np.random.default_rng(1), np.arange(90) % 3
    x = CENTRES[numbers] + noise * random.standard_normal((90, 12)) + shift * CENTRES[3]
    return x.astype(np.float32), np.array(NAMES)[numbers]


def scores(path, x):
    return training.run_stock(path, x=x)[1]


@pytest.mark.parametrize("tune", ["head", "projection"])
def test_the_first_loss_is_that_of_the_imported_head(tune):
    x, y = data(noise=1.5)
    rates = {"learning_rate": 0, "projection_rate": 0, "validation": 0}
    if tune == "projection":  # which needs rows of every class
        Classifier("head.onnx").enroll(remove="unseen", out="head.onnx")
    report = finetune((x, y), "out.onnx", start_from="head.onnx", tune=tune, epochs=1, **rates)
    before, margins = scores("head.onnx", x), {"margin2": 0, "margin3": 0.35, "scale": 20}
    loss = arctune.call("MarginCrossEntropy", before, np.arange(90) % 3, **margins).mean()
    assert report.losses == pytest.approx([loss], rel=1e-4)
    assert Classifier("out.onnx").classes == NAMES[: before.shape[1]]
    np.testing.assert_allclose(scores("out.onnx", x), before, atol=1e-6)


def test_training_adapts_and_adds_classes(device, capsys):
    x, y = data(shift=1.5)
    x[:20], y[:20] = -x[:20].mean(0) + 0.1 * x[:20], "bee"
    np.savez("rows.npz", x=x, y=y)
    assert Classifier("head.onnx").evaluate("rows.npz").accuracy < 0.5
    arguments = "--start-from head.onnx --train rows.npz --eval rows.npz --out out.onnx --json"
    assert main(["finetune", *arguments.split(), "--epochs", "60", "--device", device]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["accuracy"] > 0.9  # the rows lie around the absent class, which is held
    assert Classifier("out.onnx").classes == [*NAMES, "bee"]
    notes = " ".join(report["notes"])
    assert "'bee'" in notes and "1 of the model's 4 classes" in notes and "Check the order" in notes
    Classifier("head.onnx").enroll(remove="unseen", out="head.onnx")
    assert main(["finetune", *arguments.split(), "--epochs", "60", "--device", device]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1


def test_baselines_are_left_out_where_they_would_skip_classes():
    x, y = data()
    some = x[y != "ant"], y[y != "ant"]
    for train, shown in ((some, False), ((x, y), True)):
        report = finetune(train, "out.onnx", start_from="head.onnx", eval=(x, y), epochs=0)
        assert report.accuracy == 1 and (report.baselines is not None) == shown


def test_flags_come_before_the_recorded_loss():
    def chosen(**settings):
        facts = finetune(data(), "out.onnx", start_from="head.onnx", epochs=0, **settings).facts
        return facts["loss"], facts["margin"], facts["scale"]

    assert chosen(margin=0.1) == ("cosface", 0.1, 20)
    assert chosen(loss="arcface", scale=30) == ("arcface", 0.2, 30)


def test_a_trained_model_goes_on_with_its_backbone_and_sub_centres():
    images, labels = training.stripes()
    training.saved(training.cnn(), "cnn.onnx")
    settings = {"epochs": 1, "loss": "sphereface", "sub_centres": 2}
    finetune((images, labels), "first.onnx", backbone="cnn.onnx", **settings)
    name = arctune.runtime.create_session("first.onnx").get_inputs()[0].name
    report = finetune((images, labels), "same.onnx", start_from="first.onnx", epochs=0)
    assert report.facts["loss"] == "sphereface"
    first, same = (training.run_stock(f"{n}.onnx", **{name: images}) for n in ("first", "same"))
    np.testing.assert_allclose(same[1], first[1], atol=1e-5)

    finetune(
        (images, labels), "more.onnx", start_from="first.onnx", tune="all", epochs=1, validation=0
    )
    before, after = training.weights("first.onnx"), training.weights("more.onnx")
    filters = [key for key, value in before.items() if value.ndim == 4]
    assert filters and not any(np.array_equal(before[key], after[key]) for key in filters)


def test_resuming_from_other_centres_is_refused():
    finetune(data(), "out.onnx", start_from="head.onnx", epochs=1, checkpoint="run.checkpoint")
    np.save("w.npy", -CENTRES.T)
    import_head("w.npy", "head.onnx", classes=NAMES, trained_with="CosFaceLoss", scale=20)
    with pytest.raises(InputError, match="the starting centres' checksum"):
        again = {"checkpoint": "run.checkpoint", "resume": True}
        finetune(data(), "out.onnx", start_from="head.onnx", epochs=1, **again)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 8}, "would change the space"),
        ({"sub_centres": 2}, "head.onnx has 1"),
        ({"embedding_out": "head.onnx"}, "already uses that file"),
        ({"start_from": "numbered.onnx"}, "import-head --classes"),
        ({"start_from": "w.npy"}, "not a whole ONNX model"),
        ({"train": (np.ones((4, 5)), NAMES)}, r"the model takes \[12\]"),
    ],
)
def test_refusals(settings, message):
    import_head("w.npy", "numbered.onnx", trained_with="CosFaceLoss")
    with pytest.raises(InputError, match=message):
        finetune(**{"train": data(), "out": "out.onnx", "start_from": "head.onnx", **settings})
