"""From sound files, or sequences of features, to a model whose results ignore the batch."""

import json
import runpy

import numpy as np
import onnx
import pytest

import arctune
from arctune import Classifier, InputError
from arctune.data import PreprocessOptions, open_dataset
from arctune.data.modalities.audio import AudioPreprocessor
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.graph.nodes import FIXED
from arctune.model.cost import Costs
from arctune.train import plan, trainer
from arctune.train.inspection import inspect_backbone
from arctune.train.opening import open_inputs
from arctune.train.recipe import resolve
from arctune.train.settings import Settings
from support import REPOSITORY
from support.sound import RATE, backbone, noisy_voice, soundfile, speakers
from support.training import changed, run_stock, weights

INTERFACES = {
    "wespeaker": {},
    "nemo": {"name": "audio_signal", "shape": ("B", 80, "T"), "more": ["length"]},
    "wav2vec2": {"name": "waveform", "shape": ("B", "T"), "more": ["attention_mask"]},
    "3d-speaker": {"name": "feature", "shape": (1, "T", 80), "output": "embedding"},
    "whisper": {"name": "input_features", "shape": ("B", 80, 40)},
}


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    return speakers(folder / "train"), speakers(folder / "test", 3, seed=1)


@pytest.mark.parametrize("convention", INTERFACES)
def test_each_interface_trains_and_exports_a_model_of_the_waveform(tmp_path, voices, convention):
    path, (train, test) = backbone(tmp_path / "b.onnx", **INTERFACES[convention]), voices
    out, alone = tmp_path / "out.onnx", tmp_path / "alone.onnx"
    options = {"preprocess": PreprocessOptions(audio_features=convention), "embedding_out": alone}
    options |= {"tune": "last", "augment": convention == "nemo", "epochs": 2, "validation": 0.2}
    report = arctune.finetune(train, out, backbone=path, eval=test, **options)
    assert report.accuracy == 1 and "16,000 Hz" in report.to_text()
    for file in (out, alone):
        assert changed(path, file) & {"conv0", "conv1"} == {"conv1"}
    assert onnx.load(alone).graph.input == onnx.load(path).graph.input
    onnx.checker.check_model(alone, full_check=True)
    assert {node.domain for node in onnx.load(out).graph.node} == {""}

    files = sorted(test.glob("*/*"))
    for file, found in zip(files, Classifier(out).predict(files), strict=True):
        wave = soundfile.read(file, dtype="float32")[0]
        batch = np.stack([wave, wave[::-1] * 3])
        np.testing.assert_allclose(run_stock(out, waveform=batch)[0][0], found.embedding, atol=1e-5)


def test_exported_files_serve_as_backbones_and_take_very_short_clips(tmp_path, voices):
    first, alone, out = (tmp_path / f"{name}.onnx" for name in ("first", "alone", "out"))
    path, flags = backbone(tmp_path / "b.onnx", "x"), PreprocessOptions(audio_features="3d-speaker")
    arctune.finetune(
        voices[0],
        first,
        backbone=path,
        embedding_out=alone,
        preprocess=flags,
        tune="head",
        epochs=1,
    )
    fixed = {name for name in weights(first) if name.startswith(FIXED)}
    for source in ({"backbone": alone}, {"backbone": first}, {"start_from": first}):
        report = arctune.finetune(voices[0], out, tune="all", epochs=1, augment=False, **source)
        assert report.preprocessing["window"] == "povey" and "Assumed" not in " ".join(report.notes)
        assert fixed and fixed <= weights(out).keys() - changed(first, out)
    soundfile.write(short := tmp_path / "short.wav", noisy_voice(0, 0.03), RATE)
    assert np.isfinite(Classifier(out).predict(short)[0].embedding).all()
    soundfile.write(long := tmp_path / "long.wav", np.tile(noisy_voice(0, 1), 31), RATE)
    assert "30 s. The first is" in Classifier(out).open(long, labelled=False).notes[0]
    for file in (first, backbone(path)):
        found = inspect_backbone(file, file, None, 32, None)
        assert found["augments"] and "filter banks" in found["sound"]
        assert not any(weight["name"].startswith(FIXED) for weight in found["weights"])


