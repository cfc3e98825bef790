"""Which runtime trains on a device, and where the graphs around the step run."""

from collections.abc import Mapping

import numpy as np
import onnx

from arctune.runtime.executor import NEXT, Executor, OrtExecutor
from arctune.tensorrt import executor as tensorrt
from arctune.tensorrt.profiles import Shapes


def open_executor(
    model: onnx.ModelProto,
    buffers: Mapping[str, np.ndarray],
    device: str,
    capture: bool,
    shapes: Shapes | None = None,
) -> Executor:
    """Returns the executor for `device`, which takes over the arrays in `buffers`.

    Only TensorRT needs `shapes`, the range of each input whose shape varies.
    """
    if str(device).startswith("tensorrt"):
        return tensorrt.TensorRtExecutor(model, buffers, device, capture, NEXT, shapes)
    return OrtExecutor(model, buffers, device, capture)


def session_device(device: str) -> str:
    """Where the frozen part, validation and the evaluation run."""
    return tensorrt.session_device(device) if str(device).startswith("tensorrt") else device
