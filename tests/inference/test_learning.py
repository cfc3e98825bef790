"""`learn`: corrections take effect, the rest stays, and the file keeps what it says."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from arctune import Classifier, InputError, finetune, runtime
from arctune.cli import main
from arctune.inference import learning
from arctune.model.export import read_header, read_parts
from support import training

FIXTURES = Path(__file__).parent / "fixtures"
WIDTH = 48
CENTRES = np.random.default_rng(0).standard_normal((30, WIDTH), np.float32)
KNOWN, STRANGERS = np.arange(20), np.arange(20, 30)


def draw(classes, each, seed, noise=1.7):
    labels = np.repeat(classes, each)
    offsets = np.random.default_rng(seed).standard_normal((len(labels), WIDTH), np.float32)
    return CENTRES[labels] + noise * offsets, np.array([f"class {n}" for n in labels])


def labels_of(model, x):
    return [found.label for found in model.predict(x)]


def accuracy(model, data):
    return np.mean([found.classes[0] for found in model.predict(data[0])] == data[1])


def accepted(model, classes, noise=1.7):
    return np.mean([found.accepted for found in model.predict(draw(classes, 60, 9, noise)[0])])


def mistakes(model, data):
    wrong = [found.classes[0] for found in model.predict(data[0])] != data[1]
    return data[0][wrong], data[1][wrong]


def parts(model):
    return read_parts(model.path, read_header(model.path))


def holds(path, embeddings):
    """Whether the file's bytes have the start of any of these rows, as it would store them."""
    data = Path(path).read_bytes()
    return any(row[:6].astype(t).tobytes() in data for row in embeddings for t in ("f2", "f4"))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    quick = {"epochs": 0, "tune": "head"}
    finetune(draw(KNOWN, 40, 1), folder / "plain.onnx", **quick)
    finetune(draw(KNOWN, 40, 1), folder / "sub.onnx", sub_centres=3, memory=4, **quick)
    finetune(draw(KNOWN, 5, 1), folder / "few.onnx", memory=5, **quick)
    return folder


@pytest.fixture(autouse=True)
def files(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["plain.onnx", "sub.onnx"])
def test_mistakes_become_right_and_the_rest_stays(name, device):
    model, test = Classifier(name, device), draw(KNOWN, 100, 2)
    x, y = (values[:30] for values in mistakes(model, draw(KNOWN, 100, 3)))
    before = accuracy(model, test), accepted(model, KNOWN), accepted(model, STRANGERS)
    assert len(y) == 30
    for rows in np.split(np.arange(30), 6):
        model.learn((x[rows], y[rows]), out=name)
    assert labels_of(model, x) == list(y)
    assert accuracy(model, test) >= before[0] - 0.005
    assert accepted(model, KNOWN) == pytest.approx(before[1], abs=0.02)
    assert accepted(model, STRANGERS) <= before[2] + 0.03

    near = x + 0.2 * np.random.default_rng(0).standard_normal(x.shape, np.float32)
    scores = training.run_stock(name, x=near)[1]
    assert [model.classes[n] for n in scores.argmax(1)] == list(y)
    assert {node.domain for node in onnx.load(name).graph.node} == {""}


def test_a_model_of_few_rows_catches_up_with_training_afresh():
    model, test, given = Classifier("few.onnx"), draw(KNOWN, 100, 2), [draw(KNOWN, 5, 1)]
    before = accuracy(model, test)
    for seed in range(10, 16):
        given.append(mistakes(model, draw(KNOWN, 10, seed)))
        model.learn(given[-1], out="few.onnx")
    rows = tuple(map(np.concatenate, zip(*given, strict=True)))
    afresh = finetune(rows, "afresh.onnx", eval=test, epochs=0).accuracy
    assert accuracy(model, test) > max(before + 0.04, afresh - 0.01)
    assert accuracy(model, given[0]) == 1 and accepted(model, KNOWN) > 0.92


@pytest.mark.parametrize("name", ["plain.onnx", "sub.onnx", "few.onnx"])
def test_the_latest_label_holds(name):
    model, x = Classifier(name), draw([0], 1, 1)[0]  # a training row, which `few` remembers
    for label in ("class 1", "class 2", "typo", "class 0", "class 1"):
        assert labels_of(model.learn((x, [label]), out=name), np.r_[x, x + 0.01]) == [label] * 2
    model.learn((x.repeat(3, 0), ["class 3", "class 3", "class 4"]), out=name)
    assert labels_of(model, x) == ["class 4"]
    assert "typo" not in labels_of(model, draw(KNOWN, 20, 2)[0])
    assert labels_of(model.enroll((x, ["enrolled"]), out=name), x) == ["enrolled"]
    assert labels_of(model.learn((x, ["class 5"]), out=name), x) == ["class 5"]


