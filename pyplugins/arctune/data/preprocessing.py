"""Choosing the preprocessor for a backbone, and rebuilding the one that a model records."""

from __future__ import annotations

import json

import onnx

from arctune.data.backbones import Location
from arctune.data.dataset import Dataset, Kind
from arctune.data.modalities import MODALITIES
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.data.model_inputs import model_inputs
from arctune.data.options import PreprocessOptions
from arctune.data.preprocessor import FORMAT_VERSION, METADATA_KEY, Preprocessor
from arctune.data.records import check_record
from arctune.errors import InputError


def backbone_kind(model: onnx.ModelProto) -> Kind:
    """Say what a model most likely takes. An image model also takes arrays of its input's shape."""
    return next(kind for kind, cls in MODALITIES.items() if cls.recognises(model))


def required_kind(
    model: onnx.ModelProto, backbone: Location | None, options: PreprocessOptions | None
) -> Kind | None:
    """The only kind of data that a model takes, where that is sure."""
    given = (model, backbone, options or PreprocessOptions(), _recorded(model))
    return next((kind for kind, cls in MODALITIES.items() if cls.is_required(*given)), None)


def takes_text(
    model: onnx.ModelProto, backbone: Location | None, options: PreprocessOptions | None
) -> bool:
    return required_kind(model, backbone, options) == "text"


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
    options, modality = options or PreprocessOptions(), MODALITIES[data.kind]
    if model is None:
        return modality.without_model(data, input_name)
    if options.prefix and not modality.takes_prefix:
        raise InputError(f"--prefix is for texts, and {data.source} holds {data.kind}")
    recorded = _recorded(model)
    for kind, other in MODALITIES.items():
        if other is not modality and other.is_required(model, backbone, options, recorded):
            raise InputError(f"{data.source} holds {data.kind}, but the model takes {kind}")
    return modality.for_model(model, backbone, options, recorded, data)


def recorded_columns(model: onnx.ModelProto) -> tuple[str, ...]:
    """The names of the features that an exported model was trained on, if it has them."""
    recorded = _recorded(model)
    return recorded.column_names() if recorded else ()


def load_preprocessor(model: onnx.ModelProto) -> Preprocessor:
    """Rebuild the preprocessing that an exported model records; without a record, feed features."""
    return _recorded(model) or FeaturePreprocessor.for_inputs(model, ())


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
        cls = MODALITIES[kind]
        check_record(description, cls)
        return cls.restored(description, metadata)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the model's {METADATA_KEY!r} metadata is damaged: {error}") from error
