"""The plugins for a TensorRT that came without headers. Importing this module imports TensorRT."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from arctune.errors import ArctuneError
from arctune.ops import DOMAIN
from arctune.runtime import native
from arctune.tensorrt.fields import NODE_FIELDS, Settings
from arctune.tensorrt.layer import Layer, Tensor
from arctune.tensorrt.module import import_tensorrt, report_error

# mypy: disable-error-code="name-defined"
trt = import_tensorrt()

VERSION = "1"
_ONNX_TYPES = {
    trt.DataType.FLOAT: TensorProto.FLOAT,
    trt.DataType.HALF: TensorProto.FLOAT16,
    trt.DataType.BF16: TensorProto.BFLOAT16,
    trt.DataType.INT32: TensorProto.INT32,
    trt.DataType.INT64: TensorProto.INT64,
}
_TENSORRT_TYPES: dict[int, Any] = {onnx: ours for ours, onnx in _ONNX_TYPES.items()}
_FIELDS = trt.PluginFieldType
_NUMBER_FIELDS = (_FIELDS.INT32, _FIELDS.INT64, _FIELDS.FLOAT32, _FIELDS.FLOAT64)
_SAME, _LEADING, _ROW_COUNT, _ONE = range(4)  # ARCTUNE_SHAPE_*


def _reported(method: Callable) -> Callable:
    """TensorRT's binding turns an exception into a status, and only prints its message."""

    @functools.wraps(method)
    def wrapper(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except ArctuneError as error:
            report_error(str(error))
            raise

    return wrapper


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):
    def __init__(self, layer: Layer) -> None:
        for base in Plugin.__bases__:
            base.__init__(self)  # type: ignore[misc]
        # The binding frees a plugin twice if TensorRT's reference to it is the last one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._layer, self._settings = layer, layer.settings
        self.plugin_name = layer.settings.op["name"]
        self.plugin_version = VERSION
        self.plugin_namespace = DOMAIN
        self.num_outputs = len(layer.settings.output_slots)

    def get_capability_interface(self, capability: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self._layer)

    @_reported
    def get_output_data_types(self, input_types: Sequence) -> list:
        slots = self._settings.input_slots(len(input_types))
        for slot, kind in zip(slots, input_types, strict=True):
            if kind not in _ONNX_TYPES:
                raise self._settings.error(
                    self._settings.op["inputs"][slot]["name"],
                    f"expected float32, float16, bfloat16, int32 or int64, got {kind.name.lower()}",
                )
        types = self._layer.output_types([_ONNX_TYPES[kind] for kind in input_types])
        return [_TENSORRT_TYPES[kind] for kind in types]

    @_reported
    def get_output_shapes(self, inputs: Sequence, shape_inputs: Sequence, builder: Any) -> list:
        dims = [inputs[0][axis] for axis in range(len(inputs[0]))]
        outputs = [self._settings.op["outputs"][slot] for slot in self._settings.output_slots]
        return [_dims_exprs(self._shape(out["shape_rule"], dims, builder)) for out in outputs]

    def _shape(self, rule: int, dims: list, builder: Any) -> list:
        if rule == _SAME:
            return dims
        if rule == _ONE:
            return [builder.constant(1)]
        if not dims:
            name = self._settings.op["inputs"][0]["name"]
            raise self._settings.error(name, "expected rank 1 or more, got rank 0")
        if rule == _LEADING:
            return dims[:-1]
        product = functools.partial(builder.operation, trt.DimensionOperation.PROD)
        return [functools.reduce(product, dims[1:-1], dims[0])]

    @_reported
    def supports_format_combination(self, position: int, tensors: Sequence, inputs: int) -> bool:
        asked = tensors[position].desc
        if asked.format != trt.TensorFormat.LINEAR or asked.type not in _ONNX_TYPES:
            return False
        # The entries after `position` are not valid yet.
        types = [_ONNX_TYPES[tensor.desc.type] for tensor in tensors[: min(position + 1, inputs)]]
        return self._layer.can_complete(types, inputs) and (
            position < inputs
            or self._layer.output_types(types)[position - inputs] == _ONNX_TYPES[asked.type]
        )

    @_reported
    def configure_plugin(self, inputs: Sequence, outputs: Sequence) -> None:
        self._layer.check_inputs([_resolved(tensor.desc, tensor.opt) for tensor in inputs])

    @_reported
    def get_workspace_size(self, inputs: Sequence, outputs: Sequence) -> int:
        return self._layer.reserve_workspace([_resolved(x.desc, x.max) for x in inputs])

    def get_aliased_input(self, output: int) -> int:
        return self._settings.aliased_input(output)

    def get_fields_to_serialize(self) -> Any:
        values = self._settings.values | {"plugin_workspace": self._layer.reserved}
        # TensorRT reads the fields after this returns, and holds no reference to them.
        self._fields = [
            trt.PluginField(name, np.array([value], np.float64), _FIELDS.FLOAT64)
            if isinstance(value, float)
            else trt.PluginField(name, np.array([value], np.int64), _FIELDS.INT64)
            for name, value in values.items()
        ]
        # The binding can convert a plain PluginFieldCollection only within a call from Python.
        self._collection = trt.PluginFieldCollection_(trt.PluginFieldCollection(self._fields))
        return self._collection

    def attach_to_context(self, context: Any) -> "Plugin":
        # The device is set up here, since the first on_shape_change may come during a capture.
        # A failure is left for enqueue to report: builders attach too, and may have no GPU.
        native.ask("prepare_cuda")
        return self.clone()

    def set_tactic(self, tactic: int) -> None:
        """There is only the default tactic."""

    @_reported
    def on_shape_change(self, inputs: Sequence, outputs: Sequence) -> None:
        tensors = [_tensor(desc) for desc in inputs]
        self._layer.check_inputs(tensors)
        self._layer.check_workspace(tensors)

    @_reported
    def enqueue(
        self,
        input_descs: Sequence,
        output_descs: Sequence,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        sources = [*map(_tensor, input_descs, inputs)]
        self._layer.enqueue(sources, [*map(_tensor, output_descs, outputs)], workspace, stream)


class Creator(trt.IPluginCreatorV3One):
    def __init__(self, op: dict[str, Any]) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self._op = op
        self.name = op["name"]
        self.plugin_version = VERSION
        self.plugin_namespace = DOMAIN
        declared = dict.fromkeys(NODE_FIELDS, False)
        declared |= {attribute["name"]: attribute["is_real"] for attribute in op["attributes"]}
        self._fields = [
            trt.PluginField(name, np.zeros(1, np.float32), _FIELDS.FLOAT32)
            if is_real
            else trt.PluginField(name, np.zeros(1, np.int64), _FIELDS.INT64)
            for name, is_real in declared.items()
        ]
        self._collection = trt.PluginFieldCollection(self._fields)
        self.field_names = self._collection

    @_reported
    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        given = {field.name: _field_data(field) for field in fields or ()}
        return Plugin(Layer(Settings(self._op, given)))


def _field_data(field: Any) -> np.ndarray | bytes:
    if field.type == _FIELDS.CHAR:
        return field.data.tobytes()
    return field.data if field.type in _NUMBER_FIELDS else np.empty(0)


def _dims_exprs(dims: list) -> Any:
    result = trt.DimsExprs(len(dims))
    for axis, dim in enumerate(dims):
        result[axis] = dim
    return result


def _tensor(desc: Any, address: int = 0) -> Tensor:
    return Tensor(_ONNX_TYPES[desc.type], tuple(desc.dims), address)


def _resolved(desc: Any, bound: Any) -> Tensor:
    """The tensor, with its dynamic dimensions taken from a bound of the profile."""
    shape = tuple(bound[axis] if dim < 0 else dim for axis, dim in enumerate(desc.dims))
    return Tensor(_ONNX_TYPES[desc.type], shape)
