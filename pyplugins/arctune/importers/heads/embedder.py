"""The part of an imported classifier that comes before its centres."""

from dataclasses import dataclass
from os import PathLike

import numpy as np
import onnx

from arctune import data as reading
from arctune.data import Dataset, PreprocessOptions, Preprocessor
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.data.modalities.images import ImagePreprocessor
from arctune.data.model_inputs import is_companion, model_inputs
from arctune.data.preprocessing import takes_text
from arctune.model.backbone import identity_model, open_backbone, probe, read_model
from arctune.model.export import inherited_metadata
from arctune.model.publisher import Publisher

_SAMPLE_TEXTS = ["one", "one or two", "three"]
_SAMPLE_SIZE = 32  # of an axis that the model leaves open


@dataclass(frozen=True)
class Embedder:
    model: onnx.ModelProto
    width: int
    metadata: dict[str, str]
    notes: tuple[str, ...] = ()

    @classmethod
    def of_vectors(cls, width: int) -> "Embedder":
        preprocessor = FeaturePreprocessor("x", "float32", (width,))
        return cls(identity_model((width,)), width, preprocessor.metadata())

    @classmethod
    def of_backbone(
        cls,
        location: str | PathLike[str],
        tensor: str | None,
        pooling: str | None,
        options: PreprocessOptions | None,
    ) -> "Embedder":
        model = read_model(reading.find_backbone(location))
        texts = reading.open_dataset(_SAMPLE_TEXTS, labelled=False)
        kind = reading.backbone_kind(model)
        if kind == "text" and not takes_text(model, location, options):
            kind = "features"
        data = Dataset(**{**vars(texts), "kind": kind})  # only its kind is consulted
        preprocessor = reading.make_preprocessor(model, data, backbone=location, options=options)
        sample = preprocessor.feeds(texts, slice(0, 3)) if kind == "text" else None
        sample = sample or _random_rows(model, preprocessor)
        backbone = open_backbone(
            model, tensor, pooling, sample, Publisher.of(location, preprocessor)
        )
        metadata = inherited_metadata(model) | preprocessor.metadata()
        return cls(backbone.pooled, probe(backbone, sample).shape[1], metadata, preprocessor.notes)


def _random_rows(model: onnx.ModelProto, preprocessor: Preprocessor) -> dict[str, np.ndarray]:
    value, *companions = sorted(model_inputs(model), key=is_companion)
    shape = [size or _SAMPLE_SIZE for size in (value.shape or ())[1:]]
    if isinstance(preprocessor, ImagePreprocessor):
        shape = [preprocessor.height, preprocessor.width]
        channels = 1 if preprocessor.channels == "grey" else 3
        shape.insert(0 if preprocessor.layout == "NCHW" else 2, channels)
    rows = np.random.default_rng(0).random((3, *shape)) * 2
    feeds = {
        other.name: np.full([3, *[_SAMPLE_SIZE] * (len(other.shape or ()) - 1)], 1, other.dtype)
        for other in companions
    }
    return {value.name: rows.astype(value.dtype), **feeds}
