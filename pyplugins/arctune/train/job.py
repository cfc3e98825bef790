"""`finetune`: from a user's files to a trained model and a report."""

import math
import sys
import time
import zlib
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from arctune import data as reading
from arctune import runtime
from arctune.data import Dataset, PreprocessOptions, ReadOptions
from arctune.data.checksums import data_checksum
from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.model.backbone import (
    LARGEST_BYTES,
    Backbone,
    identity_model,
)
from arctune.model.blocks import choose_weights
from arctune.model.damage import blaming
from arctune.report import Epoch, Report
from arctune.report.accuracy import unseen_class_notes
from arctune.train.assessment import Evaluation, assess, validation_notes
from arctune.train.checkpoint import check_replaceable, checksum
from arctune.train.distributed.team import ALONE, Team
from arctune.train.executor import explaining_exhaustion, session_device
from arctune.train.fitting import Fitting
from arctune.train.loop import Checkpoints, Progress
from arctune.train.network import Network, assemble
from arctune.train.opening import open_inputs
from arctune.train.settings import Settings
from arctune.train.start import Start
from arctune.utils.files import check_destinations, remove_drafts, replacing

Location = str | PathLike[str]


def finetune(
    train: Any,
    out: Location,
    *,
    backbone: Location | None = None,
    start_from: Location | None = None,
    eval: Any = None,
    device: str = "cpu",
    embedding_out: Location | None = None,
    checkpoint: Location | None = None,
    checkpoint_seconds: float | None = None,
    resume: bool = False,
    progress: bool = True,
    read: ReadOptions | None = None,
    preprocess: PreprocessOptions | None = None,
    team: Team = ALONE,
    **settings: Any,
) -> Report:
    """Trains a model, writes it to `out` as standard ONNX, and reports how good it is.

    Args:
        train: A file, a folder of images, or a pair (inputs, labels).
        backbone: An ONNX file, its folder or a Hugging Face id. Without one, `train` holds vectors.
        start_from: A classifier, imported or trained here, whose classes, centres and loss the run
            starts with. Without `backbone`, it is the backbone too.
        eval: Data like `train`. It is scored with the exported file and never steers training.
        device: "cpu", "cuda", "cuda:N" or "tensorrt".
        embedding_out: Also write the backbone alone, with its own inputs and outputs.
        checkpoint: Where the run is saved and kept. By default it is beside `out`, until the end.
        checkpoint_seconds: The time between checkpoints; by default 60, or more if they are slow.
        resume: Go on from the checkpoint, if there is one.
        progress: Show progress bars on a terminal.
        read: How to read the files, where they do not make it plain.
        preprocess: The tokenizer and image settings, where the backbone's own will not do.
        team: From `arctune.sharded`, to spread the classes over MPI ranks. All get the report.
        **settings: `epochs`, `tune`, `margin` and the other flags of `arctune finetune`.
    """
    started, asked = time.monotonic(), Settings(**settings)
    if not isinstance(out, str | PathLike):
        raise InputError("out must be a file's path. Inputs and labels go in one pair: (x, y).")
    if checkpoint_seconds is not None and math.isnan(checkpoint_seconds):
        raise InputError("checkpoint_seconds must be a number, not nan.")
    out_path = Path(out).expanduser()
    embedding_path = Path(embedding_out).expanduser() if embedding_out else None
    saved_path = Path(checkpoint or f"{out_path}.checkpoint").expanduser()
    file = None if backbone is None else reading.find_backbone(backbone)
    sources = [train, eval, file, start_from]
    check_destinations([out_path, embedding_path, saved_path], sources)
    if checkpoint and not resume:
        check_replaceable(saved_path)
    device, progress = team.open_device(device), progress and team.rank == 0
    forward_device = session_device(device)
    runtime.create_session(identity_model((1,)), forward_device)  # refuses a missing device now

    start_path = None if start_from is None else Path(start_from).expanduser()
    with blaming(file, start_path):
        start = Start.read(start_path) if start_path else None
        opened, inputs, width = open_inputs(train, backbone, file, start, asked, read, preprocess)
        weights = choose_weights(opened.pooled, asked.tune, asked.tune_weights)
    data = inputs.data
    if start:
        start.require_width(width)
        asked = start.settings(asked, data.has_soft_labels)
    held = None
    if eval is not None:
        options = read and replace(read, labels_file=None)  # that file labels the training data
        held = reading.open_dataset(eval, kind=data.kind, options=options).like(data)
    chosen, notes = _resolve(asked, data, opened, team.size)
    notes = [*data.notes, *inputs.preprocessor.notes, *notes]
    if weights and inputs.sees_padding:
        notes.append(
            "The backbone takes no attention mask, so it sees the padding of training batches. "
            "Validation and prediction use none."
        )
    if held is not None:
        notes += [*held.notes, *unseen_class_notes(held, data.classes)]

    identity = _identity(chosen, inputs, opened)
    identity["the starting centres' checksum"] = start and checksum({"centres": start.centres})
    checkpoints = Checkpoints(saved_path, checkpoint_seconds, identity, team)
    team.require_same(
        {
            **checkpoints.identity,
            "the embedding's width": width,
            "keeping the checkpoint": bool(checkpoint),
            "finding a checkpoint to resume": resume and saved_path.exists(),
        }
    )
    own, each = team.shard(len(data.classes)).classes, chosen.sub_centres
    state, saved = Progress(), dict[str, np.ndarray]()
    if resume and team.rank == 0:
        for path in filter(None, (saved_path, out_path, embedding_path)):
            remove_drafts(path)
    if resume and saved_path.exists():
        state, saved = checkpoints.load(
            range(own.start * each, own.stop * each) if team.size > 1 else None
        )
    elif resume:
        notes.append(f"There was no checkpoint at {saved_path}, so the run started afresh.")
    elif saved_path.exists() and progress:
        print(f"Starting afresh. --resume would go on from {saved_path}.", file=sys.stderr)

    evaluation = None
    with blaming(file, start_path), explaining_exhaustion():
        if held is not None:
            evaluation = Evaluation(Inputs(held, inputs.preprocessor, opened.whole))
            team.on_first(
                partial(evaluation.embed, opened, width, forward_device, progress),
                "for the evaluation data",
            )
        network = assemble(
            opened, weights, inputs, width, chosen, forward_device, progress, team, bool(start)
        )
        if start and data.labels is not None:
            notes += start.accuracy_notes(network.untrained, data.labels)
        fitting = Fitting(network, chosen, device, checkpoints, progress, team, start)
        loop = fitting.fit(state, saved)
    if chosen.validation and chosen.epochs and not state.best_epoch:
        notes.append("No class had a row to hold out: there is no best epoch and no threshold.")
    if held is None and state.best_epoch:
        accuracy = state.history[state.best_epoch - 1][2] or 0.0
        notes += team.on_first(
            lambda: validation_notes(network, chosen, accuracy), "for the baselines"
        )
    if state.refitting:
        notes.append(
            "The model was trained again with the held-out rows. Validation accuracy and the "
            "threshold are those of the first run."
        )

    if team.size > 1 and len(data.classes) * each * network.width * 4 > LARGEST_BYTES:
        forward_device = "cpu"  # all the centres may not fit on one GPU
    with ExitStack() as drafts, blaming(file, start_path):  # old models stay until all is done

        def draft_of(path: Path) -> Path:
            return drafts.enter_context(replacing(path)) if team.rank == 0 else path

        draft = draft_of(out_path)
        parity = fitting.export(loop, draft, embedding_path and draft_of(embedding_path))
        if checkpoint or evaluation:
            loop.save()
        del loop
        try:
            results = team.on_first(
                lambda: assess(
                    draft, network, evaluation, state.threshold, forward_device, progress
                ),
                "for the evaluation",
            )
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"--resume goes on from {saved_path}") from None
        team.on_first(drafts.close, "for the export")
    if not checkpoint:
        checkpoints.remove()

    facts = _facts(network, chosen, state, backbone, device)
    facts.update({"start_from": str(start_from)} if start else {})
    facts.update({"ranks": team.size} if team.size > 1 else {})
    facts.update(parity=parity, seconds=round(time.monotonic() - started, 1))
    return Report(
        title=out_path.name,
        facts=facts,
        history=[Epoch(*epoch) for epoch in state.history],
        best_epoch=state.best_epoch,
        losses=state.losses.tolist(),
        notes=notes,
        measured_on=held.source if held else None,
        **results,
    )


