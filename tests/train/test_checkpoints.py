"""Interrupted runs, and the checkpoint format."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import arctune
from arctune.train import assessment, checkpoint, checkpointer
from arctune.train.checkpoint import Checkpoint
from arctune.train.runners import StepRunner
from arctune.train.trainer_state import RunState
from support import training
from support.training import run_stock, sentences

FORMAT_1 = Path(__file__).with_name("checkpoint_format_1.safetensors")
ROWS = np.arange(40)
DATA = np.stack([ROWS % 3, ROWS % 5, ROWS % 7], axis=1).astype("f"), ROWS % 3
SETTINGS = {"epochs": 4, "batch_size": 8, "width": 4, "validation": 0.25, "refit": True}
SETTINGS |= {"learning_rate": 0.1, "projection_rate": 0.03, "scale": 16, "margin": 0.2}
SETTINGS |= {"backbone_rate": 5e-4}


def interrupt(monkeypatch, after, data, out, saying="--resume", **settings):
    """Presses Ctrl-C during step number `after`. Returns the checkpoint's path."""
    steps, run = iter(range(1, 10**6)), StepRunner.run

    def counted(self):
        run(self)
        if next(steps) == after:
            signal.raise_signal(signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=saying):
            patch.setattr(StepRunner, "run", counted)
            arctune.finetune(data, out, **settings)
    finally:
        signal.signal(signal.SIGINT, usual)
    return out.with_name(f"{out.name}.checkpoint")


def assert_resumes_exactly(monkeypatch, after, data, out, **settings):
    expected = arctune.finetune(data, out, **settings)
    unbroken = out.read_bytes()
    out.write_bytes(b"old")
    path = interrupt(monkeypatch, after, data, out, **settings)
    assert out.read_bytes() == b"old" and Checkpoint.load(path).progress["trials"][0]["step"] > 0
    report = arctune.finetune(data, out, resume=True, **settings)
    assert out.read_bytes() == unbroken and not path.exists()
    assert (report.losses, report.history) == (expected.losses, expected.history)


@pytest.mark.parametrize("after", [1, 4, 7, 16, 18], ids="step {}".format)
def test_resuming_gives_the_same_bits(monkeypatch, out, after):
    assert_resumes_exactly(monkeypatch, after, DATA, out, **SETTINGS)


@pytest.mark.parametrize("after", [5, 12, 13, 35, 61], ids="step {}".format)
def test_resuming_a_cross_validation_gives_the_same_bits(monkeypatch, out, after):
    """Five folds of 12 steps, and the refit."""
    assert_resumes_exactly(monkeypatch, after, training.blobs(60), out, epochs=4, batch_size=18)


def test_resuming_samples_the_same_classes(monkeypatch, out):
    data = training.blobs(60, classes=30)
    assert_resumes_exactly(monkeypatch, 9, data, out, epochs=2, batch_size=4, sample_rate=0.2)


def test_resuming_a_backbone_gives_the_same_bits(monkeypatch, out):
    pytest.importorskip("tokenizers")
    settings = {"backbone": training.transformer(out.parent), "tune": "last", "accumulate": 2}
    settings.update(epochs=2, batch_size=16, validation=0.2, precision="float16")
    assert_resumes_exactly(monkeypatch, 6, sentences(), out, **settings)


