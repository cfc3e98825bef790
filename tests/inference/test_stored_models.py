"""Classifiers that commit fde615a exported, which do not name their parts."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from arctune import Classifier

FIXTURES = Path(__file__).parent / "fixtures"


def inputs(kind, folder):
    if kind == "features":
        return np.sin(np.arange(48, dtype="f") ** 2).reshape(4, 12)
    if kind == "text":
        pytest.importorskip("tokenizers", reason="needs the text extra")
        return ["w0 w7", "w1 w30 w9", "W2 unknown", "w5"]
    image = pytest.importorskip("PIL.Image", reason="needs the image extra")
    folder.mkdir()
    for n in range(4):
        pixels = np.arange(12 * 10 * 3).reshape(12, 10, 3) * (7 + n * n * 11) % 256
        image.fromarray(pixels.astype("B")).save(folder / f"{n}.png")
    return folder


@pytest.mark.parametrize("kind", ["features", "text", "images"])
def test_a_stored_model_predicts_as_it_did_and_can_be_written_again(kind, tmp_path):
    expected = json.loads((FIXTURES / "predictions_v1.json").read_text())[kind]
    data, old = inputs(kind, tmp_path / "images"), Classifier(FIXTURES / f"{kind}_v1.onnx")
    new = old.with_threshold(old.threshold, out=tmp_path / "new.onnx")
    for model in (old, new):
        for found, (classes, scores, accepted) in zip(
            model.predict(data, 3), expected, strict=True
        ):
            assert (list(found.classes), found.accepted) == (classes, accepted)
            np.testing.assert_allclose(found.scores, scores, atol=1e-5)
    before, after = (onnx.load(model.path).graph.node for model in (old, new))
    assert len(after) == len(before)
    assert any("arctune.unscaled_embedding" in node.output for node in after)
