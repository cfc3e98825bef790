"""Moving a model to the opset of the rules, from below or from above."""

import onnx
import onnx.version_converter
from onnx import helper

from arctune.errors import InputError
from arctune.graph.builder import OPSET
from arctune.graph.nodes import all_graphs, attribute, subgraphs

# Ops whose meaning changed after opset 18, and attribute values that came after it.
_CHANGED = ("DFT", "GridSample", "GroupNormalization")
_NEWER_VALUES = (b"wrap", b"half_pixel_symmetric")
_SET_ASIDE = "arctune.unconverted"


def version_of(model: onnx.ModelProto) -> int:
    return next((opset.version for opset in model.opset_import if not opset.domain), 0)


def raised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model at opset 18 or above."""
    version = version_of(model)
    if not version:
        model.opset_import.append(helper.make_opsetid("", OPSET))
    elif version < OPSET:
        try:
            return _converted(model, version)
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise InputError(f"cannot convert opset {version} to {OPSET}: {error}") from error
    return model


def _converted(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """ONNX Runtime's optimiser puts norms of its own in the standard domain, at any opset.

    The converter refuses those, and passes over the ops of other domains.
    """
    for node in _nodes(model):
        if not node.domain and not onnx.defs.has(node.op_type, version):
            node.domain = _SET_ASIDE
    model.opset_import.append(helper.make_opsetid(_SET_ASIDE, 1))
    result = onnx.version_converter.convert_version(model, OPSET)
    for node in _nodes(result):
        if node.domain == _SET_ASIDE:
            node.domain = ""
    result.opset_import.remove(helper.make_opsetid(_SET_ASIDE, 1))
    return result


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in all_graphs(model.graph) for node in graph.node]


def lowered(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model at opset 18 if it uses nothing newer; otherwise as it is.

    Later opsets mostly add element types, and the CUDA provider lags years behind them.
    """
    version = version_of(model)
    if version == OPSET:
        return model
    result = onnx.ModelProto()
    result.CopyFrom(model)
    next(opset for opset in result.opset_import if not opset.domain).version = OPSET
    if not all(_lower(node, version) for node in result.graph.node if not node.domain):
        return model
    try:
        onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model
    return result


def _lower(node: onnx.NodeProto, version: int) -> bool:
    """Drops attributes that opset 18 lacks, and says whether the node still means the same."""
    if not onnx.defs.has(node.op_type, OPSET) or node.op_type in _CHANGED:
        return False
    # Opset 22 corrected the inferred size of a pooling whose last window starts in the padding.
    if attribute(node, "ceil_mode") and any(attribute(node, "pads", ())):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, opset) for opset in (OPSET, version))
    for attr in list(node.attribute):
        if attr.s in _NEWER_VALUES:
            return False
        if attr.name not in old.attributes:
            value = helper.get_attribute_value(attr)
            default = helper.get_attribute_value(new.attributes[attr.name].default_value)
            if value != default and not (attr.name == "dilations" and set(value) == {1}):
                return False
            node.attribute.remove(attr)
    inner = [n for graph in subgraphs(node) for n in graph.node if not n.domain]
    return len(node.input) <= old.max_input and all(_lower(n, version) for n in inner)
