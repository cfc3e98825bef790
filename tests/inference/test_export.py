"""Exported files."""

import json

import numpy as np
import onnx

from arctune.graph import storage
from arctune.model import export
from arctune.model.backbone import identity_model
from support.training import run_stock


def test_large_centres_go_to_an_external_file(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_BYTES", 0)
    path, classes = tmp_path / "m.onnx", ['a "quoted" name', "Größe"]
    centres = np.array([[3, 4], [-1, 0], [0, -2], [4, 3]], "f")
    export.save_classifier(path, identity_model((2,)), centres, classes, {})
    assert (tmp_path / "m.onnx.data").stat().st_size == 32
    embedding, scores = run_stock(path, x=np.array([[0, 5], [0, 0]], "f"))
    np.testing.assert_allclose(embedding, [[0, 1], [0, 0]])
    np.testing.assert_allclose(scores, [[0.8, 0.6], [0, 0]], atol=1e-6)
    assert json.loads(onnx.load(path).metadata_props[0].value) == classes


def test_a_replaced_model_keeps_its_permissions(tmp_path):
    (path := tmp_path / "m.onnx").touch()
    path.chmod(0o640)
    export.save_classifier(path, identity_model((2,)), np.eye(2, dtype="f"), ["a", "b"], {})
    assert path.stat().st_size and path.stat().st_mode & 0o777 == 0o640


def test_a_classifier_can_be_the_backbone_of_another_again_and_again(tmp_path):
    path, embedder = tmp_path / "m.onnx", identity_model((2,))
    for _ in range(3):
        export.save_classifier(path, embedder, np.array([[1, 0], [1, 1]], "f"), ["a", "b"], {})
        embedder = onnx.load(path)
        del embedder.graph.output[0]  # which leaves the scores
    onnx.checker.check_model(path, full_check=True)
    parts = export.read_parts(path, export.read_header(path))
    assert [node.op_type for node in parts.embedder.graph.node].count("Gemm") == 2
