"""Runs an ONNX node on PyTorch's tensors and stream, with no copy."""

from collections.abc import Callable, Sequence

import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

from arctune import ops
from arctune.runtime import create_session

ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}

Named = dict[str, torch.Tensor]


def model_of(nodes: Sequence[onnx.NodeProto], inputs: Named, outputs: Named) -> onnx.ModelProto:
    def described(tensors: Named) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(name, ONNX_TYPES[tensor.dtype], list(tensor.shape))
            for name, tensor in tensors.items()
        ]

    graph = helper.make_graph(nodes, "benchmark", described(inputs), described(outputs))
    opsets = [helper.make_opsetid("", 18), ops.opset()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def bound_run(
    model: onnx.ModelProto,
    inputs: Named,
    outputs: Named,
    kernels: bool = True,
    capture: bool = False,
) -> Callable[[], None]:
    """A call that queues one run of `model` and, on a GPU, does not wait for it."""
    device = next(iter(inputs.values())).device.type
    stream = (
        {"user_compute_stream": torch.cuda.current_stream().cuda_stream} if device == "cuda" else {}
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Idle threads that spin would take cores from the peer that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = create_session(
        model,
        device,
        kernels=kernels,
        threads=torch.get_num_threads() if device == "cpu" else 1,
        cuda_graph=capture,
        options=options,
        provider_options=stream,
    )
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            bind(name, device, 0, ONNX_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())
    if capture:
        # Runs that are waited for have freed their buffers, so the captured one allocates none.
        session.run_with_iobinding(binding)
    run_options = onnxruntime.RunOptions()
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return lambda: session.run_with_iobinding(binding, run_options)
