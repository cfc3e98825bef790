"""The first phase of `finetune`: opens and checks everything, before any work is done."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from arctune import runtime
from arctune.data import Dataset, PreprocessOptions, ReadOptions, find_backbone, open_dataset
from arctune.data.checksums import data_checksum
from arctune.data.inputs import Inputs
from arctune.data.overlap import overlap_notes
from arctune.errors import InputError
from arctune.model.backbone import Backbone, identity_model
from arctune.model.damage import diagnosing
from arctune.model.projection import usual_width
from arctune.model.sources import backbone_files, check_not_backbone
from arctune.model.transforms import Unfreeze
from arctune.report.accuracy import unseen_class_notes
from arctune.train.checkpoint import Checkpoint, check_replaceable, checksum
from arctune.train.checkpointer import Checkpointer
from arctune.train.devices import session_device
from arctune.train.distributed.world import Shard, World
from arctune.train.opening import open_inputs
from arctune.train.plan import Plan, make_plan
from arctune.train.program import PROGRAM_VERSION
from arctune.train.recipe import RULES, Recipe, resolve
from arctune.train.settings import Settings
from arctune.train.start import Start
from arctune.train.trainer_state import RunState, TrainerState
from arctune.utils.files import check_destinations, is_in_place, remove_drafts

Location = str | PathLike[str]

_FOR_GPU = "planning for a GPU"
_FEEDS = "the inputs' checksum"
_ROW_WISE = "one moment for each centre"

ROW_WISE_ELEMENTS = 2**24  # of all ranks' centres


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `finetune`. The caller will write `also_written` afterwards."""

    train: Any
    eval: Any
    eval_labels_file: Location | None = None
    backbone: Location | None
    start_from: Path | None
    out: Path
    embedding_out: Path | None
    also_written: Sequence[Path | None] = ()
    checkpoint: Path | None
    checkpoint_seconds: float | None
    resume: bool
    device: str
    progress: bool
    read: ReadOptions | None
    preprocess: PreprocessOptions | None
    settings: Settings

    @property
    def checkpoint_path(self) -> Path:
        return self.checkpoint or Path(f"{self.out}.checkpoint")

    @property
    def in_place(self) -> bool:
        return self.start_from is not None and is_in_place(self.out, self.start_from)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run that is ready to begin.

    Attributes:
        width: Of the backbone's embedding.
        lacks_rows: Some classes of the model to start from have no rows.
        row_wise: Where the head can be fused, it is, and each centre has one Adagrad moment.
        models: The files that a failure may be due to.
        saved: The tensors of the checkpoint that is resumed, if one is.
    """

    recipe: Recipe
    backbone: Backbone
    width: int
    plan: Plan
    inputs: Inputs
    eval: Dataset | None
    start: Start | None
    lacks_rows: bool
    row_wise: bool
    models: tuple[Path | None, ...]
    world: World
    shard: Shard
    device: str
    session_device: str
    show_progress: bool
    checkpointer: Checkpointer
    saved: dict[str, np.ndarray]
    notes: list[str]

    @property
    def state(self) -> RunState:
        return self.checkpointer.state

    @property
    def exported_width(self) -> int:
        return _exported_width(self.recipe, self.backbone, self.width, self.start)


def _exported_width(recipe: Recipe, backbone: Backbone, width: int, start: Start | None) -> int:
    if start or recipe.tune == "head":
        return width
    return recipe.width or usual_width(width, backbone.has_weights)


def _is_row_wise(recipe: Recipe, classes: int, width: int) -> bool:
    """With no projection, only a moment for each element evens out features of unequal size."""
    return classes * width >= ROW_WISE_ELEMENTS and recipe.tune != "head"


def prepare(request: Request, world: World) -> Job:
    asked, path = request.settings, request.checkpoint_path
    if request.checkpoint_seconds is not None and math.isnan(request.checkpoint_seconds):
        raise InputError("checkpoint_seconds must be a number, not nan.")
    file = None if request.backbone is None else find_backbone(request.backbone)
    _check_outputs(request, [request.train, request.eval])
    if not request.resume:
        check_replaceable(path, named=request.checkpoint is not None)
    device = world.open_device(request.device)
    forward_device = session_device(device)
    runtime.create_session(identity_model((1,)), forward_device)  # refuses a missing device now
    resumed = Checkpoint.load(path) if request.resume and path.exists() else None
    rules = 1 if resumed and resumed.identity.get("rules") == 1 else RULES

    with diagnosing(file, request.start_from):
        start = Start.read(request.start_from, file) if request.start_from else None
        backbone, inputs, width = open_inputs(
            request.train,
            request.backbone,
            file,
            start,
            asked,
            request.read,
            request.preprocess,
            rules == 1,
        )
    data, warnings = inputs.data, list[str]()
    lacks_rows = start is not None and start.lacks_rows(data)
    if start:
        start.require_width(width)
        asked = start.settings(asked, data.has_soft_labels)
    if lacks_rows and rules > 1:
        asked, warnings = Start.holding(asked)
    if data.has_soft_labels and world.size > 1:
        raise InputError("Soft labels cannot be sharded. Train on one rank, or with hard labels.")
    # A resumed run keeps its plan, on any device.
    for_gpu = resumed.identity.get(_FOR_GPU) is True if resumed else device != "cpu"
    fixed_batch = (backbone.fixed_batch or 0) * world.size
    recipe, notes = resolve(asked, data, width, fixed_batch, rules, for_gpu)
    notes = [*data.notes, *inputs.preprocessor.notes, *warnings, *notes]
    with diagnosing(file, request.start_from):
        may_adapt = not (start or device.startswith("tensorrt"))
        plan = make_plan(asked, recipe, backbone, inputs, width, for_gpu, may_adapt)
    if resumed and rules == 1 and recipe.trains_backbone:  # its blocks may have been other ones
        weights = [t.name for t in backbone.pooled.graph.initializer if t.name in resumed.tensors]
        plan = Plan([replace(plan.trials[0], weights=weights, adaptation=Unfreeze(weights))])
    if start and file:
        notes += start.backbone_notes()
    if recipe.trains_backbone and inputs.sees_padding and not inputs.window:
        notes.append(
            "The backbone takes no attention mask, so it sees the padding of training batches. "
            "Validation and prediction use none."
        )
    if request.eval is None:
        held = data.held_out()
    else:
        options = replace(request.read or ReadOptions(), labels_file=request.eval_labels_file)
        held = open_dataset(request.eval, options=replace(options, split=None), like=data)
    if held is not None:
        notes += [*held.notes, *unseen_class_notes(held, data.classes), *overlap_notes(held, data)]
        notes += Inputs(held, inputs.preprocessor, backbone.whole).notes()
    _check_outputs(request, [data, held])

    identity = _identity(recipe, inputs, backbone, start)
    row_wise = _is_row_wise(
        recipe, len(data.classes), _exported_width(recipe, backbone, width, start)
    )
    row_wise = resumed.identity.get(_ROW_WISE) is True if resumed else row_wise
    identity[_FOR_GPU], identity[_ROW_WISE] = for_gpu, row_wise or None  # as runs without it have
    identity["the plan"] = [
        f"{t.name}, {t.recipe.epochs} epochs, {t.most_folds} folds" for t in plan.trials
    ]
    identity |= _adapting_record(asked, plan)
    state = RunState([TrainerState() for _ in plan.trials])
    keep = request.checkpoint is not None
    checkpointer = Checkpointer(path, request.checkpoint_seconds, identity, state, keep, world)
    agreed = {"keeping the checkpoint": keep, "finding a checkpoint to resume": bool(resumed)}
    world.require_same({**identity, "the embedding's width": width, **agreed})
    shard = world.shard(len(data.classes))
    saved = dict[str, np.ndarray]()
    if request.resume and world.rank == 0:
        for written in filter(None, (path, request.out, request.embedding_out)):
            remove_drafts(written)
    if resumed:
        if (
            rules == 1
            and data.kind == "images"
            and resumed.identity.get(_FEEDS) != identity[_FEEDS]
        ):
            resumed.identity[_FEEDS] = identity[_FEEDS]
            notes.append("The run began with other preprocessing, and went on with this release's.")
        saved = checkpointer.resume(resumed, shard.centre_rows(recipe.sub_centres))
    elif request.resume:
        notes.append(f"There was no checkpoint at {path}, so the run started afresh.")
    return Job(
        recipe=recipe,
        backbone=backbone,
        width=width,
        plan=plan,
        inputs=inputs,
        eval=held,
        start=start,
        lacks_rows=lacks_rows,
        row_wise=row_wise,
        models=(file, request.start_from),
        world=world,
        shard=shard,
        device=device,
        session_device=forward_device,
        show_progress=request.progress and world.rank == 0,
        checkpointer=checkpointer,
        saved=saved,
        notes=notes,
    )


def _check_outputs(request: Request, data: list[Any]) -> None:
    """Only the model to start from may be replaced, and only by the classifier."""
    sources = [*data, *backbone_files(request.backbone, request.preprocess)]
    others = [request.embedding_out, request.checkpoint_path, *request.also_written]
    check_destinations([request.out, *others], sources)
    check_not_backbone([request.out, *others], request.backbone)
    check_destinations(others if request.in_place else [request.out, *others], [request.start_from])


def _adapting_record(asked: Settings, plan: Plan) -> dict[str, Any]:
    """What changes the backbone's training under `auto`, but perhaps not the projection's."""
    trial = plan.trials[-1]
    if not trial.is_speculative:
        return {}
    found = {name: getattr(asked, name) for name in ("augment", "dropout", "precision")}
    found |= {name: getattr(trial.recipe, name) or None for name in ("adversarial", "views")}
    return {f"{name} for the backbone": value for name, value in found.items()}


def _identity(
    recipe: Recipe, inputs: Inputs, backbone: Backbone, start: Start | None
) -> dict[str, Any]:
    """What must be the same to resume. An even sample shows how the inputs are preprocessed."""
    data = inputs.data
    assert data.labels is not None
    sample = inputs.feeds(np.linspace(0, len(data) - 1, 64).astype(np.int64))
    weights = 0
    for tensor in backbone.pooled.graph.initializer:
        weights = zlib.crc32(tensor.raw_data or tensor.SerializeToString(), weights)
    return {
        **recipe.record(),
        "the program's version": PROGRAM_VERSION,
        "rows": len(data),
        "the labels' checksum": checksum({"labels": data.labels}, "\n".join(data.classes)),
        _FEEDS: checksum(sample),
        "the data's checksum": data_checksum(data),
        "the backbone's checksum": weights,
        "the starting centres' checksum": start and checksum({"centres": start.centres}),
    }