def test_an_imported_head_learns_shrinks_and_goes_to_a_device(tmp_path, voices):
    np.save(tmp_path / "head.npy", -np.eye(2, 16, dtype="f"))
    out, files = tmp_path / "m.onnx", sorted(voices[1].glob("*/*"))
    arctune.import_head(tmp_path / "head.npy", out, backbone=backbone(tmp_path / "b.onnx"))
    model = Classifier(out).learn(voices[0], out=out)
    expected = model.predict(files)
    assert [found.label for found in expected] == [file.parent.name for file in files]
    arctune.quantize(out, tmp_path / "small.onnx", files)
    arctune.bundle(out, tmp_path / "bundle")
    small, learner = Classifier(tmp_path / "small.onnx"), arctune.Learner(tmp_path / "bundle")
    for file, together in zip(files, expected, strict=True):
        (alone,) = learner.predict(soundfile.read(file, dtype="float32")[0][None])
        assert alone.label == together.label == small.predict(file)[0].label
        np.testing.assert_allclose(alone.embedding, together.embedding, atol=1e-5)


def test_crops_and_noise_follow_their_draws(voices):
    data, takes = open_dataset(voices[0]), AudioPreprocessor(features="waveform", rate=RATE)
    augmenter, (clip,) = takes.augmenter().at_length(2000), takes.clips(data, np.array([0]))
    draws = np.array([[0, 0.5, 0.9, 0, 0, 0], [0, 0.5, 0, 0, 0.5, 0.1], [0, 0.5, 0, 0, 0.5, 0.2]])
    plain, noisy, other = augmenter.feeds(data, np.zeros(3, int), draws)["waveform"]
    assert np.array_equal(plain, np.resize(clip[1000:2200], 2000))
    assert 20 * np.log10(plain[:1200].std() / (noisy - plain)[:1200].std()) == pytest.approx(
        10, 1e-3
    )
    assert not np.array_equal(noisy, other)


