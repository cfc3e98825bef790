"""Every way to run one op, behind one interface."""

import contextlib
import ctypes
import functools
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

import arctune
from arctune import ops, runtime
from arctune.ops.description import resolved
from arctune.ops.table import OPS
from arctune.runtime import DeviceArray, native

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]
INDICES = [np.dtype(np.int64), np.dtype(np.int32)]


def accumulator(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@dataclass
class Case:
    """One call of an op. `outputs` counts the outputs asked for, by default all that can be."""

    op: str
    inputs: list
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: int = 0

    def __post_init__(self):
        self.inputs = [None if x is None else np.asarray(x) for x in self.inputs]
        op = self.described
        impossible = sum(input not in self.feeds for input in op.needs.values())
        self.outputs = self.outputs or len(op.outputs) - impossible

    def __str__(self):
        tensors = ", ".join(f"{k}: {x.dtype}{list(x.shape)}" for k, x in self.feeds.items())
        return f"{self.op}({tensors}, {self.attrs})"

    @property
    def described(self):
        """The op, with a variadic one's tensors spelled out."""
        return OPS[self.op].expanded(self.attrs)

    @property
    def feeds(self):
        pairs = zip(self.described.inputs, self.inputs, strict=False)
        return {name: x for name, x in pairs if x is not None}

    @property
    def output_names(self):
        return tuple(self.described.outputs)[: self.outputs]

    def output_layouts(self):
        """The shape and type of each output, as the description gives them."""
        op, of = self.described, helper.tensor_dtype_to_np_dtype
        shapes = {name: x.shape for name, x in self.feeds.items()}
        types = {name: x.dtype for name, x in self.feeds.items()}
        return [
            (tuple(op.shape_of(y, shapes, self.attrs)), resolved(op.outputs[y].types[0], types, of))
            for y in self.output_names
        ]

    def reference(self):
        op, attrs = self.described, {k: v for k, v in self.attrs.items() if k != "groups"}
        return op.by_group(functools.partial(op.reference, **attrs), self.inputs)[: self.outputs]

    def model(self, static=False, version=18):
        """A model of this one node. Unless static, it serves every shape of the same rank."""

        def info(name, shape, dtype):
            kind = helper.np_dtype_to_tensor_dtype(dtype)
            return helper.make_tensor_value_info(
                name, kind, shape if static else [None] * len(shape)
            )

        names = [name if name in self.feeds else None for name in self.described.inputs]
        node = ops.make_node(self.op, names, self.output_names, **self.attrs)
        inputs = [info(name, x.shape, x.dtype) for name, x in self.feeds.items()]
        layouts = zip(self.output_names, self.output_layouts(), strict=True)
        return model_of([node], inputs, [info(name, *layout) for name, layout in layouts], version)


def model_of(nodes, inputs, outputs, version=18, initializers=(), **fields):
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    imports = [helper.make_opsetid("", version), ops.opset()]
    return helper.make_model(graph, opset_imports=imports, ir_version=8, **fields)


def parse_model(text, version=18, ir_version=8):
    """A model from ONNX's text syntax, without the header."""
    imports = f'["": {version}, "{ops.DOMAIN}": 1, "local": 1]'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}> {text}")


def run_session(session, feeds):
    """`session.run`, also for bfloat16, which ONNX Runtime does not exchange with NumPy."""
    values = runtime.import_onnxruntime().OrtValue
    binding = session.io_binding()
    held = {name: np.require(x, requirements="C") for name, x in feeds.items()}
    for name, x in held.items():
        if x.dtype == BFLOAT16:
            value = values.ortvalue_from_numpy_with_onnx_type(x, onnx.TensorProto.BFLOAT16)
        else:
            value = values.ortvalue_from_numpy(x)
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cpu")
    session.run_with_iobinding(binding)
    results = []
    for value in binding.get_outputs():
        result = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
        if result.size:
            ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
        results.append(result)
    return results


class SessionBackend:
    """A real ONNX Runtime session: on our kernels, or stock on the portable bodies."""

    def __init__(self, device, portable=False):
        self.device, self.portable = device, portable
        self._sessions = {}

    def open(self, model, **settings):
        options = runtime.import_onnxruntime().SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.device == "cuda":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        if self.portable:
            model = arctune.make_portable(model)
        settings = {"threads": 1 if self.portable or self.device == "cuda" else 3, **settings}
        settings.setdefault("kernels", not self.portable)
        return runtime.create_session(model, self.device, options=options, **settings)

    def run(self, case):
        model = case.model()
        key = model.SerializeToString()
        if key not in self._sessions:
            if len(self._sessions) == 16:
                del self._sessions[next(iter(self._sessions))]
            self._sessions[key] = self.open(model)
        runtime.clear_fault()
        results = run_session(self._sessions[key], case.feeds)
        runtime.raise_fault()
        return results


