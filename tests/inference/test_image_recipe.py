"""models/image_identities.py, from a folder of images to a model that reads them by itself."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from arctune import Classifier
from arctune.data import open_dataset

Image = pytest.importorskip("PIL.Image", reason="needs the image extra")


def test_the_recipe_verifies_unseen_identities_and_its_model_enrols_them(tmp_path):
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "models" / "image_identities.py"))
    recipe["SETTINGS"]["epochs"] = 3
    random = np.random.default_rng(0)
    for identity in "abcde":
        (folder := tmp_path / "images" / identity).mkdir(parents=True)
        pattern = random.integers(0, 200, (6, 6), np.uint8)
        for number in range(6):
            noisy = pattern + random.integers(0, 30, (6, 6), np.uint8)
            Image.fromarray(noisy).save(folder / f"{number}.png")
    train, test = recipe["split_groups"](open_dataset(tmp_path / "images"))
    report = recipe["run"](train, test, tmp_path / "m.onnx")
    assert (report.verification.classes, report.verification.genuine_pairs) == (2, 30)
    assert report.history[-1].loss < report.history[0].loss

    model = Classifier(tmp_path / "m.onnx").enroll(test, out=tmp_path / "m.onnx")
    assert model.classes == list("abcde") and model.evaluate(tmp_path / "images").accuracy == 1
    assert model.predict(tmp_path / "images" / "e" / "0.png")[0].label == "e"
