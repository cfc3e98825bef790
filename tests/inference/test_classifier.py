"""Using an exported model, from Python and from the command line."""

import csv
import io
import json
import shutil

import numpy as np
import onnx
import pytest

import arctune
from arctune import Classifier, InputError
from arctune.cli import main
from support.training import cnn, run_stock, saved, sentences, stock_accuracy, transformer

NAMES = np.array(["=1+1", "b", "c", "new", "newer"])


def rows(classes, seed):
    labels = np.resize(classes, 40 * len(classes))
    x = np.eye(8)[labels] + 0.1 * np.random.default_rng(seed).standard_normal((len(labels), 8))
    return x.astype(np.float32), NAMES[labels]


@pytest.fixture(scope="module", params=[1, 2], ids=["one centre", "sub-centres"])
def trained(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("model") / "m.onnx"
    arctune.finetune(rows([0, 1, 2], 0), path, epochs=2, validation=0.2, sub_centres=request.param)
    return path


@pytest.fixture
def model(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, classes in (("known", [0, 1, 2]), ("new", [3, 4]), ("all", range(5))):
        np.savez(name, *rows(classes, 1))
    return Classifier(shutil.copy(trained, "m.onnx"))


def test_predictions_are_those_of_the_stock_runtime(model, device):
    x = np.random.default_rng(0).standard_normal((2100, 8), np.float32)
    embeddings, scores = run_stock(model.path, x=x)
    found = Classifier(model.path, device).predict(x, top=2)
    tolerance = 1e-6 if device == "cpu" else 1e-2  # a GPU multiplies with 10 mantissa bits
    named = [[model.classes.index(name) for name in one.classes] for one in found]
    for values in ([one.scores for one in found], np.take_along_axis(scores, np.array(named), 1)):
        np.testing.assert_allclose(values, -np.sort(-scores)[:, :2], atol=tolerance)
    np.testing.assert_allclose([one.embedding for one in found], embeddings, atol=tolerance)
    assert all((one.label is None) == (one.scores[0] < model.threshold) for one in found)


def test_evaluation_sets_unseen_classes_apart(model):
    found, (x, y) = model.evaluate("all.npz"), rows(range(5), 1)
    known = np.isin(y, model.classes)
    assert found.accuracy == stock_accuracy(model.path, y[known], x=x[known]) == 1
    assert (found.classification.unseen_rows, found.verification.genuine_pairs) == (80, 40 * 39)
    assert found.rejection.unknown_rejected > 0.9 and "'new', 'newer'" in found.notes[0]


def test_enrolment_adds_classes_and_keeps_the_other_scores(model):
    x, y = rows([0, 2, 3, 4], 2)
    larger = model.enroll("new.npz", remove=["b"], out="larger.onnx")
    assert larger.classes == ["=1+1", "c", "new", "newer"] and larger.threshold == model.threshold
    before, after = (run_stock(one.path, x=x)[1] for one in (model, larger))
    np.testing.assert_allclose(after[:, :2], before[:, [0, 2]], atol=1e-6)
    assert stock_accuracy("larger.onnx", y, x=x) > 0.97
    again = larger.enroll(rows([4], 3), remove=["newer"], out="larger.onnx")
    onnx.checker.check_model(again.path, full_check=True)
    assert len(onnx.load(again.path).graph.node) == len(onnx.load(model.path).graph.node)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("enroll m.onnx all.npz --out m.onnx", "already has '=1+1', 'b', 'c'"),
        ("enroll m.onnx --remove z --out m.onnx", "has no class 'z'"),
        ("enroll m.onnx --remove b --remove c --remove==1+1 --out m.onnx", "every class"),
        ("enroll m.onnx new.npz --out new.npz", "already uses"),
        ("predict m.onnx all.npz --out m.onnx", "already uses"),
        ("predict m.onnx --text hello", "the model takes features"),
        ("predict m.onnx narrow.npy --out p.csv", "shape [7], but the model takes [8]"),
        ("predict all.npz all.npz", "not a whole ONNX model"),
        ("predict cnn.onnx all.npz", "not a classifier"),
        ("threshold m.onnx known.npz --reject 0.9", "no rows of a class that the model lacks"),
        ("threshold m.onnx known.npz --accept 95", "as in 0.95"),
        ("threshold m.onnx --set nan --out m.onnx", "from -1 to 1"),
    ],
)
def test_a_refusal_is_one_line_and_changes_no_file(model, tmp_path, capsys, command, message):
    np.save("narrow.npy", np.ones((2, 7)))
    saved(cnn(), "cnn.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_the_threshold_is_calibrated_stored_and_cleared(model, capsys):
    def run(flags):
        assert main(["threshold", "m.onnx", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert run("all.npz --reject 0.5")["unknown_rejected"] == 0.5
    assert run("")["threshold"] == model.threshold
    assert run("known.npz --accept 0.75 --out m.onnx")["known_accepted"] == 0.75
    assert sum(one.accepted for one in Classifier("m.onnx").predict("known.npz")) == 90
    run("--clear --out m.onnx")
    assert Classifier("m.onnx").threshold is None


def test_predict_writes_csv_json_and_embeddings(model, capsys):
    assert main(["predict", "m.onnx", "known.npz", "--top", "9", "--embeddings", "e.npy"]) == 0
    table = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["class"] for row in table] == ["'=1+1", "b", "c"] * 40 and "score_3" in table[0]
    expected = run_stock("m.onnx", x=rows([0, 1, 2], 1)[0])[0]
    np.testing.assert_allclose(np.load("e.npy"), expected, atol=1e-6)
    assert main(["predict", "m.onnx", "known.npz", "--out", "p.jsonl"]) == 0
    assert (
        json.loads(model.path.with_name("p.jsonl").read_text().splitlines()[0])["class"] == "=1+1"
    )


def _table(delimiter):
    return lambda text: list(csv.DictReader(io.StringIO(text), delimiter=delimiter))


def _json_lines(text):
    return list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize(
    ("flags", "parse", "first"),
    [
        ("p.json", json.loads, "=1+1"),
        ("p.ndjson", _json_lines, "=1+1"),
        ("p.json --json", _json_lines, "=1+1"),
        ("p.TSV", _table("\t"), "'=1+1"),
        ("p.txt", _table(","), "'=1+1"),
    ],
)
def test_predict_writes_the_format_that_the_name_promises(model, flags, parse, first):
    assert main(["predict", "m.onnx", "known.npz", "--out", *flags.split()]) == 0
    table = parse(model.path.with_name(flags.split()[0]).read_text())
    assert [row["class"] for row in table] == [first, "b", "c"] * 40
    assert list(table[0]) == ["input", "class", "score", "accepted"]


def test_a_text_model_needs_only_its_own_file(tmp_path, capsys):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    (folder := tmp_path / "backbone").mkdir()
    out, (texts, labels) = tmp_path / "m.onnx", sentences()
    trained = arctune.finetune(
        (texts, labels), out, backbone=transformer(folder), eval=(texts, labels), epochs=3
    )
    shutil.rmtree(folder)
    assert Classifier(out).evaluate((texts, labels)).accuracy == trained.accuracy
    model = Classifier(out).enroll((["w39 w38"], ["other"]), out=out)
    assert model.predict(["w39 w38"])[0].scores[0] == pytest.approx(1, abs=1e-5)
    assert main(["predict", str(out), "--text", "w39 w38", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["class"] == "other"
    with pytest.raises(InputError, match="row 1"):
        model.predict(["w1", None])


def test_the_models_columns_are_features_whatever_their_names(tmp_path):
    train, new, out = (tmp_path / name for name in ("train.csv", "new.csv", "m.onnx"))
    train.write_text("class,fare,survived\n" + "1,80,1\n3,7,0\n1,71,1\n3,8,0\n2,60,1\n2,9,0\n")
    new.write_text("Fare,survived,cabin,class\n7,,4,3\n80,1,,1\n")
    arctune.finetune(train, out, epochs=1, read=arctune.data.ReadOptions(label_column="survived"))
    found = Classifier(out).predict(new)
    expected = run_stock(out, x=np.array([[3, 7], [1, 80]], "f"))[0]
    np.testing.assert_allclose([one.embedding for one in found], expected, atol=1e-6)
    assert [one.label for one in found] == ["0", "1"]
    assert Classifier(out).evaluate(train).accuracy == 1
    new.write_text("fare,age\n7,30\n")
    with pytest.raises(InputError, match=r"lacks feature columns.*'class'"):
        Classifier(out).predict(new)
