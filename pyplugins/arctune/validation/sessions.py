"""Quiet ONNX Runtime sessions that exchange every element type."""

import contextlib
import ctypes
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from arctune import runtime
from arctune.validation.tensors import BFLOAT16, Values

_SILENT = 4  # Every error also arrives as an exception.
_ERRORS = 3  # as a CUDA session leaves it


def open_session(model: Path | bytes, device: str, kernels: bool, alone: bool = False) -> Any:
    """`alone` is for one node, which is to run as it is written and start no threads."""
    ort = runtime.import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = _SILENT
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if alone:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    with contextlib.redirect_stdout(io.StringIO()):  # where ONNX Runtime prints its advice
        return runtime.create_session(
            model,
            device,
            kernels=kernels,
            threads=1 if alone else None,
            tf32=False,  # its 10 bits would hide any smaller fault
            options=options,
        )


@contextlib.contextmanager
def without_cudnn_log() -> Iterator[None]:
    """With TF32 off, each float16 convolution logs an error before it finds another algorithm."""
    ort = runtime.import_onnxruntime()
    ort.set_default_logger_severity(_SILENT)
    try:
        yield
    finally:
        ort.set_default_logger_severity(_ERRORS)


def run_session(session: Any, feeds: Values) -> Values:
    names = [output.name for output in session.get_outputs()]
    tensors = (*session.get_inputs(), *session.get_outputs())
    if all(tensor.type != "tensor(bfloat16)" for tensor in tensors):
        return dict(zip(names, session.run(None, feeds), strict=True))

    # ONNX Runtime exchanges bfloat16 with NumPy only as raw memory.
    values, binding = runtime.import_onnxruntime().OrtValue, session.io_binding()
    held = {name: np.require(x, requirements="C") for name, x in feeds.items()}
    for name, x in held.items():
        if x.dtype == BFLOAT16:
            value = values.ortvalue_from_numpy_with_onnx_type(x, TensorProto.BFLOAT16)
        else:
            value = values.ortvalue_from_numpy(x)
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_output(name, "cpu")
    session.run_with_iobinding(binding)
    results = {}
    for name, value in zip(names, binding.get_outputs(), strict=True):
        results[name] = x = np.empty(
            value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type())
        )
        if x.size:
            ctypes.memmove(x.ctypes.data, value.data_ptr(), x.nbytes)
    return results


def reason_of(error: BaseException) -> str:
    """An error on one line, without ONNX Runtime's codes, temporary paths and C++ signatures."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"Load model from \S+ failed:", "", text)
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return " ".join(text.split()) or type(error).__name__
