"""Learnt and quantised models on each device, against the CPU."""

import numpy as np
import pytest

import arctune
from arctune import Classifier, runtime
from arctune.inference import scorer, snapshot
from arctune.model import quantization
from arctune.model.export import read_header, read_parts
from support import bundles, training
from support.bundles import assert_same, clusters


def vectors(folder):
    path = bundles.vector_model(folder / "m.onnx", tune="projection", memory=20)
    return path, clusters(64, seed=1)[0]


def texts(folder):
    return bundles.text_model(folder), list(dict.fromkeys(training.sentences(64, seed=1)[0]))


def images(folder):
    return bundles.image_model(folder), training.stripes(64, seed=1)[0]


def circle(folder):
    """Rows in a plane of 64 dimensions. Their slope is so steep that TF32 would lose them."""
    plane = np.random.default_rng(0).standard_normal((2, 64))
    angles = np.linspace(0, 6.2, 256)
    x = (np.c_[np.cos(angles), np.sin(angles)] @ plane).astype("f")
    arctune.finetune((x, np.arange(256) // 64), folder / "m.onnx", tune="head", epochs=0)
    assert parts(folder / "m.onnx").learnt.slope > 1000
    return folder / "m.onnx", x[::4]


def parts(path):
    return read_parts(path, read_header(path))


def other_labels(path, rows):
    """For each row, a class that the model does not give it. The last is a new one."""
    return [found.classes[1] for found in Classifier(path).predict(rows[:-1], top=2)] + ["new"]


def labels_of(model, rows):
    return [found.label for found in model.predict(rows)]


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(quantization, "_FEWEST_VALUES", 200)


@pytest.fixture(params=["whole", "searched"])
def head(request, monkeypatch):
    if request.param == "searched":
        for module in (scorer, snapshot):
            monkeypatch.setattr(module, "FEWEST_SEARCHED", 1)


@pytest.mark.parametrize("case", [vectors, texts, circle])
def test_learns_and_predicts_as_the_cpu_does(tmp_path, case, head, device):
    path, x = case(tmp_path)
    wanted = other_labels(path, x[:32])
    cpu = Classifier(path, threads=1).learn((x[:32], wanted), out=tmp_path / "cpu.onnx")
    own = Classifier(path, device).learn((x[:32], wanted), out=tmp_path / "own.onnx")
    got, expected = parts(own.path), parts(cpu.path)
    np.testing.assert_allclose(got.centres, expected.centres, atol=1e-4)
    np.testing.assert_equal(got.learnt.corrections.labels, expected.learnt.corrections.labels)
    rounding = 1e-4 + 1e-6 * got.learnt.slope
    for model in (own, Classifier(cpu.path, device), Classifier(own.path)):
        assert labels_of(model, x[:32]) == wanted
        assert_same(model.predict(x), cpu.predict(x), rounding)

    again = Classifier(cpu.path, device).learn((x[:32], ["newer"] * 32), out=tmp_path / "own.onnx")
    assert labels_of(again, x[:32]) == ["newer"] * 32
    assert len(parts(again.path).learnt.corrections) == len(expected.learnt.corrections)


@pytest.mark.parametrize(
    ("case", "dtype"), [(vectors, "int8"), (texts, "int8"), (texts, "float16"), (images, "int8")]
)
def test_a_model_is_quantised_there_and_goes_on_learning(tmp_path, case, dtype, device):
    (path, x), out = case(tmp_path), tmp_path / "q.onnx"
    wanted = other_labels(path, x[:8])
    Classifier(path).learn((x[:4], wanted[:4]), out=path)
    options = {"type": dtype, "device": device, "weights_only": True, "force": True}
    assert 0.999 < arctune.quantize(path, out, x, **options).cosine < 1
    assert any(value.dtype == dtype for value in training.weights(out).values())
    model, rounding = Classifier(out, device), 1e-4 + 1e-6 * parts(out).learnt.slope
    assert_same(model.predict(x), Classifier(out, threads=1).predict(x), rounding)
    assert labels_of(model.learn((x[:8], wanted), out=out), x[:8]) == wanted
    assert labels_of(Classifier(out), x[:8]) == wanted


def test_integer_products_that_were_made_for_a_cpu_run_there(tmp_path, device):
    (path, x), out = texts(tmp_path), tmp_path / "q.onnx"
    own = parts(path)
    weights = quantization.token_weights(own.embedder, quantization.layer_weights(own.embedder))
    assert weights
    own.embedder.CopyFrom(quantization.with_integer_products(own.embedder, weights))
    header = read_header(path)
    own.save(out, own.centres, header.classes, header.thresholds)
    model, wanted = Classifier(out, device), other_labels(out, x[:8])
    pairs = zip(model.predict(x), Classifier(out, threads=1).predict(x), strict=True)
    assert min(got.embedding @ cpu.embedding for got, cpu in pairs) > 0.999
    assert labels_of(model.learn((x[:8], wanted), out=out), x[:8]) == wanted
    assert labels_of(Classifier(out), x[:8]) == wanted


def test_a_gpu_is_asked_for_float32_only_where_corrections_are(tmp_path, head, monkeypatch):
    (path, x), asked, create = texts(tmp_path), [], runtime.create_session

    def on_the_cpu(model, device, *, tf32, **options):
        asked.append(tf32)
        return create(model, **options)

    gallery = scorer.Gallery
    monkeypatch.setattr(runtime, "create_session", on_the_cpu)
    monkeypatch.setattr(scorer, "on_kernel", lambda device: True)
    monkeypatch.setattr(scorer, "Gallery", lambda centres, _, **rest: gallery(centres, **rest))
    model = Classifier(path, "cuda")
    model.predict(x)
    model.learn((x[:1], ["new"]), out=path).predict(x)
    assert asked == [True, False, False]
