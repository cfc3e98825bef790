"""Ways of adapting a model. `Projection` is another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx

from arctune.graph.edits import with_weights
from arctune.graph.precision import with_single_weights


class Transform(Protocol):
    def apply(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
        """The model to train, and the names of its float32 weights that train."""

    def merge(self, model: onnx.ModelProto, trained: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """The model to export: a plain one, with what those weights learnt."""


@dataclass(frozen=True)
class Unfreeze:
    """Trains some of a model's own weights."""

    weights: list[str]

    def apply(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
        return with_single_weights(model, self.weights), self.weights

    def merge(self, model: onnx.ModelProto, trained: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        own = {name: trained[name] for name in self.weights}
        return with_weights(model, own) if own else model


@dataclass(frozen=True)
class Chain:
    """Several transforms, each of which adapts weights of its own."""

    transforms: list[Transform]

    def apply(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
        weights = []
        for transform in self.transforms:
            model, own = transform.apply(model)
            weights += own
        return model, weights

    def merge(self, model: onnx.ModelProto, trained: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        for transform in self.transforms:
            model = transform.merge(model, trained)
        return model
