"""Opens a backbone and the training data, and checks that they fit each other."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from arctune import data as reading
from arctune.data import PreprocessOptions, ReadOptions
from arctune.data.inputs import Inputs
from arctune.data.opening import open_for_features
from arctune.data.preprocessing import recorded_columns, required_kind
from arctune.errors import InputError
from arctune.model.backbone import (
    Backbone,
    identity_model,
    open_backbone,
    probe,
    read_model,
)
from arctune.model.embedding import tower
from arctune.model.export import check_names_fit
from arctune.model.publisher import Publisher
from arctune.model.raw_pixels import without_raw_pixels
from arctune.train.former import former_options, former_tensor
from arctune.train.layer_choice import choose_layer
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
    former_defaults: bool = False,
) -> tuple[Backbone, Inputs, int]:
    """The backbone, the training data as its inputs, and the width of its embedding.

    `former_defaults` reads both as the runs in checkpoints of formats 1 and 2 did.
    """
    if location is None and start is None and (settings.trains_backbone or settings.embedding):
        raise InputError("tune=last, tune=all, tune_weights and embedding need a backbone.")
    model, tensor = None if file is None else read_model(file), settings.embedding
    if start and model is None:
        model = without_raw_pixels(start.embedder)
        tensor = tensor or model.graph.output[0].name
    kind = None if model is None else required_kind(model, location, preprocess)
    mode = settings.pooling
    if former_defaults and model is not None:
        tensor, mode = tensor or former_tensor(model), mode or "mean"
        preprocess = former_options(model, location, preprocess)
    if former_defaults:
        read = replace(read or ReadOptions(), whole_labels=True)
    columns = recorded_columns(model) if model else ()
    if columns or former_defaults:  # the columns have been chosen
        data = open_for_features(train, kind, True, read or ReadOptions(), columns)
    else:
        data = reading.open_dataset(train, kind=kind, options=read)
    data = start.relabelled(data) if start else data
    if len(data.classes) < 2:
        raise InputError(
            f"Training needs two classes or more. {data.source} has {len(data.classes)}."
        )
    check_names_fit(data.classes, data.source)
    model = model and tower(model, data.kind)
    preprocessor = reading.make_preprocessor(model, data, backbone=location, options=preprocess)
    model = preprocessor.attached(model) if model else identity_model(data.row_shape)
    inputs = Inputs(data, preprocessor, model)
    sample = inputs.sample()
    publisher = None if location is None else Publisher.of(location, preprocessor)
    backbone = open_backbone(model, tensor, mode, sample, publisher)
    notes = inputs.notes()
    if data.kind == "audio" and not (tensor or mode or start or settings.tune_weights):
        backbone, chosen = choose_layer(backbone, inputs, settings)
        notes += chosen
    preprocessor.notes = (*preprocessor.notes, *notes)
    return backbone, inputs, probe(backbone, sample).shape[1]
