"""The trainer's executor for the device "tensorrt"."""

import re
from collections.abc import Mapping

import numpy as np
import onnx

from arctune.errors import InputError
from arctune.runtime.devices import cuda_obstacle
from arctune.tensorrt.build import build_engine, check_can_build, input_dims, parse
from arctune.tensorrt.gpu import Gpu
from arctune.tensorrt.model import prepare_model
from arctune.tensorrt.module import import_tensorrt
from arctune.tensorrt.profiles import Shapes
from arctune.tensorrt.runner import Runner

_ADVICE = "Train fewer of the backbone's blocks, or use --device cuda."


def session_device(device: str) -> str:
    """Checks that `device` can train, and says where ONNX Runtime runs the graphs around it."""
    index = _gpu_index(device)
    check_can_build(import_tensorrt())
    Gpu(index)
    return "cpu" if cuda_obstacle(index) else f"cuda:{index}"


def check_step(model: onnx.ModelProto) -> None:
    """Names the nodes that the parser refuses. This takes none of a build's time."""
    try:
        parse(prepare_model(model))
    except InputError as error:
        raise InputError(f"{error}\n{_ADVICE}") from error


def build_step_engine(model: onnx.ModelProto, shapes: Shapes | None = None) -> bytes:
    """`shapes` bounds the inputs whose shapes vary from batch to batch."""
    for name, dims in input_dims(model.graph).items():
        if name not in (shapes or {}) and not all(isinstance(dim, int) for dim in dims):
            raise InputError(f"TensorRT needs the range of the shapes of {name!r}. {_ADVICE}")
    return build_engine(model, shapes)


class TensorRtExecutor:
    """A step graph as an engine. The output `<input><suffix>` is the input's next value.

    TensorRT lets no output share an input's memory unless it says so, so the new state is written
    to buffers of its own and copied back, within the same CUDA graph.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        buffers: Mapping[str, np.ndarray],
        device: str,
        capture: bool,
        suffix: str,
        shapes: Shapes | None = None,
    ) -> None:
        index = _gpu_index(device)
        with Gpu(index).current():
            engine = build_step_engine(model, shapes)
        self._inputs, self._suffix = set(input_dims(model.graph)), suffix
        outputs = {value.name for value in model.graph.output}
        feedback = {name + suffix: name for name in self._inputs if name + suffix in outputs}
        self._runner = Runner(engine, f"cuda:{index}", cuda_graph=capture, feedback=feedback)
        self._unread: dict[str, np.ndarray] = {}  # buffers that the graph does not take
        for name, value in buffers.items():
            self.write(name, value)

    def write(self, name: str, value: np.ndarray) -> None:
        if name in self._inputs:
            self._runner.write(name, value)
        else:
            self._unread[name] = np.array(value)

    def read(self, name: str) -> np.ndarray:
        return self._runner.read(name) if name in self._inputs else self._unread[name].copy()

    def view(self, name: str) -> np.ndarray:
        return self.read(name)

    def run(self) -> None:
        for name, value in self._runner.run().items():
            self._unread[name.removesuffix(self._suffix)] = value


def _gpu_index(device: str) -> int:
    if match := re.fullmatch(r"tensorrt(?::([0-9]+))?", device):
        return int(match[1] or 0)
    raise InputError(f"device must be 'tensorrt' or 'tensorrt:N', got {device!r}")
