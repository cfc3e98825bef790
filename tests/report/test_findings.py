"""What the report finds in a run: classes, rows, recipes, the gain and advice."""

import json
import math
import pickle

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

import arctune
from arctune import report
from arctune.data import PreprocessOptions
from arctune.report import Report
from arctune.report.advice import next_steps
from support.training import cnn, saved, sentences, transformer

MARKUP = "<script>\x1b[2J"


def test_precision_and_recall_match_scikit_learn():
    labels, predicted = np.random.default_rng(0).integers(0, 6, (2, 200))
    precision, recall, f1, _ = precision_recall_fscore_support(labels, predicted)
    found = report.classification(labels, predicted, list("abcdefg")).classes
    order = np.argsort(f1)
    assert [each.name for each in found] == ["abcdef"[number] for number in order]
    assert [each.precision for each in found] == pytest.approx(precision[order])
    assert [each.recall for each in found] == pytest.approx(recall[order])


def test_of_very_many_classes_the_worst_are_kept():
    labels = np.arange(50_000)
    scored = report.classification(labels, labels.clip(max=49_998), [f"c{n}" for n in labels])
    assert (len(scored.classes), scored.class_count) == (10_000, 50_000)
    assert (scored.classes[0].name, scored.classes[0].precision) == ("c49999", None)
    page = Report("m", classification=scored).to_html()
    assert "The worst 200 of 50,000" in page and len(page) < 60_000


@pytest.mark.parametrize(
    ("won", "lost", "copies", "clear"),
    [(5, 0, 1, False), (6, 0, 1, True), (30, 20, 1, False), (1, 9, 1, True), (2, 0, 20, False)],
)
def test_only_a_gain_beyond_the_noise_is_a_headline(won, lost, copies, clear):
    # Both baselines answer 0. The model is right where they are wrong, and the other way round.
    x = np.c_[np.ones(won + lost), np.linspace(0, 0.5, won + lost)].repeat(copies, 0)
    labels, predicted = np.repeat([1, 0], [won * copies, lost * copies]), np.ones(len(x), int)
    base = report.baselines(np.eye(2), np.arange(2), x, labels, predicted)
    ways = sum(math.comb(won + lost, n) for n in range(min(won, lost) + 1))
    assert base.gain.p_value == pytest.approx(2 * ways / 2 ** (won + lost))
    scored = report.classification(labels, predicted, "ab")
    page = Report("m", classification=scored, baselines=base).to_html()
    assert ("points against" in page, "within the noise" in page) == (clear, not clear)


def test_texts_are_quoted_with_their_line(tmp_path):
    texts, labels = sentences(120)
    texts = [f"w{label} " * 20 + text for text, label in zip(texts, labels, strict=True)]
    texts[7], labels[7] = f"{texts[7]} {MARKUP}", 0
    file, out = tmp_path / "train.csv", tmp_path / "m.onnx"
    file.write_text("\n".join(["text,label", *map("{},{}".format, texts, labels)]))
    found = arctune.finetune(file, out, backbone=transformer(tmp_path), tune="head", epochs=1)
    values = pickle.loads(pickle.dumps(found)).to_dict()
    (row,) = values["suspects"]["examples"]
    assert (row["place"], row["text"], row["predicted"]) == (f"{file}, line 9", texts[7], "1")
    assert [r["name"] for r in values["recipes"]["tried"] if r["kept"]] == [found.facts["kept"]]
    assert 0 < found.recipes.rows <= 120 and "mislabelled" in found.advice[0]

    scored = arctune.Classifier(out).evaluate(file)
    assert [(each.place, each.text) for each in scored.mistakes] == [(row["place"], texts[7])]
    assert scored.preprocessing == found.preprocessing and found.preprocessing["kind"] == "text"
    for shown in (found, scored):
        page = shown.to_html()
        assert r"&lt;script&gt;\x1b[2J" in page and "<script" not in page
        assert "some of your texts" in page and r"<script>\x1b[2J" in shown.to_text()


def test_thumbnails_are_in_the_page_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for row in range(60):
        (folder := tmp_path / "photos" / "rgb"[row % 3]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 60, (8, 8, 3), np.uint8)
        pixels[..., row % 3 if row else 1] += 180
        Image.fromarray(pixels).save(folder / f"{row}.png")
    options = {"backbone": saved(cnn(), "cnn.onnx"), "tune": "head", "epochs": 1}
    found = arctune.finetune("photos", "m.onnx", eval="photos", **options)
    monkeypatch.chdir("photos")
    page = pickle.loads(pickle.dumps(found)).to_html()
    assert page.count('<img src="data:image/jpeg') == 2 and "some of your images" in page
    assert found.to_dict()["mistakes"][0].keys() == {"place", "label", "predicted", "score", "text"}
    assert "base64" not in json.dumps(found.to_dict())
    (tmp_path / "photos/r/0.png").unlink()
    assert "<img" not in found.to_html() and "0.png" in found.to_html()


def test_advice_follows_the_evidence(tmp_path):
    def advice(data, **options):
        found = arctune.finetune(data, tmp_path / "m.onnx", tune="head", epochs=1, **options)
        return " ".join(found.advice)

    texts, labels = sentences()
    backbone, short = transformer(tmp_path), PreprocessOptions(max_length=3)
    assert advice((texts, labels), backbone=backbone) == ""
    labels[:3] = 9
    given = advice((texts, labels), backbone=backbone, preprocess=short)
    assert "fewer than 10: '9'." in given and "cut after 3 tokens" in given


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_more_effort_is_advised_where_the_budget_left_something_out(device):
    assert not next_steps(Report("m", {"device": device}))
    (step,) = next_steps(Report("m", {"device": device, "untried": "the last two blocks"}))
    assert "--effort" in step and "two blocks" in step and ("GPU" in step) == (device == "cpu")
