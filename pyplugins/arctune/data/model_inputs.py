"""What a model's inputs say about the data that it takes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from arctune.errors import InputError


@dataclass(frozen=True)
class ModelInput:
    """A size of None is dynamic, and so is a shape of None."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None


def model_inputs(model: onnx.ModelProto) -> list[ModelInput]:
    """The inputs that must be fed. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in weights:
            continue
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            raise InputError(f"the model's input {value.name!r} is not a tensor")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        inputs.append(ModelInput(value.name, dtype, shape if tensor.HasField("shape") else None))
    if not inputs:
        raise InputError("the model has no inputs")
    return inputs


def is_companion(value: ModelInput) -> bool:
    """A mask, or a length for each row, says how much of another input is padding."""
    name, rank = value.name.lower(), len(value.shape or ())
    return "mask" in name or ("len" in name and rank == 1)


def only_input(model: onnx.ModelProto, kind: str) -> ModelInput:
    inputs = model_inputs(model)
    if len(inputs) > 1:
        names = ", ".join(repr(value.name) for value in inputs)
        raise InputError(f"the data holds {kind}, which fill one input, but the model has {names}")
    return inputs[0]


def mask_input(model: onnx.ModelProto) -> str | None:
    return next((value.name for value in model.graph.input if "mask" in value.name.lower()), None)


def token_mask(model: onnx.ModelProto) -> str | None:
    """The input that marks a text's tokens. A mask of samples does not fit the frames they make."""
    inputs = model_inputs(model)
    if any(value.dtype.kind == "f" and not is_companion(value) for value in inputs):
        return None
    mask = mask_input(model)
    return next((v.name for v in inputs if v.name == mask and len(v.shape or ()) == 2), None)


def quantises_by_batch(model: onnx.ModelProto) -> bool:
    """Dynamic quantisation takes its range from the whole batch, so rows affect each other."""
    return any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)
