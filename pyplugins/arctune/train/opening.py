"""Opens a backbone and the training data, and checks that they fit each other."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from arctune import data as reading
from arctune.data import PreprocessOptions, ReadOptions
from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.model.backbone import (
    Backbone,
    identity_model,
    open_backbone,
    probe,
    read_model,
)
from arctune.train.settings import Settings
from arctune.train.start import Start

Location = str | PathLike[str]


def open_inputs(
    train: Any,
    location: Location | None,
    file: Path | None,
    start: Start | None,
    settings: Settings,
    read: ReadOptions | None,
    preprocess: PreprocessOptions | None,
) -> tuple[Backbone, Inputs, int]:
    """The backbone, the training data as its inputs, and the width of its embedding."""
    if location is None and start is None and (settings.trains_backbone or settings.embedding):
        raise InputError("tune=last, tune=all, tune_weights and embedding need a backbone.")
    model, tensor = None if file is None else read_model(file), settings.embedding
    if start and model is None:
        model = start.embedder
        tensor = tensor or model.graph.output[0].name
    takes_text = model is not None and reading.backbone_kind(model) == "text"
    data = reading.open_dataset(train, kind="text" if takes_text else None, options=read)
    data = start.relabelled(data) if start else data
    if len(data.classes) < 2:
        raise InputError(
            f"Training needs two classes or more. {data.source} has {len(data.classes)}."
        )
    preprocessor = reading.make_preprocessor(model, data, backbone=location, options=preprocess)
    model = model or identity_model(data.row_shape)
    inputs = Inputs(data, preprocessor, model)
    sample = inputs.feeds(np.arange(min(3, len(data))))
    backbone = open_backbone(model, tensor, settings.pooling or "mean", sample)
    return backbone, inputs, probe(backbone, sample).shape[1]
