"""The trials. Each has a process of its own, as a broken library can end one that loads it."""

import ctypes
import importlib
import json
import os
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import arctune
from arctune import runtime
from arctune.errors import ArctuneError, SetupError
from arctune.ops import reference
from arctune.ops.table import OPS
from arctune.runtime import native

Facts = dict[str, Any]

_HEADER = '<ir_version: 8, opset_import: ["": 18, "ai.arctune": 1]> trial '
_OURS = """(float[4, 300] x, int64[4] label) => (float[4] loss, float[4, 300] p)
    {loss, p = ai.arctune.MarginCrossEntropy(x, label)}"""
_PRODUCT = "(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) {y = MatMul(x, x)}"  # takes cuBLAS
_CONVOLUTION = "(float[1, 1, 4, 4] x) => (float[1, 1, 1, 1] y) {y = Conv(x, x)}"  # takes cuDNN
_CAPABILITY = (75, 76)  # the driver's numbers for its major and minor parts


def _model(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(_HEADER + text)


def _check_ours(run: Callable[[dict[str, np.ndarray]], Any]) -> None:
    x = np.random.default_rng(0).uniform(-0.3, 0.3, (4, 300)).astype(np.float32)
    label = np.array([0, 7, 150, 299])
    results = run({"x": x, "label": label})
    for got, wanted in zip(results, reference.margin_cross_entropy(x, label), strict=True):
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=1e-4, atol=0):
            raise ArctuneError("MarginCrossEntropy ran, and its result is wrong")


def _check_standard(device: str) -> None:
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    for text, wanted in ((_PRODUCT, x @ x), (_CONVOLUTION, (x * x).sum())):
        session = runtime.create_session(_model(text), device, kernels=False, threads=1)
        if not np.allclose(session.run(None, {"x": x})[0], wanted, rtol=1e-4):
            raise ArctuneError("a standard op ran, and its result is wrong")


def driver(facts: Facts) -> None:
    cuda, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    facts["cuda"] = [number.value // 1000, number.value % 1000 // 10]
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(number)):
        facts["status"], text = status, ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(text))
        raise ArctuneError((text.value or b"error %d" % status).decode())
    facts["gpus"] = []
    for index in range(number.value):
        device, name, capability = ctypes.c_int(), ctypes.create_string_buffer(256), 0
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        for part in _CAPABILITY:
            cuda.cuDeviceGetAttribute(ctypes.byref(number), part, device)
            capability = capability * 10 + number.value
        facts["gpus"].append({"name": name.value.decode(), "capability": capability})


def onnxruntime(facts: Facts) -> None:
    try:
        ort = importlib.import_module("onnxruntime")  # also a broken one, to say where it is
    except ModuleNotFoundError:
        ort = runtime.import_onnxruntime()
    facts["file"] = getattr(ort, "__file__", None)
    if not hasattr(ort, "InferenceSession"):
        raise ArctuneError("the package is there, and its files are not")
    facts["version"], facts["providers"] = ort.__version__, ort.get_available_providers()
    facts["cuda"] = getattr(ort, "cuda_version", "")
    _check_standard("cpu")


def library(facts: Facts) -> None:
    described = native.describe()
    facts["isa"], facts["architectures"] = described["isa"], described["cuda_architectures"]
    for name in OPS:
        try:
            native.op_number(name)
        except SetupError:
            raise ArctuneError(
                f"it is from another release: its {name} is missing or different"
            ) from None
    _check_ours(lambda feeds: arctune.call("MarginCrossEntropy", *feeds.values(), outputs=2))


def session(_: Facts, device: str) -> None:
    opened = runtime.create_session(_model(_OURS), device, threads=1)
    _check_ours(lambda feeds: opened.run(None, feeds))


def cuda_provider(facts: Facts, device: str) -> None:
    ort = runtime.import_onnxruntime()
    ort.preload_dlls()
    major, facts["missing"] = str(ort.cuda_version).partition(".")[0], []
    names = [f"lib{name}.so.{major}" for name in ("cudart", "cublasLt", "cublas")]
    for name in (*names, "libcurand.so.10", "libcudnn.so.9"):
        try:
            ctypes.CDLL(name)
        except OSError:
            facts["missing"].append(name)
    _check_standard(device)


def cuda_kernels(_: Facts, index: str) -> None:
    native.run("check_cuda", int(index))

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        inputs = (runtime.DeviceArray.from_numpy(x, f"cuda:{index}") for x in feeds.values())
        results: Any = arctune.call("MarginCrossEntropy", *inputs, outputs=2)
        return [result.numpy() for result in results]

    _check_ours(run)


def tensorrt(facts: Facts) -> None:
    from arctune.tensorrt.module import import_tensorrt, release

    facts["release"] = release(import_tensorrt())
    facts["adapter"] = arctune.tensorrt.register()
    engine = arctune.tensorrt.build_engine(_model(_OURS))
    facts["builds"] = True
    runner = arctune.tensorrt.Runner(engine)
    _check_ours(lambda feeds: [runner.run(feeds)[name] for name in ("loss", "p")])


def tensorrt_provider(facts: Facts) -> None:
    from arctune.tensorrt import provider, registry

    if provider.provider_libraries():
        facts["requirement"] = provider.provider_requirement()
        facts["installed"], facts["has_plugins"] = (
            provider.installed_packages(),
            registry.has_library(),
        )
        facts["version"] = ".".join(map(str, provider.load_for_provider() or ()))


def extra(_: Facts, name: str, *modules: str) -> None:
    loaded = [importlib.import_module(module) for module in modules]
    if name == "text" and not hasattr(sys.modules["tokenizers"].Tokenizer, "encode"):
        raise ArctuneError("this release of tokenizers has no Tokenizer.encode")
    if name == "mpi":
        loaded[0].rc.initialize = False
        importlib.import_module("mpi4py.MPI").Get_library_version()
    if name == "torch":
        torch, ours = sys.modules["torch"], importlib.import_module("arctune.torch")
        if not torch.allclose(ours.softmax(x := torch.arange(5.0)), x.softmax(0)):
            raise ArctuneError("arctune.torch.softmax ran, and its result is wrong")


def _main(result: str, name: str, *arguments: str) -> None:
    facts: Facts = {}
    try:
        globals()[name](facts, *arguments)
    except Exception as error:
        facts["error"] = textwrap.shorten(str(error), 400).removesuffix(".") or type(error).__name__
    Path(result).write_text(json.dumps(facts))
    os._exit(0)  # The trial is over; a library that hangs as it unloads need not hold it up.


if __name__ == "__main__":
    _main(*sys.argv[1:])
