"""One node's calls into the op table, in ONNX's type numbers and plain shapes."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto

from arctune.errors import InputError, SetupError
from arctune.runtime import native
from arctune.tensorrt.fields import Settings

_MAX_RANK = 8


class Tensor(NamedTuple):
    type: int
    shape: tuple[int, ...] = ()
    address: int = 0


class Layer:
    """Like TensorRT, it numbers only the tensors that are present. Clones of a plugin share it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reserved = int(settings.values["plugin_workspace"])
        """The most workspace that TensorRT was asked for; -1 if not known."""

    def output_types(self, types: Sequence[int]) -> list[int]:
        call = self._call([Tensor(kind) for kind in types])
        native.run("infer_types", call, error=InputError)
        return [call.outputs[slot].type for slot in self.settings.output_slots]

    def can_complete(self, types: Sequence[int], count: int) -> bool:
        """Whether the op takes these first input types, given suitable types for the rest."""
        # Every kind of input accepts one of these.
        candidates = dict.fromkeys([types[0], TensorProto.FLOAT, TensorProto.INT64])
        return any(
            native.ask("infer_types", self._call([*map(Tensor, (*types, *rest))])) is None
            for rest in itertools.product(candidates, repeat=count - len(types))
        )

    def check_inputs(self, inputs: Sequence[Tensor]) -> None:
        native.run("infer", self._call(inputs), error=InputError)

    def reserve_workspace(self, largest: Sequence[Tensor]) -> int:
        size = _workspace_size(self._call(largest))
        self.reserved = max(self.reserved, size)
        return size

    def check_workspace(self, inputs: Sequence[Tensor]) -> None:
        needed = _workspace_size(self._call(inputs))
        if 0 <= self.reserved < needed:
            raise SetupError(
                f"{self.settings.op['name']}: the engine reserves {self.reserved} bytes of "
                f"workspace and needs {needed}; rebuild it with the arctune that runs it"
            )

    def enqueue(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: int, stream: int
    ) -> None:
        call = self._call(inputs, outputs)
        size = _workspace_size(call)
        native.run("enqueue_cuda", call, stream, workspace, size, error=InputError)

    def _call(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> native.Call:
        settings, op = self.settings, self.settings.op
        sources = _tensors(len(op["inputs"]), settings.input_slots(len(inputs)), inputs)
        targets = _tensors(len(op["outputs"]), settings.output_slots, outputs)
        return native.Call(op["number"], sources, targets, settings.attributes)


def _tensors(count: int, slots: Sequence[int], tensors: Sequence[Tensor]) -> ctypes.Array:
    given = dict(zip(slots, tensors, strict=False))
    array = (native.Tensor * count)()
    for slot, target in enumerate(array):
        target.type, shape, target.data = given.get(slot, Tensor(TensorProto.UNDEFINED))
        target.rank, target.shape = len(shape), (ctypes.c_int64 * _MAX_RANK)(*shape)
    return array


def _workspace_size(call: native.Call) -> int:
    size = ctypes.c_size_t()
    native.run("cuda_workspace_size", call, ctypes.byref(size), error=InputError)
    return size.value