def test_a_row_counts_once_however_often_it_is_given():
    x, y = draw([0], 1, 2, noise=0.5)
    model = Classifier("plain.onnx")
    assert labels_of(model, x) == list(y)
    once = parts(model.learn((x, y), out="plain.onnx"))
    for _ in range(3):
        again = parts(model.learn((x.repeat(50, 0), y.repeat(50)), out="plain.onnx"))
    np.testing.assert_allclose(again.centres, once.centres, atol=1e-6)
    assert len(again.learnt.corrections) == 1


def test_a_remembered_row_beside_a_correction_stays_right():
    x, y = draw([0], 1, 1)
    beside = x + 0.3 * np.random.default_rng(0).standard_normal(x.shape, np.float32)
    model = Classifier("few.onnx").learn((beside, ["class 1"]), out="few.onnx")
    assert labels_of(model, np.r_[x, beside]) == [y[0], "class 1"]


@pytest.mark.parametrize("name", ["plain.onnx", "sub.onnx"])
def test_a_new_class_grows_row_by_row_as_if_enrolled_at_once(name):
    (x, y), model = draw([25], 12, 2), Classifier(name)
    enrolled = model.enroll((x, y), out="enrolled.onnx")
    for row in range(12):
        model.learn((x[[row]], y[[row]]), out=name)
    assert model.classes == enrolled.classes
    assert (parts(model).centres[-1] @ parts(enrolled).centres[-1, 0]).min() > 0.98
    assert accepted(model, [25]) > 0.88
    factors = [read_header(one.path).thresholds.factors["class 25"] for one in (model, enrolled)]
    assert factors[0] == pytest.approx(factors[1], abs=1e-3)


def test_the_kept_rows_are_bounded_and_the_needed_ones_stay(monkeypatch):
    monkeypatch.setattr(learning, "MOST_CORRECTIONS", 200)
    monkeypatch.setattr(learning, "_AFTER_EVICTION", 150)
    model, first = Classifier("few.onnx"), draw(KNOWN, 20, 2)
    assert labels_of(model.learn(first, out="few.onnx"), first[0]) == list(first[1])
    assert len(parts(model).learnt.corrections) < 100
    empty = Path("plain.onnx").stat().st_size
    for seed in range(3, 8):  # wrong labels, so that every row is needed
        x, y = draw(KNOWN, 6, seed)
        assert labels_of(model.learn((x, y[::-1]), out="few.onnx"), x) == list(y[::-1])
        rows = 200 * (4 * WIDTH + 8) + 5 * 20 * (2 * WIDTH + 8)
        assert model.path.stat().st_size < empty + rows + 2000
    assert len(parts(model).learnt.memory) == 100


def test_removing_a_class_removes_its_rows_from_the_bytes():
    model = Classifier("few.onnx").learn(draw([3, 4, 25], 8, 2), out="few.onnx")
    learnt = parts(model).learnt
    rows = learnt.corrections + learnt.memory
    gone = np.isin(rows.labels, [model.classes.index(n) for n in ("class 3", "class 25")])
    assert all(holds("few.onnx", [row]) for row in rows.embeddings)
    model.enroll(remove=["class 3", "class 25"], out="few.onnx")
    assert not holds("few.onnx", rows.embeddings[gone])
    assert b"class 25" not in model.path.read_bytes()
    x, y = draw([3, 4, 25], 8, 2)
    assert labels_of(model, x[8:16]) == list(y[8:16])


def test_finetune_keeps_rows_only_when_asked():
    x, y = draw(KNOWN, 5, 1)
    finetune((x, y), "none.onnx", epochs=1, validation=0)
    finetune((x, y), "some.onnx", epochs=1, validation=0, memory=2)
    embeddings, scores = training.run_stock("none.onnx", x=x)
    np.testing.assert_array_equal(training.run_stock("some.onnx", x=x)[1], scores)
    names = [tensor.name for tensor in onnx.load("none.onnx").graph.initializer]
    assert not [name for name in names if "memory" in name or "corrections" in name]
    assert not holds("none.onnx", embeddings)
    memory = parts(Classifier("some.onnx")).learnt.memory
    assert list(np.bincount(memory.labels)) == [2] * 20
    cosines = memory.embeddings.astype("f") @ embeddings.T
    assert cosines.max(1) == pytest.approx(1, abs=1e-3)
    assert list(y[cosines.argmax(1)]) == [Classifier("some.onnx").classes[n] for n in memory.labels]


