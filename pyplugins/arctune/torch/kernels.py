"""Runs the native kernels on tensors' own memory, and on a GPU in PyTorch's current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from arctune.errors import InputError
from arctune.runtime import direct, native
from arctune.runtime.buffers import Buffer
from arctune.torch.table import Inputs, Operator

_TYPES = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
}


def compute(operator: Operator, *arguments: Any) -> Any:
    inputs, attributes, count = operator.split(arguments)
    results = operator.allocate(inputs[0], count)
    _run(operator, _dense(inputs), results, attributes)
    return operator.returned(results)


def update(operator: Operator, *arguments: Any) -> None:
    """Runs an update with each output on the input that it replaces."""
    inputs, attributes, count = operator.split(arguments)
    if operator.op_type == "Adagrad":
        inputs = _in_memory_order(inputs)
    dense = _dense(inputs)
    places = [operator.signature.inputs.index(name) for name in operator.state[:count]]
    _run(operator, dense, [dense[place] for place in places], attributes)
    for place in places:
        if dense[place] is not inputs[place]:
            inputs[place].copy_(dense[place])


def _dense(inputs: Inputs) -> list[Any]:
    return [None if x is None else x.contiguous() for x in inputs]


def _in_memory_order(inputs: Any) -> Any:
    """Element by element, any order of the axes will do: channels-last weights need no copy."""
    param, grad, moment, rate, scale, master = inputs
    alike = [param, grad, moment, *([] if master is None else [master])]
    if param.is_contiguous() or any(x.shape != param.shape for x in alike):
        return inputs
    order = sorted(range(param.ndim), key=param.stride, reverse=True)
    param, grad, moment, *rest = (x.permute(order) for x in alike)
    return param, grad, moment, rate, scale, rest[0] if rest else None


def _run(
    operator: Operator, inputs: list[Any], results: Sequence[torch.Tensor], attributes: dict
) -> None:
    op_type, signature, device = operator.op_type, operator.signature, inputs[0].device
    for name, tensor in zip(signature.inputs, inputs, strict=True):
        if tensor is not None and tensor.device != device:
            raise InputError(
                f"{op_type}: {name}: expected a tensor on {device}, got one on {tensor.device}"
            )
        if tensor is not None and tensor.dtype not in _TYPES:
            raise InputError(
                f"{op_type}: {name}: expected a float, int32 or int64 tensor, got {tensor.dtype}"
            )
    sources = [None if x is None else _buffer(x) for x in inputs]
    request = direct._request(op_type, signature, sources, attributes)
    if device.type == "cuda":  # the workspace's size presumes valid shapes
        native.run("infer", request, error=InputError)
    request.outputs = direct._tensors([_buffer(x) for x in results], len(signature.outputs))
    if device.type == "cpu":
        native.run("run_cpu", request, torch.get_num_threads(), error=InputError)
        return
    with torch.cuda.device(device):
        _prepare(device.index)
        size = ctypes.c_size_t()
        native.run("cuda_workspace_size", request, size, error=InputError)
        # PyTorch's allocator reuses this block only for later work in the same stream.
        workspace = torch.empty(size.value, dtype=torch.uint8, device=device)
        stream = torch.cuda.current_stream().cuda_stream
        native.run("enqueue_cuda", request, stream, workspace.data_ptr(), size, error=InputError)


def _buffer(tensor: torch.Tensor) -> Buffer:
    return Buffer(tensor.data_ptr(), _TYPES[tensor.dtype], tensor.shape, tensor)


@functools.cache
def _prepare(gpu: int) -> None:
    native.run("check_cuda", gpu)
    native.run("prepare_cuda")
