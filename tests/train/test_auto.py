"""`--tune auto`, and what every training takes from it: AdamW's rate, names and suspects."""

import numpy as np
import onnx
import pytest

import arctune
from arctune import Classifier, cli
from arctune.autodiff import Builder
from arctune.data.labels import names_as_words
from arctune.graph.edits import with_weights
from arctune.train import plan, selection
from arctune.train.checkpoint import Checkpoint
from arctune.train.split import Split
from arctune.train.training import Training
from support import training
from support.training import WORDS, changed, run_stock, saved, sentences, stripes
from train.test_checkpoints import interrupt

pytest.importorskip("tokenizers")


def one_fold(labels, rows, distinct=1.0):
    """It holds out `rows`, whose classes all weigh the same."""
    counts = np.bincount(labels[rows])
    weights, unused = 1 / len(counts) / counts[labels[rows]], np.empty((0, 2), int)
    shares = np.full(labels.max() + 1, distinct)
    return Split(rows, 0 * rows, rows, weights, unused, shares, np.array([True]))


def tried(report):
    return [candidate.name for candidate in report.recipes.tried]


def test_the_backbone_is_trained_where_that_pays(device, encoder, out, capsys):
    report = arctune.finetune(
        sentences(150), out, backbone=encoder, eval=sentences(300, 1), device=device
    )
    frozen = arctune.finetune(
        sentences(150),
        out.with_name("frozen.onnx"),
        backbone=encoder,
        eval=sentences(300, 1),
        tune="projection",
    )
    assert report.facts["kept"] == "backbone all" and report.facts["optimiser"] == "adamw"
    assert 1 - report.accuracy < (1 - frozen.accuracy) / 2 and "table" in changed(encoder, out)
    assert report.rejection.known_accepted > 0.85 and "untried" not in report.facts
    assert "Trying: class means; projection; backbone all" in capsys.readouterr().err


def test_the_budget_decides_how_many_blocks_train(encoder, out, monkeypatch):
    monkeypatch.setattr(plan, "_CPU", plan._Processor(1e8, 0, 1e9))
    reports = [arctune.finetune(sentences(), out, backbone=encoder, effort=e) for e in (0, 0.7, 2)]
    assert [tried(report)[-1].partition(":")[0] for report in reports] == [
        "projection",
        "backbone last",
        "backbone all",
    ]
    untried = [report.facts.get("untried") for report in reports]
    assert untried == ["training the backbone", "the earlier blocks", None]


@pytest.mark.parametrize("settings", [{"epochs": 3}, {"hidden": 8}, {"validation": 0.3}])
def test_settings_that_describe_one_training_leave_the_backbone_frozen(encoder, out, settings):
    assert (
        tried(arctune.finetune(sentences(), out, backbone=encoder, **settings))[-1] == "projection"
    )
    assert not changed(encoder, out)


