"""Engines that cannot be loaded get a message, never an abort."""

import pytest

import arctune
from arctune import InputError, SetupError, tensorrt
from arctune.runtime.devices import count_gpus


@pytest.fixture
def no_gpu(trt):
    if count_gpus()[0]:
        pytest.skip("this machine has a GPU")


def test_missing_and_empty_files(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        tensorrt.load_engine(tmp_path / "absent")
    with pytest.raises(InputError, match="it is empty"):
        tensorrt.load_engine(b"")


def test_a_failed_save_keeps_what_was_there(tmp_path):
    tensorrt.save_engine(b"old", tmp_path / "e")
    with pytest.raises(TypeError):
        tensorrt.save_engine("text", tmp_path / "e")
    with pytest.raises(InputError, match="Cannot write"):
        tensorrt.save_engine(b"new", tmp_path / "absent" / "e")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("e", b"old")]


@pytest.mark.parametrize("load", [tensorrt.load_engine, tensorrt.Runner])
def test_without_a_gpu(no_gpu, load):
    with pytest.raises(SetupError, match="needs a GPU: "):
        load(b"engine")


def test_training_is_refused_before_any_work(no_gpu, tmp_path):
    with pytest.raises(SetupError, match=r"GPU|only runs engines"):
        arctune.finetune(tmp_path / "unread.npz", tmp_path / "out.onnx", device="tensorrt")
    with pytest.raises(InputError, match="'tensorrt' or 'tensorrt:N'"):
        arctune.finetune(tmp_path / "unread.npz", tmp_path / "out.onnx", device="tensorrt:x")


@pytest.mark.gpu
def test_something_that_is_no_engine(trt):
    with pytest.raises(InputError, match="build it again on this machine"):
        tensorrt.load_engine(bytes(range(256)) * 16)