@pytest.mark.parametrize("augment", [True, False])
def test_a_resumed_run_gives_the_same_bits(tmp_path, voices, monkeypatch, augment):
    options = {"backbone": backbone(tmp_path / "b.onnx"), "tune": "last", "augment": augment}
    options |= {"epochs": 3, "batch_size": 8, "validation": 0.2, "checkpoint_seconds": 0}
    options |= {"optimiser": "adamw", "backbone_rate": 0.01}
    arctune.finetune(voices[0], tmp_path / "whole.onnx", **options)
    run, steps = trainer.StepRunner.run, iter(range(3, -99, -1))

    def interrupted(self):
        if not next(steps):
            raise KeyboardInterrupt
        run(self)

    monkeypatch.setattr(trainer.StepRunner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        arctune.finetune(voices[0], tmp_path / "parts.onnx", **options)
    assert (tmp_path / "parts.onnx.checkpoint").exists()
    arctune.finetune(voices[0], tmp_path / "parts.onnx", resume=True, **options)
    assert not changed(tmp_path / "whole.onnx", tmp_path / "parts.onnx")


def test_the_budget_counts_the_front_end_and_every_frame(tmp_path, voices):
    path = backbone(tmp_path / "b.onnx")
    opened, _, _ = open_inputs(voices[0], path, path, None, Settings(), None, None)
    cost, frames = Costs(opened.pooled, [RATE]).of(["conv1"]), 98
    assert cost.frozen == frames * 514 * (400 + 80) + (frames - 2) * 16 * 80 * 3
    assert cost.forward == cost.backward == (frames - 4) * 16 * 16 * 3


def test_the_recipe_trains_every_weight_and_verifies_new_speakers(tmp_path):
    recipe = runpy.run_path(str(REPOSITORY / "models" / "speakers.py"))
    recipe["small_tdnn"].__defaults__ = (24,)
    onnx.save(recipe["small_tdnn"](0), before := tmp_path / "before.onnx")
    folder = speakers(tmp_path / "clips", 8, range(5))
    for name in ("s1", "s3"):  # new voices lie among the known ones, and are the last by name
        (folder / name).rename(folder / f"t{name}")
    known, new = recipe["split_speakers"](open_dataset(folder))
    report = recipe["train"](known, new, out := tmp_path / "m.onnx", None, 0, epochs=4)
    assert changed(before, out) == {name for name, w in weights(before).items() if w.size > 1}
    assert report.verification.classes == 2 and "noise" in " ".join(report.notes)
    claims = recipe["enrol_and_verify"](out, new, 4, 0)
    assert claims.true_accepted >= 0.75 and claims.false_accepted == 0
    assert Classifier(out).classes == ["s0", "s2", "s4", "ts1", "ts3"]


def sequences(count, seed, axis):
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    centres = np.random.default_rng(0).normal(size=(3, 80))
    rows = [centres[k] + random.normal(size=(random.integers(8, 20), 80)) for k in labels]
    return [row.T if axis else row for row in rows], labels


@pytest.mark.parametrize(("axis", "more"), [(0, []), (0, ["mask"]), (1, ["length"])])
def test_sequences_of_features_train_and_ignore_their_batch(tmp_path, axis, more):
    path = backbone(tmp_path / "b.onnx", "x", ("B", 80, "T") if axis else ("B", "T", 80), more=more)
    train, test, out = sequences(30, 1, axis), sequences(9, 2, axis), tmp_path / "out.onnx"
    options = {"tune": "last", "epochs": 2, "validation": 0.2}
    assert arctune.finetune(train, out, backbone=path, eval=test, **options).accuracy == 1
    assert changed(path, out) == {"conv1"}
    model = Classifier(out)
    together = [found.embedding for found in model.predict(test[0])]
    alone = [model.predict([row])[0].embedding for row in test[0]]
    np.testing.assert_allclose(together, alone, atol=1e-5)

    lengths = [row.shape[axis] for row in test[0]]
    padded = np.zeros((9, 80, 24) if axis else (9, 24, 80))
    for place, row in zip(padded, test[0], strict=True):
        place[: row.shape[0], : row.shape[1]] = row
    np.savez(tmp_path / "padded.npz", x=padded, lengths=lengths)
    found = [each.embedding for each in model.predict(tmp_path / "padded.npz")]
    np.testing.assert_array_equal(found, together)


def test_an_array_of_lengths_changes_nothing_unless_the_model_can_do_without_padding(tmp_path):
    (rows, y), out, file = sequences(12, 1, 0), tmp_path / "out.onnx", tmp_path / "a.npz"
    x = np.stack([np.pad(row, [(0, 24 - len(row)), (0, 0)]) for row in rows]).astype("f")
    lengths = np.array(list(map(len, rows)))

    def fed(shape, x, lengths, **more):
        np.savez(file, x=x, y=y, length=lengths)
        data = open_dataset(file).subset([5, 2])
        takes = FeaturePreprocessor("x", "float32", shape, **more)
        return takes.feeds(data, [0]), takes.noted(data).notes

    feeds, (note,) = fed((None, 80), x, lengths)
    assert np.array_equal(feeds["x"][0], x[5, : lengths[5]]) and "padding" in note
    unrelated = [(x, 24), (x, lengths / 7), (x, lengths * 160), (x, lengths[:3]), (x, y)]
    unrelated += [(x, np.full(12, 24)), (x[:, :8], y + 2), (x, lengths.astype(object))]
    for values, other in unrelated:
        feeds, notes = fed((None, 80), values, other)
        assert np.array_equal(feeds["x"][0], values[5]) and not notes
    feeds, _ = fed((24, 80), x, lengths, counts={"length": "int64"})
    assert np.array_equal(feeds["x"][0], x[5]) and feeds["length"] == lengths[5]

    arctune.finetune(file, out, tune="head", epochs=1)
    assert json.loads(onnx.load(out).metadata_props[0].value)["shape"] == [24, 80]
    np.savez(file, x=x, length=y)
    assert np.array_equal(open_dataset(file).labels, y)


def test_sequences_need_no_backbone_and_bad_ones_are_named(tmp_path):
    (x, y), out = sequences(30, 1, 0), tmp_path / "out.onnx"
    report = arctune.finetune((x, y), out, eval=(np.stack([r[:8] for r in x]), y), epochs=1)
    assert report.accuracy == 1 and "mean of its vectors" in " ".join(report.notes)
    assert json.loads(onnx.load(out).metadata_props[0].value)["shape"] == [None, 80]
    for bad, reason in [
        (x[3][:, :5], "only in length"),
        (x[3][:0], "empty"),
        (x[3] * 1e99, "finite"),
    ]:
        with pytest.raises(InputError, match=f"row 3 .*{reason}"):
            open_dataset(([*x[:3], bad, *x[4:]], y))


@pytest.mark.parametrize("seconds", [None, 0.1], ids=["varied", "equal"])
def test_a_gpus_announced_time_counts_new_lengths(tmp_path, voices, monkeypatch, seconds):
    path, asked = backbone(tmp_path / "b.onnx"), Settings()
    features = PreprocessOptions(audio_features="wespeaker", audio_seconds=seconds)
    opened, inputs, width = open_inputs(voices[0], path, path, None, asked, None, features)
    arguments = asked, resolve(asked, inputs.data, width)[0], opened, inputs, width, True, True
    counted = plan.make_plan(*arguments)
    monkeypatch.setattr(plan, "_NEW_LENGTH_SECONDS", 0)
    plain, trial = plan.make_plan(*arguments), counted.trials[-1]
    assert trial.weights and trial.most_folds == 5 and plain.trials[-1].recipe == trial.recipe
    epochs = trial.recipe.epochs  # in each, five folds hold every clip out once
    new = 1 + 5 * epochs if seconds else len(set(inputs.lengths)) + len(inputs.data) * epochs
    assert counted.seconds - plain.seconds == pytest.approx(0.02 * new)
