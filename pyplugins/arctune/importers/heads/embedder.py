"""The part of an imported classifier that comes before its centres."""

from dataclasses import dataclass
from os import PathLike

import numpy as np
import onnx

from arctune import data as reading
from arctune.data import Dataset, PreprocessOptions
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.data.preprocessing import required_kind
from arctune.model.backbone import identity_model, open_backbone, probe, read_model
from arctune.model.export import inherited_metadata
from arctune.model.publisher import Publisher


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
        # Integer inputs are taken for features, unless they are surely tokens.
        kind = required_kind(model, location, options)
        if kind is None and (kind := reading.backbone_kind(model)) == "text":
            kind = "features"
        no_rows = reading.open_dataset(["any"], labelled=False).subset(np.arange(0))
        data = Dataset(**{**vars(no_rows), "kind": kind})
        preprocessor = reading.make_preprocessor(model, data, backbone=location, options=options)
        model = preprocessor.attached(model)
        sample = preprocessor.sample_feeds(model)
        backbone = open_backbone(
            model, tensor, pooling, sample, Publisher.of(location, preprocessor)
        )
        metadata = inherited_metadata(model) | preprocessor.metadata()
        return cls(backbone.pooled, probe(backbone, sample).shape[1], metadata, preprocessor.notes)