def test_a_backbone_that_fails_to_train_costs_no_model(encoder, out, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to allocate")

    monkeypatch.setattr(Training, "_probe", fail)
    report = arctune.finetune(sentences(), out, backbone=encoder)
    assert "given up: The device ran out of memory" in report.notes[-1]
    assert not changed(encoder, out) and len(report.history) == report.facts["epochs"]


def test_resuming_in_any_trial_gives_the_same_bits(encoder, out, monkeypatch):
    arctune.finetune(sentences(150), out, backbone=encoder)
    unbroken = out.read_bytes()
    for after in (250, 560, 900):  # in the projection, the backbone and the refit
        out.unlink()
        interrupt(monkeypatch, after, sentences(150), out, backbone=encoder)
        arctune.finetune(sentences(150), out, backbone=encoder, resume=True)
        assert out.read_bytes() == unbroken, after


def test_resuming_with_another_training_of_the_backbone_is_refused(encoder, out, monkeypatch):
    interrupt(monkeypatch, 1, sentences(24), out, backbone=encoder)
    for name, value in {"adversarial": 0, "dropout": 0}.items():
        with pytest.raises(arctune.InputError, match=f"{name} for the backbone was"):
            arctune.finetune(sentences(24), out, backbone=encoder, resume=True, **{name: value})


@pytest.mark.parametrize(
    ("size", "won", "lost", "kept"),
    [(8, 0, 0, True), (8, 3, 3, True), (8, 3, 4, False), (5, 3, 4, True), (2, 0, 6, False)],
)
@pytest.mark.parametrize("asked_for", [False, True])
def test_a_trained_backbone_stays_unless_the_held_out_rows_speak_against_it(
    size, won, lost, kept, asked_for
):
    """One row of each class is held out. Small classes cannot show a small loss."""
    labels, rows = np.tile(np.arange(40), size), np.arange(40)
    split = one_fold(labels, rows)
    frozen, trained = (
        selection.Outcome(rows + wrong, np.ones(40)) for wrong in (rows < won, rows >= 40 - lost)
    )
    assert selection.holds_up(trained, frozen, frozen, split, labels, asked_for, True) == kept


@pytest.mark.parametrize(("size", "lost", "kept"), [(8, 1, True), (8, 3, False), (5, 3, True)])
def test_with_small_classes_it_may_be_further_below_the_best(size, lost, kept):
    """Three rows of 40 are 1.5 standard errors."""
    labels, rows = np.tile(np.arange(40), size), np.arange(40)
    split = one_fold(labels, rows)
    trained, means, best = (selection.Outcome(rows + (rows < n), np.ones(40)) for n in (lost, 9, 0))
    assert selection.holds_up(trained, means, best, split, labels, False, True) == kept


@pytest.mark.parametrize(("lone", "distinct"), [(60, 1.0), (0, 0.5)])
def test_classes_of_one_row_and_classes_of_copies_are_small_too(lone, distinct):
    labels, rows = np.r_[np.tile(np.arange(40), 8), 40 : 40 + lone], np.arange(40)
    split = one_fold(labels, rows, distinct)
    frozen, trained = (
        selection.Outcome(rows + wrong, np.ones(40)) for wrong in (rows < 3, rows >= 36)
    )
    assert selection.holds_up(trained, frozen, frozen, split, labels, False, True)


def test_a_few_large_classes_do_not_hide_that_the_others_are_small():
    """Two classes of 200 have most of the held-out rows, and a twentieth of their weight."""
    labels = np.r_[np.tile(np.arange(38), 3), np.tile([38, 39], 200)]
    rows = np.r_[0:38, 114:194]
    split = one_fold(labels, rows)
    frozen, trained = (
        selection.Outcome(labels[rows] + wrong, np.ones(len(rows)))
        for wrong in (rows < 3, (rows >= 3) & (rows < 7))
    )
    assert selection.holds_up(trained, frozen, frozen, split, labels, False, True)


@pytest.mark.parametrize("tune", ["norms", "lora:2", "last", "all"])
def test_each_choice_trains_and_keeps_the_models_shape(device, encoder, out, tune):
    alone = out.with_name("alone.onnx")
    settings = {"tune": tune, "validation": 0, "projection_rate": 0, "device": device}
    report = arctune.finetune(sentences(), out, backbone=encoder, embedding_out=alone, **settings)
    assert report.history[-1].loss < 0.9 * report.history[0].loss and changed(encoder, alone)
    before, after = training.weights(encoder), training.weights(alone)
    assert all(after[name].shape == value.shape for name, value in before.items() if "." in name)


def test_the_probed_rate_follows_the_scale_of_the_weights(out):
    def rate(gain):
        """Relu commutes with a gain, so both networks compute the same."""
        model = training.cnn()
        scaled = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        scaled = {
            "unit2.a.weight": scaled["unit2.a.weight"] / gain,
            "unit2.a.bias": scaled["unit2.a.bias"] / gain,
            "unit2.b.weight": scaled["unit2.b.weight"] * gain,
        }
        backbone = saved(with_weights(model, scaled), out.with_name("cnn.onnx"))
        settings = {"tune_weights": "unit2.a", "epochs": 1, "validation": 0}
        return arctune.finetune(stripes(), out, backbone=backbone, **settings).facts[
            "backbone_rate"
        ]

    assert rate(10) / rate(100) == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize(("attends", "wanted"), [(False, 0.02), (True, 0.01)])
def test_a_vision_transformer_takes_smaller_steps(out, monkeypatch, attends, wanted):
    b = Builder(training.cnn(pooled=False))
    tokens = b.op("Reshape", "features", [0, 8, 64])
    if attends:
        scores = b.op("MatMul", tokens, b.op("Transpose", tokens, perm=[0, 2, 1]))
        tokens = b.op("MatMul", b.op("Softmax", b.op("Mul", scores, 0.01)), tokens)
    model = b.to_model([b.op("ReduceMean", tokens, [2], keepdims=0)])
    backbone, drifts = saved(model, out.with_name("net.onnx")), []
    monkeypatch.setattr(Training, "_probe", lambda _, __, drift: drifts.append(drift) or 1e-4)
    arctune.finetune(stripes(500), out, backbone=backbone, tune="all", epochs=1, validation=0)
    assert drifts == pytest.approx([wanted])


def test_a_rate_without_an_optimiser_is_still_adagrads(encoder, out):
    def facts(**settings):
        found = arctune.finetune(
            sentences(), out, backbone=encoder, tune="last", epochs=1, **settings
        ).facts
        return found["optimiser"], found["backbone_rate"]

    assert facts(backbone_rate=0.004) == ("adagrad", 0.004)
    assert facts(optimiser="adagrad") == ("adagrad", 0.0015)
    assert facts(optimiser="adamw", backbone_rate=1e-4) == ("adamw", 1e-4)


def test_names_are_read_as_words():
    names = ["card_arrival", "lostCard", "7", "c12", "intent 1", "intent 2", "退款", "top-up/2"]
    assert names_as_words(names) == {0: "card arrival", 1: "lost card", 6: "退款", 7: "top up 2"}


@pytest.fixture
def topics(encoder):
    """Ten topics of four words each, which are letters so that they can be names."""
    words = {word: "".join(chr(97 + int(d)) for d in f"{n:03}") for n, word in enumerate(WORDS)}
    path = encoder.with_name("tokenizer.json")
    text = path.read_text()
    for old, new in words.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    path.write_text(text)
    return np.array(list(words.values())).reshape(10, 4)


@pytest.mark.parametrize("names", ["true", "shuffled", "numbers"])
def test_names_help_if_they_describe_their_classes_and_else_change_nothing(
    encoder, out, topics, names
):
    classes = {
        "true": ["_".join(words) for words in topics],
        "shuffled": ["_".join(words) for words in np.roll(topics, 1, 0)],
        "numbers": [f"c{number}" for number in range(10)],
    }[names]
    train = [" ".join(words[:2]) for words in topics], classes
    test = [" ".join(words[2:]) for words in topics], classes
    settings = {"backbone": encoder, "eval": test, "tune": "projection"}
    without = arctune.finetune(train, out, class_names=False, **settings)
    plain = out.read_bytes()
    report = arctune.finetune(train, out, **settings)
    assert report.facts["rows"] == 10 and report.baselines.nearest_class_mean == without.accuracy
    if names == "true":
        assert report.accuracy >= without.accuracy + 0.3 and Classifier(out).threshold is not None
    else:
        assert out.read_bytes() == plain


def test_many_wrong_labels_are_left_out_and_clean_data_is_not(out):
    random, y = np.random.default_rng(0), np.arange(400) % 20
    x = (random.standard_normal((20, 64))[y] + random.standard_normal((400, 64))).astype("f")
    wrong = np.where(np.arange(400) < 80, (y + random.integers(1, 20, 400)) % 20, y)
    assert "left out" not in str(arctune.finetune((x, y), out, validation=0).notes)
    for drop, least, most in ((None, 0.95, 1), (False, 0, 0.7)):
        arctune.finetune((x, wrong), out, validation=0, drop_suspects=drop)
        assert least <= np.mean(run_stock(out, x=x[:80])[1].argmax(1) == y[:80]) <= most


def test_a_rare_class_that_the_embedding_hides_keeps_its_rows(out):
    random, y = np.random.default_rng(0), np.r_[np.arange(240) % 8, [8] * 8]
    x = random.standard_normal((8, 64))[np.arange(248) % 8] + 0.3 * random.standard_normal(
        (248, 64)
    )
    x[:, 0] = 2.0 * (y == 8) + 0.05 * random.standard_normal(248)
    report = arctune.finetune((x, y), out, validation=0)
    assert report.suspects.count >= 5 and "left out" not in str(report.notes)


def test_a_slip_in_a_trial_is_not_hidden_and_the_trials_before_it_are_saved(
    encoder, out, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(Training, "_probe", lambda *_: {}["slip"])
        arctune.finetune(sentences(), out, backbone=encoder)
    saved = Checkpoint.load(out.with_name("out.onnx.checkpoint"))
    assert "trial/0/classes" in saved.tensors
    assert arctune.finetune(sentences(), out, backbone=encoder, resume=True).facts["tune"] == "all"


def test_the_head_alone_meets_no_projection(encoder, out):
    report = arctune.finetune(sentences(), out, backbone=encoder, tune="head", tune_weights="norm2")
    assert tried(report) == ["class means", "head", "backbone head norm2"]


def test_quiet_says_nothing(encoder, out, capsys):
    texts, labels = sentences(30)
    out.with_name("t.csv").write_text(
        "text,label\n" + "".join(f"{t},c{n}\n" for t, n in zip(texts, labels, strict=True))
    )
    flags = f"finetune --backbone {encoder} --train {out.with_name('t.csv')} --out {out} --quiet"
    assert cli.main(flags.split()) == 0 and not capsys.readouterr().err
