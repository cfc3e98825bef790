"""`arctune finetune` and `arctune inspect`."""

import json
import os

import numpy as np
import pytest

from arctune.cli import main
from support.training import blobs, cnn, saved, stock_accuracy, weights


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in (("train", 0), ("test", 1)):
        np.savez(name, **dict(zip("xy", blobs(seed=seed), strict=True)))
    return tmp_path


def test_json_is_one_object_with_the_accuracy(folder, capsys):
    flags = "--train train.npz --eval test.npz --out m.onnx --json --report r.html --hidden 9 7"
    assert main(["finetune", *flags.split(), "--epochs", "3", "--validation", "0"]) == 0
    x, y = blobs(seed=1)
    assert json.loads(capsys.readouterr().out)["accuracy"] == stock_accuracy("m.onnx", y, x=x)
    assert weights("m.onnx")["arctune.projection.1.weight"].shape == (9, 7)
    assert "<svg" in (folder / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train none.npz --out m.onnx", "none.npz"),
        ("--train train.npz --out train.npz", "already uses"),
        ("--train train.npz --out m.onnx --report m.onnx", "already uses"),
        ("--train train.npz --out .", "it is a folder"),
        ("--train train.npz --out m.onnx --batch-size 0", "batch_size must be at least 1"),
    ],
)
def test_errors_are_one_line(folder, capsys, flags, message):
    assert main(["finetune", *flags.split()]) == 1
    out, error = capsys.readouterr()
    assert not out and message in error and error.count("\n") == 1


def test_inspect_counts_the_weights_of_each_choice(folder, capsys):
    saved(cnn(), "cnn.onnx")
    assert main(["inspect", "cnn.onnx", "--json"]) == 0
    choices = json.loads(capsys.readouterr().out)["choices"]
    unit, stem, projection = 2 * (8 * 8 * 9 + 8), 8 * 3 * 9 + 8, 8 * 8
    assert {choice["tune"]: choice["weights"] for choice in choices} == {
        "head": 0,
        "projection": projection,
        "last:1": projection + unit,
        "last:2": projection + 2 * unit,
        "all": projection + 2 * unit + stem,
    }
    assert [choice["cache_bytes"] for choice in choices] == [32, 32, 2048, 2048, 0]
    assert main(["inspect", "cnn.onnx", "--weights"]) == 0
    assert "unit2.b.weight" in capsys.readouterr().out


def test_evaluation_data_has_its_own_labels_file(folder, capsys):
    x, y = blobs()
    for name, step in (("a", 1), ("b", -1)):
        np.save(name, x[::step])
        np.save(f"{name}_names", y[::step])
    flags = "finetune --train a.npy --labels-file a_names.npy --eval b.npy --out m.onnx --json"
    assert main(flags.split()) == 1 and "b.npy has no labels" in capsys.readouterr().err
    assert main([*flags.split(), "--eval-labels-file", "b_names.npy"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.95


def test_a_pipe_is_not_replaced_by_a_file(folder, capsys):
    os.mkfifo("pipe")
    assert main(["finetune", "--train", "train.npz", "--out", "pipe"]) == 1
    assert "a pipe or a device" in capsys.readouterr().err and (folder / "pipe").is_fifo()
