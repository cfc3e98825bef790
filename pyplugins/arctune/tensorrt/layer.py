"""One node's calls into the op table, in ONNX's type numbers and plain shapes."""

import ctypes
from collections.abc import Sequence

from arctune.errors import InputError, SetupError
from arctune.runtime import native
from arctune.runtime.native import View
from arctune.tensorrt.fields import Settings


class Layer:
    """Like TensorRT, it numbers only the tensors that are present. Clones of a plugin share it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reserved = int(settings.values["plugin_workspace"])
        """The most workspace that TensorRT was asked for; -1 if not known."""

    def output_types(self, types: Sequence[int]) -> list[int]:
        call = self._call([View(kind) for kind in types])
        native.run("infer_types", call, error=InputError)
        return [call.outputs[slot].type for slot in self.settings.output_slots]

    def check_inputs(self, inputs: Sequence[View]) -> None:
        native.run("infer", self._call(inputs), error=InputError)

    def reserve_workspace(self, largest: Sequence[View]) -> int:
        size = _workspace_size(self._call(largest))
        self.reserved = max(self.reserved, size)
        return size

    def check_workspace(self, inputs: Sequence[View]) -> None:
        needed = _workspace_size(self._call(inputs))
        if 0 <= self.reserved < needed:
            raise SetupError(
                f"{self.settings.op.name}: the engine reserves {self.reserved} bytes of "
                f"workspace and needs {needed}; rebuild it with the arctune that runs it"
            )

    def enqueue(
        self, inputs: Sequence[View], outputs: Sequence[View], workspace: int, stream: int
    ) -> None:
        call = self._call(inputs, outputs)
        size = _workspace_size(call)
        native.run("enqueue_cuda", call, stream, workspace, size, error=InputError)

    def _call(self, inputs: Sequence[View], outputs: Sequence[View] = ()) -> native.Call:
        settings, op = self.settings, self.settings.op
        sources = dict(zip(settings.input_slots(len(inputs)), inputs, strict=True))
        call = native.call_of(op, [*map(sources.get, range(len(op.inputs)))], settings.attributes)
        if outputs:
            targets = dict(zip(settings.output_slots, outputs, strict=True))
            count = len(op.outputs)
            call.outputs = native.tensors_of(map(targets.get, range(count)), count)
        return call


def _workspace_size(call: native.Call) -> int:
    size = ctypes.c_size_t()
    native.run("cuda_workspace_size", call, ctypes.byref(size), error=InputError)
    return size.value