def _resolve(
    asked: Settings, data: Dataset, backbone: Backbone, ranks: int
) -> tuple[Settings, list[str]]:
    settings = asked.resolved(len(data), len(data.classes), data.has_soft_labels)
    assert settings.batch_size is not None
    if data.has_soft_labels and ranks > 1:
        raise InputError("Soft labels cannot be sharded. Train on one rank, or with hard labels.")
    notes = []
    if asked.validation is None and not settings.validation:
        notes.append("Too few rows to hold some out: there is no best epoch and no threshold.")
    if (fixed := (backbone.fixed_batch or 0) * ranks) and settings.trains_backbone:
        accumulate = max(1, settings.batch_size * settings.accumulate // fixed)
        settings = replace(settings, batch_size=fixed, accumulate=accumulate)
        notes.append(f"The batch size is fixed at {fixed}; {accumulate} batches make an update.")
    return settings, notes


def _identity(settings: Settings, inputs: Inputs, backbone: Backbone) -> dict[str, Any]:
    """What must be the same to resume. An even sample shows how the inputs are preprocessed."""
    data = inputs.data
    assert data.labels is not None
    sample = inputs.feeds(np.linspace(0, len(data) - 1, 64).astype(np.int64))
    weights = 0
    for tensor in backbone.pooled.graph.initializer:
        weights = zlib.crc32(tensor.raw_data or tensor.SerializeToString(), weights)
    return {
        **asdict(settings),
        "rows": len(data),
        "the labels' checksum": checksum({"labels": data.labels}, "\n".join(data.classes)),
        "the inputs' checksum": checksum(sample),
        "the data's checksum": data_checksum(data),
        "the backbone's checksum": weights,
    }


def _facts(
    network: Network, settings: Settings, state: Progress, backbone: Location | None, device: str
) -> dict[str, Any]:
    data, rates = network.examples.inputs.data, network.rates(settings)
    sizes = (int(np.prod(t.dims)) for t in network.model.graph.initializer if t.name in rates)
    source = {"backbone": str(backbone), "embedding": network.backbone.tensor} if backbone else {}
    return {
        **source,
        "rows": len(data),
        "classes": len(data.classes),
        "tune": " ".join([settings.tune, *settings.tune_weights]),
        "trained_weights": sum(sizes) + len(data.classes) * settings.sub_centres * network.width,
        **{name: getattr(settings, name) for name in ("loss", "margin", "scale", "epochs")},
        "batch_size": settings.batch_size,
        "precision": settings.precision,
        "device": device,
        "seed": settings.seed,
        "skipped_steps": state.skipped,
    }
