"""Image models whose preprocessing is in their graph."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import arctune
from arctune import Classifier, InputError
from support import training

FIXTURES = Path(__file__).parent / "fixtures"


def photos(folder, names="abc", count=18):
    """Stripes of three kinds, in many sizes."""
    random = np.random.default_rng(len(names))
    for number, (x, label) in enumerate(zip(*training.stripes(count), strict=True)):
        path = folder / names[label % len(names)] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (x.transpose(1, 2, 0) * 50 + 128).clip(0, 255).astype("B")
        Image.fromarray(pixels).resize(random.integers(6, 40, 2).tolist()).save(path)
    return folder


def embeddings(model, rows):
    return np.stack([found.embedding for found in Classifier(model).predict(rows)])


def record(path):
    entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return json.loads(entries["preprocessing"])


@pytest.mark.parametrize("batch", ["n", 2])
def test_every_command_takes_a_model_of_raw_pixels(tmp_path, batch):
    data, plain, raw = photos(tmp_path / "data"), tmp_path / "a.onnx", tmp_path / "raw.onnx"
    backbone = training.saved(training.cnn(batch), tmp_path / "cnn.onnx")
    arctune.finetune(data, plain, backbone=backbone, tune="head", epochs=1)
    found = arctune.quantize(plain, raw, data, type="float32", raw_pixels=True)
    assert found.agreement == 1
    assert found.after.accuracy == Classifier(raw).evaluate(data).accuracy == found.before.accuracy
    expected = embeddings(plain, data)
    np.testing.assert_allclose(embeddings(raw, data), expected, atol=5e-3)
    pixels = np.asarray(Image.open(data / "a" / "0.png"))
    stock = training.run_stock(raw, pixels=np.stack([pixels, pixels]))[0]
    np.testing.assert_allclose(stock[0], expected[0], atol=5e-3)
    assert (record(raw)["version"], record(plain)["version"]) == (3, 1)
    with pytest.raises(InputError, match="raw pixels already"):
        arctune.quantize(raw, tmp_path / "twice.onnx", raw_pixels=True)

    model = Classifier(raw).with_threshold(0.5, out=raw)
    assert model.enroll(photos(tmp_path / "new", "d", 2), out=raw).classes == list("abcd")
    image = data / "b" / "1.png"
    learnt = model.learn(([str(image)], ["a"]), out=tmp_path / "learnt.onnx")
    assert learnt.predict(image)[0].label == "a"
    arctune.finetune(data, raw, start_from=raw, eval=data, tune="last", epochs=1, validation=0)
    assert record(raw)["raw_input"] == "pixels"
    assert np.abs(embeddings(raw, data) - expected).max() > 0
    arctune.finetune(data, plain, backbone=raw, tune="head", epochs=1)
    assert "raw_input" not in record(plain)
    np.testing.assert_allclose(embeddings(plain, data), embeddings(raw, data), atol=5e-3)


def test_a_stored_model_of_raw_pixels_and_int8_centres_opens_whole(tmp_path):
    """It is `images_v1.onnx`, with the preprocessing in its graph and its centres rounded."""
    data, stored = photos(tmp_path / "data", count=4), Classifier(FIXTURES / "raw_pixels_v3.onnx")
    expected = Classifier(FIXTURES / "images_v1.onnx").predict(data, 3)
    for model in (stored, stored.with_threshold(0.1, out=tmp_path / "again.onnx")):
        for got, wanted in zip(model.predict(data, 3), expected, strict=True):
            np.testing.assert_allclose(got.scores, wanted.scores, atol=0.01)
        assert training.weights(model.path)["arctune.narrow_centres"].dtype == np.int8


def test_images_of_more_than_8_bits_are_refused(tmp_path):
    for number in range(6):
        path = tmp_path / "data" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 4096, (8, 8), "u2")).save(path)
    backbone = training.saved(training.cnn(), tmp_path / "cnn.onnx")
    arctune.finetune(
        tmp_path / "data", tmp_path / "a.onnx", backbone=backbone, epochs=0, tune="head"
    )
    with pytest.raises(InputError, match="uint16 images"):
        arctune.quantize(tmp_path / "a.onnx", tmp_path / "raw.onnx", raw_pixels=True)