class _GpuView:
    """Part of a DeviceArray, seen only through `__cuda_array_interface__`."""

    def __init__(self, base, start, like):
        interface = base.__cuda_array_interface__
        data = (interface["data"][0] + start, False)
        changes = {"data": data, "shape": like.shape, "typestr": like.dtype.str}
        self.__cuda_array_interface__ = interface | changes
        self.base = base


class Arena:
    """One allocation for all tensors of a call, with guard bytes that expose a stray write.

    Each tensor starts `offset` elements past a 256-byte boundary. Guards and unwritten outputs
    hold 0xFF, which is NaN in every float type.
    """

    def __init__(self, device, arrays, offsets):
        self._arrays, self._starts, end = arrays, [], 0
        for array, offset in zip(arrays, offsets, strict=True):
            self._starts.append((end // 256 + 2) * 256 + offset * array.itemsize)
            end = self._starts[-1] + array.nbytes
        room = np.full(end + 512, 0xFF, np.uint8)
        self._memory = room[-room.ctypes.data % 256 :][: end + 256]
        for view, array in zip(self._host_views(self._memory), arrays, strict=True):
            view[...] = array
        if device == "cpu":
            self.views = self._host_views(self._memory)
        else:
            self._memory = DeviceArray.from_numpy(self._memory)
            self.views = [
                _GpuView(self._memory, *p) for p in zip(self._starts, arrays, strict=True)
            ]

    def _host_views(self, memory):
        return [
            memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            for start, array in zip(self._starts, self._arrays, strict=True)
        ]

    def read(self):
        """Every tensor as it is now, after checking the guards."""
        memory = self._memory
        memory = memory.numpy() if isinstance(memory, DeviceArray) else memory.copy()
        ends = [start + x.nbytes for start, x in zip(self._starts, self._arrays, strict=True)]
        for begin, end in zip([0, *ends], [*self._starts, None], strict=True):
            assert (memory[begin:end] == 0xFF).all(), "a kernel wrote outside its tensors"
        return self._host_views(memory)


class DirectBackend:
    """`arctune.call`, on the CPU with one instruction set or on CUDA."""

    portable = False

    def __init__(self, device):
        self.device = device

    def run(self, case, **settings):
        results, error = self.attempt(case, **settings)
        if error:
            raise error
        return results

    def attempt(self, case, offsets=(0,), in_place=False, threads=3):
        """The outputs and the InputError, if any. Checks that nothing else was written."""
        arrays = list(case.feeds.values())
        slots = {name: slot for slot, name in enumerate(case.feeds)}
        op, outputs = case.described, []
        inputs = [slots.get(name) for name in op.inputs]
        for output, (shape, dtype) in zip(op.outputs.values(), case.output_layouts(), strict=False):
            slot = slots.get(output.may_share) if in_place else None
            if slot is None or arrays[slot].shape != shape:
                slot = len(arrays)
                arrays.append(np.full((*shape, dtype.itemsize), 0xFF, np.uint8).view(dtype)[..., 0])
            outputs.append(slot)

        arena = Arena(self.device, arrays, np.resize(offsets, len(arrays)).tolist())
        error = None
        try:
            arctune.call(
                case.op,
                *(None if slot is None else arena.views[slot] for slot in inputs),
                out=[arena.views[slot] for slot in outputs],
                threads=threads,
                **case.attrs,
            )
        except arctune.InputError as caught:
            error = caught
        after = arena.read()
        for name, slot in slots.items():
            if slot not in outputs:
                assert after[slot].tobytes() == arrays[slot].tobytes(), f"{case} changed {name}"
        return [after[slot] for slot in outputs], error


@contextlib.contextmanager
def instruction_set(name):
    before = native.describe()["isa"]
    native.run("select_isa", name.encode())
    try:
        yield
    finally:
        native.run("select_isa", before.encode())


@contextlib.contextmanager
def thresholds(**values):
    before = native.describe()["thresholds"]
    try:
        for name, value in values.items():
            native.run("set_threshold", name.encode(), value)
        yield
    finally:
        for name in values:
            native.run("set_threshold", name.encode(), before[name])
