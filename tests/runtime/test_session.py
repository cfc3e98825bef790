"""Finding the library, registering it and opening sessions."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import onnxruntime
import pytest

import arctune
from arctune import runtime
from arctune.runtime import devices
from support import every_op
from support.backends import parse_model

STANDARD = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


def standard_model():
    model = parse_model(STANDARD)
    del model.opset_import[1:]
    return model


def test_registering_twice_is_harmless():
    options = onnxruntime.SessionOptions()
    assert arctune.register(arctune.register(options)) is options
    model, feeds = every_op.model().SerializeToString(), every_op.feeds(0)
    for session in (
        onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]),
        runtime.create_session(model, options=options),
    ):
        every_op.assert_results(session.run(None, feeds), feeds)


def test_stock_session_does_not_know_the_ops():
    with pytest.raises(Exception, match=r"ai\.arctune"):
        runtime.create_session(every_op.model(), kernels=False)


def test_library_folder_can_be_overridden(tmp_path, monkeypatch):
    installed = arctune.library_path("onnxruntime")
    monkeypatch.setenv("ARCTUNE_LIBRARY_DIR", str(tmp_path))
    for kind in ("onnxruntime", "tensorrt"):
        with pytest.raises(arctune.SetupError, match=f"not in {tmp_path}.*ARCTUNE_LIBRARY_DIR"):
            arctune.library_path(kind)
    runtime.create_session(standard_model())  # which needs no library
    copy = shutil.copy(installed, tmp_path)
    assert Path(arctune.library_path("onnxruntime")).samefile(copy)


def test_settings_reach_the_session(tmp_path):
    session = runtime.create_session(standard_model(), threads=3, profile=tmp_path / "run")
    assert session.get_session_options().intra_op_num_threads == 3
    assert Path(session.end_profiling()).parent == tmp_path


def test_every_available_device_opens(device):
    assert device in runtime.available_devices()
    session = runtime.create_session(every_op.model(), device)
    assert session.get_providers()[0] == f"{device.upper()}ExecutionProvider"


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: arctune.library_path("trt"), "'onnxruntime' or 'tensorrt', got 'trt'"),
        (lambda: arctune.register(None), "SessionOptions, got NoneType"),
        (lambda: runtime.create_session(b"", "gpu"), "'cuda:N', got 'gpu'"),
        (lambda: runtime.create_session(b"", "cuda:-1"), "got 'cuda:-1'"),
        (lambda: runtime.create_session(b"", cuda_graph=True), "needs a CUDA device"),
        (lambda: runtime.create_session(b"", threads=0), "at least 1, got 0"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(arctune.InputError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [
        ((0, "no NVIDIA driver"), "cuda", "no NVIDIA driver"),
        ((1, ""), "cuda:1", "there is no GPU 1"),
        ((1, ""), "cuda:0", "no CUDA provider.*pip install"),
    ],
)
def test_unusable_gpu_is_explained(monkeypatch, gpus, device, message):
    monkeypatch.setattr(devices, "count_gpus", lambda: gpus)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert runtime.available_devices() == ["cpu"]
    with pytest.raises(arctune.SetupError, match=message):
        runtime.create_session(every_op.model(), device)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_fails_to_load_is_not_replaced_by_the_cpu(monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs an ONNX Runtime that lacks the CUDA provider")
    monkeypatch.setattr("arctune.runtime.session.cuda_obstacle", lambda *_: None)
    with pytest.raises(arctune.SetupError, match="could not load its CUDA provider"):
        runtime.create_session(standard_model(), "cuda")


@pytest.mark.parametrize(
    ("arguments", "search"),
    [
        ({}, "HEURISTIC"),
        ({"cuda_graph": True}, None),
        ({"provider_options": {"cudnn_conv_algo_search": "EXHAUSTIVE"}}, "EXHAUSTIVE"),
    ],
)
def test_convolutions_are_planned_quickly_where_shapes_may_change(monkeypatch, arguments, search):
    opened = mock.Mock()
    opened.return_value.get_providers.return_value = [devices.CUDA_PROVIDER]
    monkeypatch.setattr("arctune.runtime.session.cuda_obstacle", lambda *_: None)
    monkeypatch.setattr("arctune.runtime.session._prepare_for_cuda", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", opened)
    runtime.create_session(standard_model(), "cuda", **arguments)
    ((_, settings),) = opened.call_args.args[2]
    assert settings.get("cudnn_conv_algo_search") == search


def test_package_works_without_onnxruntime():
    program = """if True:
        import sys
        sys.modules["onnxruntime"] = None
        import arctune
        print(arctune.call("Softmax", [0.0, 0.0]))
        arctune.register(None)"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "[0.5 0.5]\n"
    assert "SetupError" in run.stderr and "pip install onnxruntime" in run.stderr
