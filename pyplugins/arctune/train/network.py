"""What a run trains: the backbone's live part and the projection, with the data that feeds them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx

from arctune.data import DiskArray
from arctune.data.inputs import Inputs
from arctune.graph.builder import Builder
from arctune.graph.edits import with_weights
from arctune.graph.precision import with_single_weights
from arctune.model.backbone import Backbone
from arctune.model.export import CENTRES
from arctune.model.projection import Projection, identity_projection, new_projection, usual_width
from arctune.runtime import create_session
from arctune.train.distributed.team import Team
from arctune.train.examples import Examples
from arctune.train.frozen import cut_backbone
from arctune.train.settings import Settings


@dataclass(frozen=True)
class Network:
    """`model` maps `examples` to embeddings. `untrained` holds the backbone's own, row by row."""

    backbone: Backbone
    projection: Projection | None
    model: onnx.ModelProto
    examples: Examples
    untrained: DiskArray
    backbone_weights: list[str]
    projection_weights: list[str]

    @property
    def width(self) -> int:
        return self.projection.width if self.projection else self.untrained.shape[1]

    def rates(self, settings: Settings) -> dict[str, float]:
        """The learning rate of everything that trains."""
        rates = dict.fromkeys(self.backbone_weights, settings.backbone_rate)
        if self.projection:
            rate = settings.projection_rate
            rate = self.projection.usual_rate if rate is None else rate
            rates.update(dict.fromkeys(self.projection_weights, rate))
        usual = (0.2 if rates else 0.4) / math.sqrt(self.width)  # a unit centre's elements
        rate = settings.learning_rate
        return {**rates, CENTRES: usual if rate is None else rate}

    def starting_embeddings(self, rows: np.ndarray) -> DiskArray:
        result, session = DiskArray(np.float32, (self.width,)), None
        if self.projection:
            b = Builder()
            x = b.input("x", np.float32, ["rows", *self.untrained.row_shape])
            session = create_session(b.to_model([self.projection.add(b, x)[0]]))
        for start in range(0, len(rows), 1024):
            values = self.untrained[rows[start : start + 1024]]
            result.append(session.run(None, {"x": values})[0] if session else values)
        return result

    def trained(self, weights: dict[str, np.ndarray]) -> tuple[Backbone, Projection | None]:
        """The backbone and the projection with these weights."""
        own = {name: weights[name] for name in self.backbone_weights}
        backbone = self.backbone
        if own:
            whole, pooled = (with_weights(m, own) for m in (backbone.whole, backbone.pooled))
            backbone = replace(backbone, whole=whole, pooled=pooled)
        values = [weights[name] for name in self.projection_weights]
        return backbone, self.projection and self.projection.with_values(values)


def projected(
    model: onnx.ModelProto, projection: Projection | None
) -> tuple[onnx.ModelProto, list[str]]:
    """`model` followed by the projection, and the names of the projection's weights."""
    if projection is None:
        return model, []
    b = Builder(model)
    output, names = projection.add(b, model.graph.output[0].name)
    return b.to_model([output]), names


def assemble(
    backbone: Backbone,
    weights: list[str],
    inputs: Inputs,
    width: int,
    settings: Settings,
    device: str,
    show_progress: bool,
    team: Team,
    keep_embedding: bool = False,
) -> Network:
    """Runs the backbone once over the data, to fill the cache and to start the new layers.

    With `keep_embedding`, the projection changes nothing at first, as given centres require.
    """
    cut = cut_backbone(backbone, weights, inputs, width)
    examples = Examples(inputs, cut, device, show_progress, team)
    untrained = examples.embed(cut.live, device, show_progress)
    live, projection = with_single_weights(cut.live, weights), None
    if not weights:
        examples.keep_only(backbone.output, untrained)
        b = Builder()
        live = b.to_model([b.input(backbone.output, np.float32, ["batch", width])])
    if settings.tune != "head" and keep_embedding:
        projection = identity_projection(width)
    elif settings.tune != "head":
        size = settings.width or usual_width(width, backbone.has_weights)
        projection = team.on_first(
            lambda: new_projection(untrained, settings.hidden, size, settings.seed),
            "for the projection",
        )
    model, names = projected(live, projection)
    return Network(backbone, projection, model, examples, untrained, weights, names)
