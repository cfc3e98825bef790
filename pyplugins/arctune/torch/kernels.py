"""Runs the native kernels on tensors' own memory, and on a GPU in PyTorch's current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from arctune.errors import InputError
from arctune.runtime import native
from arctune.torch.table import TYPES, Call

_ONNX_TYPES = {dtype: number for number, dtype in TYPES.items()}


def compute(call: Call) -> Any:
    results = call.allocate()
    _run(call, _dense(call.inputs), results)
    return call.returned(results)


def update(call: Call) -> None:
    """Runs an update with each output on the input that it replaces."""
    inputs = _in_memory_order(call) if call.op.elementwise else call.inputs
    dense, places = _dense(inputs), call.replaced()
    _run(call, dense, [dense[place] for place in places])
    for place in places:
        if dense[place] is not inputs[place]:
            inputs[place].copy_(dense[place])


def _dense(inputs: Sequence[Any]) -> list[Any]:
    return [None if x is None else x.contiguous() for x in inputs]


def _in_memory_order(call: Call) -> list[Any]:
    """Element by element, any order of the axes will do: channels-last weights need no copy."""
    named: dict[str | None, Any] = dict(zip(call.op.inputs, call.inputs, strict=True))
    for group in call.op.groups:
        present = (name for name in group.inputs.values() if named.get(name) is not None)
        names = [name for name in present if named[name].ndim > 1]
        if len({named[name].shape for name in names}) == 1 and not named[names[0]].is_contiguous():
            order = sorted(range(named[names[0]].ndim), key=named[names[0]].stride, reverse=True)
            named |= {name: named[name].permute(order) for name in names}
    return list(named.values())


def _run(call: Call, inputs: list[Any], results: Sequence[torch.Tensor]) -> None:
    op, device = call.op, inputs[0].device
    for name, tensor in zip(op.inputs, inputs, strict=True):
        if tensor is not None and tensor.device != device:
            raise op.error(name, f"expected a tensor on {device}, got one on {tensor.device}")
        if tensor is not None and tensor.dtype not in _ONNX_TYPES:
            raise op.error(name, f"expected a float, int32 or int64 tensor, got {tensor.dtype}")
    sources = [None if x is None else _view(x) for x in inputs]
    request = native.call_of(op, sources, native.attributes_of(op, op.typed(call.attributes)))
    if device.type == "cuda":  # the workspace's size presumes valid shapes
        native.run("infer", request, error=InputError)
    request.outputs = native.tensors_of(map(_view, results), len(op.outputs))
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


def _view(tensor: torch.Tensor) -> native.View:
    return native.View(_ONNX_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())


@functools.cache
def _prepare(gpu: int) -> None:
    native.run("check_cuda", gpu)
    native.run("prepare_cuda")
