"""Choosing the preprocessor for a backbone, and rebuilding the one that a model records."""

from __future__ import annotations

import json
from dataclasses import replace

import onnx

from arctune.data.backbones import Location
from arctune.data.dataset import Dataset, Kind
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.data.modalities.images import ImagePreprocessor
from arctune.data.modalities.options import PreprocessOptions
from arctune.data.modalities.text import TOKENIZER_KEY, TextPreprocessor, input_role, tokenizer_file
from arctune.data.model_inputs import is_companion, model_inputs
from arctune.data.preprocessor import FORMAT_VERSION, METADATA_KEY, Preprocessor
from arctune.data.records import check_record
from arctune.errors import InputError

_PREPROCESSORS = {
    cls.kind: cls for cls in (FeaturePreprocessor, ImagePreprocessor, TextPreprocessor)
}


def backbone_kind(model: onnx.ModelProto) -> Kind:
    """Say what a model most likely takes. An image model also takes arrays of its input's shape."""
    inputs = model_inputs(model)
    shape = inputs[0].shape or ()
    sides = {shape[1], shape[3]} if len(inputs) == 1 and len(shape) == 4 else set()
    if sides & {1, 3} or sides == {None}:
        return "images"
    main = [value for value in inputs if not is_companion(value)]
    whole = all(value.dtype.kind in "iu" and value.dtype.itemsize >= 4 for value in main)
    tokens = any(input_role(v.name) in ("ids", None) and len(v.shape or "nt") == 2 for v in main)
    return "text" if whole and tokens else "features"


def takes_text(
    model: onnx.ModelProto, backbone: Location | None, options: PreprocessOptions | None
) -> bool:
    """Whether integer inputs are surely tokens. They may also be codes, counts or samples."""
    if recorded := _recorded(model):
        return recorded.kind == "text"
    if backbone_kind(model) != "text":
        return False
    named = any(value.name == "input_ids" for value in model_inputs(model))
    return named or tokenizer_file(backbone, options.tokenizer if options else None) is not None


def make_preprocessor(
    model: onnx.ModelProto | None,
    data: Dataset,
    *,
    backbone: Location | None = None,
    options: PreprocessOptions | None = None,
    input_name: str = "x",
) -> Preprocessor:
    """Work out how to feed `data` to `model`.

    Args:
        model: The backbone. None feeds features as they are, to an input named `input_name`.
        data: The training data.
        backbone: The file, folder or Hugging Face id that the model came from. Its tokenizer and
            image settings are looked for there.
        options: Settings that take the place of those.
    """
    options = options or PreprocessOptions()
    if model is None:
        if data.kind != "features":
            raise InputError(f"{data.source} holds {data.kind}; give a --backbone that embeds them")
        return FeaturePreprocessor(input_name, "float32", data.row_shape, data.columns)
    recorded = _recorded(model)
    if options.prefix and data.kind != "text":
        raise InputError(f"--prefix is for texts, and {data.source} holds {data.kind}")
    if data.kind == "features":
        if takes_text(model, backbone, options):
            raise InputError(f"{data.source} holds features, but the model takes text")
        return FeaturePreprocessor.for_model(model, recorded_columns(model) or data.columns)
    if data.kind == "images":
        return ImagePreprocessor.for_model(model, backbone, options, recorded, data)
    if not isinstance(recorded, TextPreprocessor):
        return TextPreprocessor.for_model(model, backbone, options)
    prefix = recorded.prefix if options.prefix is None else options.prefix
    if options.tokenizer is None:
        return replace(
            recorded, max_length=options.max_length or recorded.max_length, prefix=prefix
        )
    return TextPreprocessor.for_model(model, backbone, replace(options, prefix=prefix))


def recorded_columns(model: onnx.ModelProto) -> tuple[str, ...]:
    """The names of the features that an exported model was trained on, if it has them."""
    recorded = _recorded(model)
    return tuple(recorded.columns) if isinstance(recorded, FeaturePreprocessor) else ()


def load_preprocessor(model: onnx.ModelProto) -> Preprocessor:
    """Rebuild the preprocessing that an exported model records; without a record, feed features."""
    return _recorded(model) or FeaturePreprocessor.for_model(model, ())


def check_inputs(model: onnx.ModelProto, recorded: Preprocessor) -> None:
    """A converter may have renamed or retyped the inputs, and kept the metadata."""
    given = recorded._input_types()
    taken = {value.name: value.dtype.name for value in model_inputs(model)}
    if not taken.items() <= given.items():
        raise InputError(
            f"the model's inputs are {taken}, but its {METADATA_KEY!r} metadata describes {given}"
        )


def _recorded(model: onnx.ModelProto) -> Preprocessor | None:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        description = json.loads(metadata[METADATA_KEY])
        version, kind = description.pop("version"), description.pop("kind")
    except (KeyError, ValueError, TypeError, AttributeError):
        return None  # absent, or another tool's use of the key
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"the model's preprocessing is in format {version!r}, and this release reads up to "
            f"format {FORMAT_VERSION}; upgrade arctune"
        )
    try:
        cls = _PREPROCESSORS[kind]
        check_record(description, cls)
        tokenizer = {"tokenizer": metadata[TOKENIZER_KEY]} if kind == "text" else {}
        return cls(**description, **tokenizer)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the model's {METADATA_KEY!r} metadata is damaged: {error}") from error
