"""Bundles of older, narrow and raw-pixel models, and what their states keep."""

import numpy as np
import onnx
import pytest

import arctune
from support import REPOSITORY, bundles, training

STORED = REPOSITORY / "tests/inference/fixtures"
TEXTS = ["w0 w7", "w1 w30 w9", "W2 unknown", "w5 w5 w3 w11 w2"]


def rows_for(name, folder):
    if "text" in name:
        return TEXTS
    if "features" in name or "learnt" in name:
        return np.sin(np.arange(48, dtype="f") ** 2).reshape(4, 12)
    image = pytest.importorskip("PIL.Image", reason="needs the image extra")
    folder.mkdir()
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), "B")):
        image.fromarray(pixels).resize((21, 13)).save(folder / f"{n}.png")
    return folder


def input_names(path):
    return [value.name for value in onnx.load(path).graph.input]


def check_there_and_back(model, rows, tune, tmp_path, rounding=1e-3):
    arctune.bundle(model, tmp_path / "b", tune=tune, batch_size=4)
    learner, feeds = arctune.Learner(tmp_path / "b", tmp_path / "state"), bundles.feeds(model, rows)
    bundles.assert_same(learner.predict(feeds, 3), arctune.Classifier(model).predict(rows, 3), 1e-3)
    wanted = ["new", *learner.classes[:2], "newer"]
    learner.add(feeds, wanted)
    learner.train()
    learner.save()
    back = arctune.unbundle(model, tmp_path / "state", tmp_path / "back.onnx").predict(rows, 3)
    assert [found.label for found in back] == wanted
    bundles.assert_same(learner.predict(feeds, 3), back, rounding)


@pytest.mark.parametrize(
    ("name", "tune"),
    [
        ("features_v1", "head"),
        ("learnt_1", "projection"),
        ("text_v1", "head"),
        ("images_v1", "head"),
        ("raw_pixels_v3", "head"),
        ("raw_pixels_v3", "all"),
    ],
)
def test_stored_models(name, tune, tmp_path):
    rows = rows_for(name, tmp_path / "x")
    rounding = 0.01 if "raw" in name else 1e-3  # that model stores its centres in int8
    check_there_and_back(STORED / f"{name}.onnx", rows, tune, tmp_path, rounding)
    assert input_names(tmp_path / "back.onnx") == input_names(STORED / f"{name}.onnx")


@pytest.mark.parametrize(("kind", "tune"), [("int8", "head"), ("float16", "projection")])
def test_narrow_models(kind, tune, tmp_path):
    narrow = tmp_path / "narrow.onnx"
    arctune.quantize(bundles.text_model(tmp_path), narrow, type=kind, force=True)
    check_there_and_back(narrow, TEXTS, tune, tmp_path)


def test_a_removed_class_leaves_nothing_of_its_rows_in_the_file(tmp_path):
    model, (texts, _) = bundles.text_model(tmp_path), training.sentences(6, seed=1)
    arctune.bundle(model, tmp_path / "b", tune="last", batch_size=4)
    saved = []
    for name, rows in (("pear", texts[3:4]), ("secret", texts[4:])):  # neither may show
        learner = arctune.Learner(tmp_path / "b", tmp_path / name)
        learner.add(bundles.feeds(model, texts[:3]), ["kept"] * 3)
        learner.add(bundles.feeds(model, rows), [name] * len(rows))
        learner.remove(name)
        learner.save()
        saved.append((tmp_path / name).read_bytes())
    assert saved[0] == saved[1] and learner.examples == 3
