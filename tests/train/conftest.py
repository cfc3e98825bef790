import pytest

from support import training


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def encoder(tmp_path):
    pytest.importorskip("tokenizers")
    return training.transformer(tmp_path)
