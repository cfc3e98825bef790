"""What a trial trains: the backbone's trainable part and the projection, and the data for them."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from arctune.graph.builder import Builder
from arctune.model.backbone import Backbone
from arctune.model.export import CENTRES
from arctune.model.projection import Projection, linear_projection, new_projection
from arctune.train.adversary import NO_TOKENS, with_token_vectors
from arctune.train.augmentation import choose_augmenter
from arctune.train.class_token import without_other_tokens
from arctune.train.corpus import Corpus
from arctune.train.examples import Examples
from arctune.train.frozen import partition
from arctune.train.optimisers import ParameterGroup
from arctune.train.optimisers.adagrad import Adagrad
from arctune.train.optimisers.adamw import AdamW
from arctune.train.plan import Trial
from arctune.train.rate_probe import BACKBONE_RATE
from arctune.train.step import DROPOUT
from arctune.train.views import VariedInputs, Views

_OPTIMISERS = {"adagrad": Adagrad, "adamw": AdamW}


@dataclass(frozen=True)
class Network:
    """`model` maps `examples` to embeddings. `in_training` is its form for the step."""

    trial: Trial
    backbone: Backbone
    projection: Projection | None
    model: onnx.ModelProto
    in_training: onnx.ModelProto
    examples: Examples
    width: int
    backbone_weights: list[str]
    projection_weights: list[str]

    def parameter_groups(self) -> list[ParameterGroup]:
        recipe, groups = self.trial.recipe, []
        if self.backbone_weights:
            given = BACKBONE_RATE if recipe.backbone_rate is None else recipe.backbone_rate
            optimiser = _OPTIMISERS[recipe.optimiser]()
            groups.append(ParameterGroup(tuple(self.backbone_weights), optimiser, given))
        if self.projection:
            usual = self.projection.usual_rate
            if self.backbone_weights and not recipe.hidden:  # few rows cannot teach both
                usual *= 1 - recipe.scarcity
            rate = usual if recipe.projection_rate is None else recipe.projection_rate
            groups.append(ParameterGroup(tuple(self.projection_weights), Adagrad(), rate))
        usual = (0.2 if groups else 0.4) / math.sqrt(self.width)  # a unit centre's elements
        rate = usual if recipe.learning_rate is None else recipe.learning_rate
        return [*groups, ParameterGroup((CENTRES,), Adagrad(), rate)]

    def merged(self, weights: Mapping[str, np.ndarray]) -> tuple[Backbone, Projection | None]:
        """The backbone and the projection with these weights."""
        whole, pooled = (
            self.trial.adaptation.merge(model, weights)
            for model in (self.backbone.whole, self.backbone.pooled)
        )
        values = [weights[name] for name in self.projection_weights]
        projection = self.projection and self.projection.with_values(values)
        return replace(self.backbone, whole=whole, pooled=pooled), projection


def build_network(corpus: Corpus, trial: Trial) -> Network:
    """Caches the frozen part's results. With fresh augmentation, it runs in each step instead."""
    job, recipe = corpus.job, trial.recipe
    backbone, augmenter = job.backbone, None
    if recipe.augment:
        augmenter = choose_augmenter(job, corpus.untrained)
        job.notes.extend({augmenter.describe()}.difference(job.notes))
    cut_at = [] if recipe.varies_afresh else trial.weights
    parts = partition(backbone, cut_at, job.inputs, job.width)
    running = (parts, job.session_device, job.show_progress, job.world)
    examples = Examples(job.inputs, *running, augmenter)
    if augmenter and recipe.views:
        seeds = ([recipe.seed, view, 2] for view in range(1, recipe.views))
        varied = [Examples(VariedInputs(job.inputs, augmenter, seed), *running) for seed in seeds]
        plain = copy.copy(examples)  # a cycle would keep the files until the collector ran
        examples.augmenter = Views([view.feeds for view in (plain, *varied)])
        job.notes.extend({examples.augmenter.describe()}.difference(job.notes))
    trainable = parts.trainable
    if trial.weights and job.device == "cpu":  # a GPU fuses whole blocks instead
        trainable = without_other_tokens(trainable)
    model, backbone_weights = trial.adaptation.apply(trainable)
    if not trial.weights and not augmenter:
        examples.keep_only(backbone.output, corpus.untrained)
        b = Builder()
        model = b.to_model([b.input(backbone.output, np.float32, ["batch", job.width])])

    projection, names, in_training = None, list[str](), None
    if job.start and recipe.tune != "head":  # whose centres lie in the backbone's space
        projection = linear_projection(np.eye(job.width, dtype=np.float32))
    elif recipe.tune != "head":
        size = job.exported_width
        projection = new_projection(corpus.mean, corpus.gain, recipe.hidden, size, recipe.seed)
    if projection:
        in_training = projection.apply(model, DROPOUT)[0] if recipe.dropout else None
        model, names = projection.apply(model)
    if recipe.adversarial and trial.weights:
        if named := with_token_vectors(in_training or model):
            in_training = named
        elif NO_TOKENS not in job.notes:
            job.notes.append(NO_TOKENS)
    return Network(
        trial,
        backbone,
        projection,
        model,
        in_training or model,
        examples,
        job.exported_width,
        backbone_weights,
        names,
    )