def test_resuming_after_a_kill(out):
    data, path = out.with_name("data.npz"), out.with_name("out.onnx.checkpoint")
    np.savez(data, x=DATA[0], y=DATA[1])
    flags = f"finetune --train {data} --out {out} --epochs 40 --batch-size 2 --checkpoint-seconds 0"
    with subprocess.Popen([sys.executable, "-m", "arctune", *flags.split()]) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert 0 < Checkpoint.load(path).progress["trials"][0]["step"] < 800
    arctune.finetune(data, out, epochs=40, batch_size=2, resume=True)
    resumed = out.read_bytes()
    assert set(out.parent.iterdir()) == {data, out}
    arctune.finetune(data, out, epochs=40, batch_size=2)
    assert resumed == out.read_bytes()


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch, out):
    path = interrupt(monkeypatch, 3, DATA, out, **SETTINGS)
    good = path.read_bytes()

    def fill_up(tensors, draft, metadata):
        draft.write_bytes(good[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint, "save_file", fill_up)
    interrupt(monkeypatch, 2, DATA, out, "not saved.*No space left", resume=True, **SETTINGS)
    assert path.read_bytes() == good and list(out.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "when", [{"checkpoint_seconds": 0}, {"eval": DATA}, {"checkpoint": "kept"}]
)
def test_a_checkpoint_that_does_not_fit_costs_no_model(monkeypatch, out, when):
    arctune.finetune(DATA, out, **SETTINGS)
    expected = out.read_bytes()
    out.unlink()

    def fill_up(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(out.parent)
    monkeypatch.setattr(checkpoint, "save_file", fill_up)
    assert "No space left" in arctune.finetune(DATA, out, **SETTINGS, **when).notes[-1]
    assert out.read_bytes() == expected and list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("named", [False, True])
def test_a_forgotten_resume_costs_no_checkpoint(monkeypatch, out, named):
    settings = SETTINGS | ({"checkpoint": f"{out}.checkpoint"} if named else {})
    path = interrupt(monkeypatch, 3, DATA, out, **settings)
    saved = path.read_bytes()
    with pytest.raises(arctune.InputError, match=r"did not finish\. --resume"):
        arctune.finetune(DATA, out, checkpoint_seconds=0, **settings)
    assert path.read_bytes() == saved
    arctune.finetune(DATA, out, resume=True, **settings)
    arctune.finetune(DATA, out, **settings | {"seed": 1})  # a finished run may be replaced
    assert path.exists() == named


def test_a_setting_that_the_checkpoint_lacks_is_compared(monkeypatch, out):
    path = interrupt(monkeypatch, 3, DATA, out, **SETTINGS)
    saved = Checkpoint.load(path)
    del saved.identity["warmup"]
    saved.save(path)
    with pytest.raises(arctune.InputError, match="warmup was None and is now 0"):
        arctune.finetune(DATA, out, resume=True, **SETTINGS)


def test_another_run_is_refused(monkeypatch, out):
    interrupt(monkeypatch, 3, DATA, out, **SETTINGS)
    for data, change, message in [
        (DATA, {"epochs": 5}, "epochs was 4 and is now 5"),
        ((DATA[0] + 1, DATA[1]), {}, "the inputs' checksum"),
        ((DATA[0], DATA[1][::-1]), {}, "the labels' checksum"),
    ]:
        with pytest.raises(arctune.InputError, match=message):
            arctune.finetune(data, out, resume=True, **SETTINGS | change)


@pytest.mark.parametrize("kind", ["features", "soft labels", "text", "images"])
def test_a_change_to_any_one_row_is_refused(out, kind):
    """Row 1 of 130 is not in an even sample of 64."""
    (x, y), settings = training.blobs(130), {"epochs": 1, "checkpoint": out.with_name("saved")}
    if kind == "soft labels":
        y = np.tile([[0.7, 0.3], [0.3, 0.7]], (65, 1))
    elif kind == "text":
        (x, y), settings["backbone"] = sentences(130), training.transformer(out.parent)
    elif kind == "images":
        x = [out.with_name(f"{row}.pgm") for row in range(130)]
        for row, path in enumerate(x):
            path.write_bytes(b"P5 1 1 255 " + bytes([row]))
        settings["backbone"] = training.saved(training.cnn(), out.with_name("cnn.onnx"))
    for resume in (False, True):
        arctune.finetune((x, y), out, resume=resume, **settings)
    if kind == "soft labels":
        y[1] = 0.4, 0.6
    elif kind == "images":
        x[1].write_bytes(x[2].read_bytes())
    else:
        x[1] = x[2]
    with pytest.raises(arctune.InputError, match="another run: the data's checksum"):
        arctune.finetune((x, y), out, resume=True, **settings)


def test_an_interrupted_evaluation_keeps_the_old_model_and_the_training(monkeypatch, out):
    arctune.finetune(DATA, out, **SETTINGS)
    expected = out.read_bytes()
    out.write_bytes(b"old")

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="--resume"):
        patch.setattr(assessment, "score_inputs", interrupted)
        arctune.finetune(DATA, out, eval=DATA, **SETTINGS)
    assert out.read_bytes() == b"old"
    monkeypatch.delattr(StepRunner, "run")
    assert arctune.finetune(DATA, out, eval=DATA, resume=True, **SETTINGS).accuracy
    assert out.read_bytes() == expected and list(out.parent.iterdir()) == [out]


def test_damage_is_found(tmp_path):
    good, path = FORMAT_1.read_bytes(), tmp_path / "bad"
    flipped = good[:-5] + bytes([good[-5] ^ 1]) + good[-4:]
    for bad in (b"", good[:50], good[:-1], flipped, good.replace(b'step\\": 7', b'step\\": 6')):
        path.write_bytes(bad)
        with pytest.raises(arctune.InputError, match="is damaged"):
            Checkpoint.load(path)
    for metadata, message in [({}, "not an arctune"), ({"arctune_checkpoint": "99"}, "Upgrade")]:
        save_file({"w": np.zeros(1)}, path, metadata or None)
        with pytest.raises(arctune.InputError, match=message):
            Checkpoint.load(path)


@pytest.mark.parametrize("again_after", [None, 2, 10])
def test_format_1_still_resumes(monkeypatch, out, again_after):
    """The fixture is this run, interrupted in step 7. It must never be written again."""
    path = out.with_name("saved")
    path.write_bytes(FORMAT_1.read_bytes())
    saved = Checkpoint.load(path)
    if again_after:
        interrupt(monkeypatch, again_after, DATA, out, checkpoint=path, resume=True, **SETTINGS)
    report = arctune.finetune(DATA, out, checkpoint=path, resume=True, **SETTINGS)
    assert (
        report.losses[:7] == saved.tensors["trial/0/losses"].tolist() and len(report.losses) == 16
    )
    as_released = [[0.5943, 0.4079, -0.0291], [0.4096, 0.6831, 0.4483]]
    np.testing.assert_allclose(run_stock(out, x=DATA[0][:2])[1], as_released, atol=1e-3)


@pytest.mark.parametrize(
    ("seconds", "save_takes", "wait"), [(None, 1, 60), (None, 90, 900), (5, 90, 5)]
)
def test_slow_checkpoints_are_made_rarer(monkeypatch, out, seconds, save_takes, wait):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(checkpointer, "time", clock)
    monkeypatch.setattr(checkpointer.parts, "save", lambda *_: setattr(clock, "now", save_takes))
    checkpoints = checkpointer.Checkpointer(out, seconds, {}, RunState([]))
    checkpoints.save({})
    clock.now += wait - 1
    assert not checkpoints.due
    clock.now += 1
    assert checkpoints.due


def test_format_3_still_resumes(out):
    """The fixture is this run, interrupted in its third fold. It must never be written again."""
    path, settings = out.with_name("saved"), {"epochs": 4, "batch_size": 8, "width": 4}
    path.write_bytes(FORMAT_1.with_name("checkpoint_format_3.safetensors").read_bytes())
    assert Checkpoint.load(path).progress["trials"][0]["fold"] == 2
    resumed = arctune.finetune(DATA, out, checkpoint=path, resume=True, **settings)
    unbroken = arctune.finetune(DATA, out, **settings)
    losses = ([epoch.loss for epoch in report.history] for report in (resumed, unbroken))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_only_a_checkpoint_is_saved_over(out):
    path = out.with_name("weights")
    save_file({"w": np.zeros(1)}, path)
    for content in (path.read_bytes(), b"a pickle"):
        path.write_bytes(content)
        with pytest.raises(arctune.InputError, match="not an arctune checkpoint"):
            arctune.finetune(DATA, out, checkpoint=path, **SETTINGS)
        assert path.read_bytes() == content