def test_other_commands_keep_the_corrections(capfd):
    x, y = draw(KNOWN, 1, 2)
    model = Classifier("few.onnx").learn((x, y[::-1]), out="few.onnx")
    model.with_threshold(0.9, out="few.onnx").enroll(draw([25], 3, 2), out="few.onnx")
    everything = draw([*KNOWN, 25], 10, 3)
    finetune(everything, "on.onnx", start_from="few.onnx", epochs=3, validation=0, progress=False)
    assert labels_of(Classifier("on.onnx"), x) == list(y[::-1])
    assert len(parts(Classifier("on.onnx")).learnt.memory) == 100
    assert capfd.readouterr().err == ""


def test_a_model_that_serves_as_a_backbone_passes_on_no_rows():
    model = Classifier("few.onnx").learn(draw(KNOWN, 1, 2), out="few.onnx")
    rows = parts(model).learnt.corrections + parts(model).learnt.memory
    outputs = {"out": "on.onnx", "embedding_out": "alone.onnx"}
    finetune(draw(STRANGERS, 5, 3), backbone="few.onnx", tune="head", epochs=0, **outputs)
    assert not any(holds(path, rows.embeddings) for path in outputs.values())


def test_a_trained_backbone_leaves_stale_rows_behind():
    images, labels = training.stripes()
    settings = {"tune": "all", "epochs": 1, "validation": 0}
    training.saved(training.cnn(), "cnn.onnx")
    finetune((images, labels), "m.onnx", backbone="cnn.onnx", memory=2, **settings)
    model = Classifier("m.onnx")
    embeddings = np.stack([found.embedding for found in model.predict(images)])
    assert (parts(model).learnt.memory.embeddings @ embeddings.T).max(1).min() > 0.999
    model.learn((images[:1], labels[-1:]), out="m.onnx")
    report = finetune((images, labels), "m.onnx", start_from="m.onnx", **settings)
    assert "no longer fit" in " ".join(report.notes)
    assert not len(parts(Classifier("m.onnx")).learnt.memory)


def test_updates_in_place_all_take_effect():
    x, y = draw(KNOWN[:4], 1, 2)
    runs = [
        threading.Thread(
            target=Classifier("plain.onnx").learn,
            args=[(x[[n]], [f"new {n}"])],
            kwargs={"out": "plain.onnx"},
        )
        for n in range(len(y))
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for run in runs:
            step(run)
    assert labels_of(Classifier("plain.onnx"), x) == [f"new {n}" for n in range(4)]


def test_the_command(capsys):
    x, y = draw([0, 25], 2, 2)
    np.savez("rows.npz", x=x, y=y)
    assert main(["learn", "plain.onnx", "rows.npz", "--out", "plain.onnx", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"rows": 4, "classes": 21, "added": 1}
    assert labels_of(Classifier("plain.onnx"), x) == list(y)
    assert main(["learn", "plain.onnx", "rows.npz", "--out", "rows.npz"]) == 1


@pytest.mark.parametrize("row", [np.zeros(WIDTH), np.full(WIDTH, np.nan), np.ones(3)])
def test_a_bad_row_changes_nothing(row):
    before = Path("plain.onnx").read_bytes()
    with pytest.raises(InputError):
        Classifier("plain.onnx").learn((row[None], ["class 0"]), out="plain.onnx")
    assert Path("plain.onnx").read_bytes() == before


@pytest.mark.parametrize("name", ["features_v1.onnx", "learnt_1.onnx"])
def test_stored_models_learn(name):
    x, model = np.sin(np.arange(48, dtype="f") ** 2).reshape(4, 12), Classifier(FIXTURES / name)
    if name == "learnt_1.onnx":
        assert labels_of(model, x[:2]) == ["class 1", "new"]
        assert (len(parts(model).learnt.memory), parts(model).learnt.memory_limit) == (2, 2)
    wanted = ["class 2", "class 0", "newer", "class 1"]
    assert labels_of(model.learn((x, wanted), out="out.onnx"), x) == wanted
    session = runtime.create_session("out.onnx", kernels=False)
    assert [value.name for value in session.get_outputs()] == ["embedding", "scores"]


@pytest.mark.parametrize(
    ("key", "value"),
    [("learnt", '{"format": 2}'), ("learnt", "[]"), ("class_rows", '{"usual": -1, "others": {}}')],
)
def test_a_newer_or_damaged_record_is_refused(key, value):
    model = onnx.load("few.onnx")
    next(entry for entry in model.metadata_props if entry.key == key).value = value
    onnx.save(model, "few.onnx")
    with pytest.raises(InputError, match=f"has learnt cannot be read: '{key}'"):
        Classifier("few.onnx").learn(draw([0], 1, 2), out="out.onnx")
