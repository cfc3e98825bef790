"""Running an engine."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from arctune import runtime
from arctune.errors import ArctuneError, InputError
from arctune.runtime.devices import cuda_index
from arctune.tensorrt.engine import EngineSource, load_engine
from arctune.tensorrt.gpu import Buffer, Gpu
from arctune.tensorrt.module import collected_errors, explanation, import_tensorrt

_DTYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}


class UnsupportedTensorError(InputError):
    """The engine has a tensor of a kind that the runner cannot exchange."""


class Runner:
    """An engine with a buffer on the GPU for each of its tensors. For one thread at a time.

    Args:
        engine: A serialised engine, or its path.
        device: "cuda" or "cuda:N".
        cuda_graph: Replay a CUDA graph for as long as the input shapes stay the same.
        profile: Which of the engine's optimisation profiles to use.
        feedback: Maps outputs to the inputs that take their values after each run. Such state
            stays on the GPU: `run` does not return it, and `read` fetches it.
    """

    def __init__(
        self,
        engine: EngineSource,
        device: str = "cuda",
        *,
        cuda_graph: bool = False,
        profile: int = 0,
        feedback: Mapping[str, str] | None = None,
    ) -> None:
        index = cuda_index(device)
        if index is None:
            raise InputError("An engine runs on 'cuda' or 'cuda:N', not on 'cpu'")
        trt = import_tensorrt()
        self._gpu = Gpu(index)
        self._wants_graph, self._profile, self._feedback = cuda_graph, profile, dict(feedback or {})
        self._graph: Callable[[], None] | None = None
        self._is_bound = False
        with self._gpu.current():
            self._engine = load_engine(engine)
            self._context = self._create_context()
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        self._inputs = [
            n for n in names if self._engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT
        ]
        self._outputs = [name for name in names if name not in self._inputs]
        self._buffers = {name: Buffer(self._gpu, name, self._dtype(name)) for name in names}
        for output, target in self._feedback.items():
            if output not in self._outputs or target not in self._inputs:
                raise InputError(
                    f"feedback: expected an output and an input, got {output!r} and {target!r}"
                )
        aliased_input = getattr(self._engine, "get_aliased_input_tensor", lambda name: None)
        for name in self._outputs:
            if shared := aliased_input(name):
                self._buffers[name] = self._buffers[shared]

    def run(
        self, feeds: Mapping[str, Any] | None = None, *, on_device: bool = False
    ) -> dict[str, Any]:
        """Executes the engine once, waits, and returns copies of its outputs.

        Args:
            feeds: NumPy or GPU arrays. An input that is left out keeps its last value.
            on_device: Return `DeviceArray`s and not NumPy arrays.
        """
        for name, value in (feeds or {}).items():
            self.write(name, value)
        with self._gpu.current():
            self._execute()
            return {
                name: self._buffers[name].read(on_device)
                for name in self._outputs
                if name not in self._feedback
            }

    def write(self, name: str, value: Any) -> None:
        """Sets an input from a NumPy or GPU array."""
        if name not in self._inputs:
            raise InputError(f"The engine has no input {name!r}; it has {', '.join(self._inputs)}")
        buffer = self._buffers[name]
        before = buffer.shape
        with self._gpu.current():
            try:
                buffer.write(value, functools.partial(self._check_shape, name))
            finally:
                if buffer.shape != before:
                    self._is_bound, self._graph = False, None

    def read(self, name: str, *, on_device: bool = False) -> Any:
        """Returns a copy of an input or output."""
        if name not in self._buffers or self._buffers[name].shape is None:
            raise InputError(f"The engine holds no value for {name!r}")
        with self._gpu.current():
            return self._buffers[name].read(on_device)

    def _create_context(self) -> Any:
        count = self._engine.num_optimization_profiles
        if not 0 <= self._profile < count:
            raise InputError(f"profile: expected 0 to {count - 1}, got {self._profile}")
        with collected_errors() as errors:
            context = self._engine.create_execution_context()
            if context is None or (
                self._profile
                and not context.set_optimization_profile_async(
                    self._profile, self._gpu.stream.handle
                )
            ):
                raise ArctuneError(f"TensorRT cannot start the engine:{explanation(errors)}")
        return context

    def _dtype(self, name: str) -> np.dtype:
        if self._engine.get_tensor_location(name).name != "DEVICE":
            raise UnsupportedTensorError(
                f"{name}: the runner does not support a tensor that holds a shape"
            )
        if self._engine.get_tensor_vectorized_dim(name) != -1:
            raise UnsupportedTensorError(f"{name}: the runner does not support a vectorised format")
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise UnsupportedTensorError(
                f"{name}: the runner does not support TensorRT's type {kind}"
            )
        return np.dtype(_DTYPES[kind])

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape == self._buffers[name].shape:
            return
        least = most = list(self._engine.get_tensor_shape(name))
        if -1 in least:
            least, _, most = map(list, self._engine.get_tensor_profile_shape(name, self._profile))
        if len(shape) != len(least) or not all(
            low <= size <= high for low, size, high in zip(least, shape, most, strict=True)
        ):
            expected = f"shape {least}" if least == most else f"a shape from {least} to {most}"
            raise InputError(
                f"{name}: expected {expected}, which the engine was built for, got {list(shape)}"
            )

    def _bind(self) -> None:
        if missing := [name for name in self._inputs if self._buffers[name].shape is None]:
            raise InputError(f"No value was given for the input {', '.join(missing)}")
        with collected_errors() as errors:
            for name in self._inputs:
                self._context.set_input_shape(name, self._buffers[name].shape)
            shapes = {name: self._context.get_tensor_shape(name) for name in self._outputs}
        if errors:
            raise InputError(f"The inputs' shapes do not fit together:{explanation(errors)}")
        for name, shape in shapes.items():
            if -1 in shape:
                raise UnsupportedTensorError(
                    f"{name}: the runner does not support a shape that data decides"
                )
            self._buffers[name].resize(tuple(shape))
        for output, name in self._feedback.items():
            source, target = self._buffers[output], self._buffers[name]
            if (source.shape, source.dtype) != (target.shape, target.dtype):
                raise InputError(f"feedback: {output} and {name} differ in shape or type")
        for name, buffer in self._buffers.items():
            self._context.set_tensor_address(name, buffer.address)

    def _execute(self) -> None:
        runtime.clear_fault()
        if not self._is_bound:
            # After a change of shape TensorRT sets itself up in a run that cannot be captured.
            self._bind()
            self._enqueue()
            self._is_bound = True
        elif self._wants_graph:
            self._graph = self._graph or self._gpu.capture(self._enqueue)
            self._graph()
        else:
            self._enqueue()
        self._gpu.stream.synchronize()
        runtime.raise_fault()

    def _enqueue(self) -> None:
        with collected_errors() as errors:
            if not self._context.execute_async_v3(self._gpu.stream.handle):
                raise ArctuneError(f"TensorRT cannot run the engine:{explanation(errors)}")
        for output, name in self._feedback.items():
            if self._buffers[output] is not self._buffers[name]:
                self._buffers[output].enqueue_copy_to(self._buffers[name])
