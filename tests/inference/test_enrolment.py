"""The thresholds of enrolled classes."""

import numpy as np
import pytest

from arctune import Classifier, report
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.inference import scorer
from arctune.model.backbone import identity_model
from arctune.model.export import Thresholds, read_header, save_classifier

WIDTH = 96
CENTRES = np.random.default_rng(0).standard_normal((60, WIDTH), np.float32)
OLD, NEW, STRANGERS = np.split(np.arange(60), 3)


def draw(classes, each, seed, noise=1.0):
    labels = np.repeat(classes, each)
    offsets = np.random.default_rng(seed).standard_normal((len(labels), WIDTH), np.float32)
    return CENTRES[labels] + noise * offsets, labels


def accepted(model, classes, noise=1.0):
    return np.mean([one.accepted for one in model.predict(draw(classes, 50, 9, noise)[0])])


def save(path, with_threshold=True):
    metadata = FeaturePreprocessor("x", "float32", (WIDTH,)).metadata()
    if with_threshold:
        scores = scorer.score_embeddings(draw(OLD, 100, 1)[0], CENTRES[OLD, None])[1]
        metadata |= Thresholds(
            found := report.calibrate_threshold(scores[:, 0]), trained=found
        ).metadata()
    save_classifier(path, identity_model((WIDTH,)), CENTRES[OLD], list(map(str, OLD)), metadata)
    return Classifier(path)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("rows", "copies", "jitter"),
    [
        (1, 1, 0),
        (2, 1, 0),
        (5, 1, 0),
        (100, 1, 0),
        (600, 1, 0),
        (1, 40, 0),
        (1, 600, 0.02),
        (5, 20, 0.02),
    ],
)
def test_new_rows_are_accepted_and_strangers_are_not(model, rows, copies, jitter):
    x, y = (np.repeat(part, copies, axis=0) for part in draw(NEW, rows, 2))
    x += jitter * np.random.default_rng(3).standard_normal(x.shape, np.float32)
    larger = model.enroll((x, y), out="more.onnx")
    assert 0.92 < accepted(larger, NEW) < 0.995
    assert accepted(larger, STRANGERS) < 0.03
    assert accepted(larger, OLD) == accepted(model, OLD) and larger.threshold == model.threshold


@pytest.mark.parametrize("rows", [5, 100])
def test_a_class_that_is_looser_than_the_trained_ones_is_accepted(model, rows):
    larger = model.enroll(draw(NEW, rows, 2, noise=1.4), out="more.onnx")
    assert accepted(larger, NEW, 1.4) > 0.92 and accepted(larger, STRANGERS, 1.4) < 0.05


def test_copies_of_one_row_do_not_pull_the_centre(model):
    x, y = draw(NEW[:1], 5, 2)
    repeated = np.r_[0:5, [0] * 100]
    plain = model.enroll((x, y), out="a.onnx").predict(x)
    found = model.enroll((x[repeated], y[repeated]), out="b.onnx").predict(x)
    np.testing.assert_allclose([p.scores for p in found], [p.scores for p in plain], atol=1e-5)


def test_calibration_evaluation_and_prediction_agree(model):
    larger, data = model.enroll(draw(NEW, 1, 2), out="more.onnx"), draw(np.arange(60), 20, 4)
    for asked in ({"accept": 0.5}, {"reject": 1.0}):
        found = larger.calibrate(data, **asked)
        stored = larger.with_threshold(found.threshold, out="set.onnx")
        passed = np.array([one.accepted for one in stored.predict(data[0])])
        assert stored.evaluate(data).rejection == found
        assert (
            passed[data[1] < 40].mean()
            == found.known_accepted
            == asked.get("accept", found.known_accepted)
        )
        assert (~passed[data[1] >= 40]).mean() == found.unknown_rejected == 1
    assert accepted(larger.with_threshold(-1, out="set.onnx"), STRANGERS) == 1


@pytest.mark.parametrize("between", [None, 0.9])
def test_the_order_of_enrolling_and_setting_a_threshold_does_not_matter(model, between):
    data = draw(NEW, 3, 2)
    model.enroll(data, out="a.onnx")
    other = model.with_threshold(between, out="b.onnx").enroll(data, out="b.onnx")
    assert other.threshold == between
    other.with_threshold(model.threshold, out="b.onnx")
    first, second = (read_header(model.path.with_name(n)).thresholds for n in ("a.onnx", "b.onnx"))
    assert first == second


def test_a_removed_class_leaves_no_threshold_behind(model):
    larger = model.enroll(draw(NEW[:2], 1, 2), out="more.onnx")
    before = read_header(larger.path).thresholds.factors
    larger.enroll(draw(NEW[:1], 50, 3), remove=["20", "21"], out="more.onnx")
    after = read_header(larger.path).thresholds.factors
    assert list(after) == ["20"] and after["20"] > before["20"] + 0.2


def test_a_model_without_a_threshold_gets_none_until_it_is_calibrated(tmp_path):
    path = tmp_path / "m.onnx"
    model = save(path, with_threshold=False).enroll(draw(NEW, 3, 2), out=path)
    assert model.threshold is None and accepted(model, STRANGERS) == 1
    model.with_threshold(model.calibrate(draw(OLD, 50, 4)).threshold, out=path)
    assert accepted(model, NEW) > 0.9 and accepted(model, STRANGERS) < 0.03


def test_enrolling_scores_no_row(model, monkeypatch):
    monkeypatch.delattr(scorer, "top_classes")
    assert len(model.enroll(draw(NEW, 2, 2), out="more.onnx").classes) == 40
