"""What a run trains: the backbone's trainable part and the projection, and the data for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from arctune.data import DiskArray
from arctune.data.augmenter import Augmenter
from arctune.graph.builder import Builder
from arctune.model.backbone import Backbone
from arctune.model.export import CENTRES
from arctune.model.projection import (
    Projection,
    linear_projection,
    new_projection,
    standardisation,
    usual_width,
)
from arctune.model.transforms import Transform, Unfreeze
from arctune.train.augmentation import choose_augmenter
from arctune.train.batches import class_weights
from arctune.train.examples import Examples
from arctune.train.frozen import partition
from arctune.train.optimisers import ParameterGroup
from arctune.train.optimisers.adagrad import Adagrad
from arctune.train.preparation import Job
from arctune.train.recipe import Recipe


@dataclass(frozen=True)
class Network:
    """`model` maps `examples` to embeddings. `untrained` holds the backbone's own, row by row.

    `gain` brings the features of `untrained` to one scale.
    """

    backbone: Backbone
    adaptation: Transform
    projection: Projection | None
    model: onnx.ModelProto
    examples: Examples
    untrained: DiskArray
    gain: np.ndarray
    backbone_weights: list[str]
    projection_weights: list[str]

    @property
    def width(self) -> int:
        return self.projection.width if self.projection else self.untrained.shape[1]

    def parameter_groups(self, recipe: Recipe) -> list[ParameterGroup]:
        groups = []
        if self.backbone_weights:
            groups.append(
                ParameterGroup(tuple(self.backbone_weights), Adagrad(), recipe.backbone_rate)
            )
        if self.projection:
            rate = recipe.projection_rate
            rate = self.projection.usual_rate if rate is None else rate
            groups.append(ParameterGroup(tuple(self.projection_weights), Adagrad(), rate))
        usual = (0.2 if groups else 0.4) / math.sqrt(self.width)  # a unit centre's elements
        rate = usual if recipe.learning_rate is None else recipe.learning_rate
        return [*groups, ParameterGroup((CENTRES,), Adagrad(), rate)]

    def embed(self, projection: Projection | None, rows: np.ndarray) -> DiskArray:
        """The untrained backbone's embeddings of `rows`, through `projection`."""
        result = DiskArray(
            np.float32, (projection.width,) if projection else self.untrained.row_shape
        )
        project = projection.function() if projection else np.asarray
        for start in range(0, len(rows), 1024):
            result.append(project(self.untrained[rows[start : start + 1024]]))
        return result

    def merged(self, weights: Mapping[str, np.ndarray]) -> tuple[Backbone, Projection | None]:
        """The backbone and the projection with these weights."""
        whole, pooled = (
            self.adaptation.merge(model, weights)
            for model in (self.backbone.whole, self.backbone.pooled)
        )
        values = [weights[name] for name in self.projection_weights]
        projection = self.projection and self.projection.with_values(values)
        return replace(self.backbone, whole=whole, pooled=pooled), projection


def assemble(job: Job) -> Network:
    """The network of the job's own recipe."""
    if not job.recipe.augment:
        return build_network(job)
    untrained = embed_backbone(job)
    augmenter = choose_augmenter(job, untrained)
    job.notes.append(augmenter.describe())
    return build_network(job, untrained, augmenter)


def embed_backbone(job: Job) -> DiskArray:
    """The untrained backbone's embedding of every row, which several networks may share."""
    if job.recipe.augment:
        job.inputs.preprocessor.expect_repeats(job.inputs.data)
    parts = partition(job.backbone, [], job.inputs, job.width)
    examples = Examples(job.inputs, parts, job.session_device, job.show_progress, job.world)
    return examples.embed(parts.trainable, job.session_device, job.show_progress)


def build_network(
    job: Job, untrained: DiskArray | None = None, augmenter: Augmenter | None = None
) -> Network:
    """Caches the frozen part's results, and computes `untrained` from them unless it is given.

    With an `augmenter` nothing is cached, and the frozen part runs in each step.
    """
    backbone, recipe, data, width = job.backbone, job.recipe, job.inputs.data, job.width
    assert data.labels is not None
    device, show_progress = job.session_device, job.show_progress
    parts = partition(backbone, [] if augmenter else job.weights, job.inputs, width)
    examples = Examples(job.inputs, parts, device, show_progress, job.world, augmenter)
    if untrained is None:
        untrained = examples.embed(parts.trainable, device, show_progress)
    adaptation = Unfreeze(job.weights)
    model, backbone_weights = adaptation.apply(parts.trainable)
    if not job.weights and not augmenter:
        examples.keep_only(backbone.output, untrained)
        b = Builder()
        model = b.to_model([b.input(backbone.output, np.float32, ["batch", width])])

    row_weights = class_weights(data, np.arange(len(data)), recipe.balanced)[data.labels]
    mean, gain = job.world.on_root(
        lambda: standardisation(untrained, row_weights), "for the projection"
    )
    projection, names = None, list[str]()
    if recipe.tune != "head":
        size = recipe.width or usual_width(width, backbone.has_weights)
        if job.start:  # whose centres lie in the backbone's space
            projection = linear_projection(np.eye(width, dtype=np.float32))
        else:
            projection = new_projection(mean, gain, recipe.hidden, size, recipe.seed)
        model, names = projection.apply(model)
    return Network(
        backbone, adaptation, projection, model, examples, untrained, gain, backbone_weights, names
    )
