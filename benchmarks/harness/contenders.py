"""arctune and its peers. Each gives a call that returns output 0, or None where it has no op."""

import ctypes
import functools
import math
from collections.abc import Callable

import torch
from onnx import helper
from torch import Tensor

import arctune
from arctune import ops
from harness.sessions import bound_run, model_of
from harness.workloads import NO_MARGIN, Workload

Run = Callable[[], Tensor]


def _through_onnxruntime(work: Workload, form: str) -> Run:
    input_names = ["" if x is None else f"in{i}" for i, x in enumerate(work.inputs)]
    inputs = {name: x for name, x in zip(input_names, work.inputs, strict=True) if x is not None}
    outputs = {f"out{i}": tensor for i, tensor in enumerate(work.outputs)}
    make_node = helper.make_node if form == "stock" else ops.make_node
    node = make_node(work.op, input_names, list(outputs), **work.attributes)
    model = model_of([node], inputs, outputs)
    if form == "portable":
        model = arctune.make_portable(model)
    queue = bound_run(model, inputs, outputs, kernels=form == "kernel")

    def run() -> Tensor:
        queue()
        return work.outputs[0]

    return run


def ours(work: Workload) -> Run:
    return _through_onnxruntime(work, "kernel")


def portable(work: Workload) -> Run | None:
    # In place, a body's own nodes could read what another has already overwritten.
    return None if work.in_place else _through_onnxruntime(work, "portable")


def stock(work: Workload) -> Run | None:
    return _through_onnxruntime(work, "stock") if work.op == "Softmax" else None


def eager(work: Workload) -> Run:
    return lambda: work.in_torch(*work.inputs)


def compiled(work: Workload) -> Run | None:
    if work.op in ("SparseAdagrad", "AdamW"):  # sizes that depend on the data; a fused kernel
        return None
    torch.compiler.reset()
    function = torch.compile(work.for_compiler or work.in_torch, dynamic=False)
    return lambda: function(*work.inputs)


@functools.cache
def _cudnn() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    torch.backends.cudnn.version()  # loads the library
    library, handle = ctypes.CDLL("libcudnn.so.9"), ctypes.c_void_p()
    library.cudnnCreate(ctypes.byref(handle))
    return library, handle


def cudnn(work: Workload) -> Run | None:
    out = work.outputs[0]
    if not work.op.startswith("Softmax") or not out.is_cuda:
        return None
    library, handle = _cudnn()
    library.cudnnSetStream(handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    layout = ctypes.c_void_p()
    library.cudnnCreateTensorDescriptor(ctypes.byref(layout))
    data_type = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}[out.dtype]
    nchw = (*out.shape[:2], math.prod(out.shape[2:]), 1)
    library.cudnnSetTensor4dDescriptor(layout, 0, data_type, *nchw)
    *inputs, output = [(layout, ctypes.c_void_p(x.data_ptr())) for x in (*work.inputs, out)]
    one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
    accurate, along_channels = 1, 1
    function = library.cudnnSoftmaxBackward if len(inputs) == 2 else library.cudnnSoftmaxForward

    def run() -> Tensor:
        status = function(handle, accurate, along_channels, one, *sum(inputs, ()), zero, *output)
        if status:
            raise RuntimeError(f"cuDNN returned status {status}")
        return out

    return run


def _liger_cross_entropy(logits: Tensor, label: Tensor) -> Run:
    """Its kernel alone, as its wrapper waits for the device. The gradient replaces the logits."""
    from liger_kernel.ops import cross_entropy

    kernel, x, (rows, width) = (
        cross_entropy.liger_cross_entropy_kernel,
        logits.clone(),
        logits.shape,
    )
    arguments = {name: None if name.endswith("_ptr") else 0 for name in kernel.arg_names}
    arguments |= {"X_ptr": x, "X_stride": width, "n_cols": width, "Y_ptr": label, "Y_stride": 1}
    arguments |= {"loss_ptr": x.new_empty(rows, dtype=torch.float32), "loss_stride": 1}
    arguments |= {"ignore_index": -100, "reduction": "none", "HAS_GRADIENTS": True}
    arguments["BLOCK_SIZE"] = min(cross_entropy.MAX_FUSED_SIZE, 1 << (width - 1).bit_length())

    def run() -> Tensor:
        kernel[(rows,)](**arguments, num_warps=32)
        return x

    return run


def liger(work: Workload) -> Run | None:
    x = work.inputs[0]
    if work.attributes == NO_MARGIN and x.is_cuda:
        return _liger_cross_entropy(x, work.inputs[1])
    if not work.op.startswith("Softmax") or not x.is_cuda or x.ndim != 2:
        return None
    from liger_kernel.ops import softmax

    if work.op == "Softmax":
        return lambda: softmax._softmax_forward(x)[0]
    launch = softmax._softmax_forward(x)[1:]
    return lambda: softmax._softmax_backward(work.inputs[1], x, *launch)


CONTENDERS: dict[str, Callable[[Workload], Run | None]] = {
    "arctune": ours,
    "onnxruntime": stock,
    "portable": portable,
    "torch": eager,
    "torch.compile": compiled,
    "cudnn": cudnn,
    "liger": liger,
}
