"""Slips that a new user makes get advice, and what a user may expect to work does."""

import pickle
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import pytest

import arctune
from arctune.utils.files import check_writable
from support.training import blobs

X, Y = blobs(40)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("slips") / "model.onnx"
    arctune.finetune((X, Y), path, epochs=1)
    return arctune.Classifier(path)


def test_an_empty_batch_has_no_predictions(model):
    assert model.predict([]) == model.predict(X[:0]) == []


def test_a_used_classifier_can_be_sent_to_another_process(model):
    scores = model.predict(X)[0].scores
    assert pickle.loads(pickle.dumps(model)).predict(X)[0].scores == scores


def test_wrong_arguments_get_advice(model, tmp_path):
    sparse = pytest.importorskip("scipy.sparse").csr_matrix(X)
    for slip, advice in [
        (lambda: model.predict(sparse), "toarray"),
        (lambda: model.predict(X, top=1.5), "whole number"),
        (lambda: arctune.finetune(X, Y), "one pair"),
        (lambda: arctune.finetune((X, Y), tmp_path / "a", checkpoint_seconds=np.nan), "not nan"),
    ]:
        with pytest.raises(arctune.InputError, match=advice):
            slip()


def test_the_file_behind_a_redirected_stream_is_not_replaced(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(arctune.InputError, match="a pipe"):
        check_writable(Path(f"/dev/fd/{log.fileno()}"))


def test_a_model_whose_input_was_renamed_says_so(model, tmp_path):
    changed = onnx.compose.add_prefix(
        onnx.load(model.path), "my_", rename_edges=False, rename_outputs=False
    )
    onnx.save(changed, tmp_path / "changed.onnx")
    with pytest.raises(arctune.InputError, match=r"inputs are \{'my_x'.* describes \{'x'"):
        arctune.Classifier(tmp_path / "changed.onnx")


def test_a_runtime_that_lost_its_files_points_to_the_doctor(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", ModuleType("onnxruntime"))
    with pytest.raises(arctune.SetupError, match=r"lost its files.*arctune doctor"):
        arctune.register(None)
