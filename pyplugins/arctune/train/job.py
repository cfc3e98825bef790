"""`finetune`: from a user's files to a trained model and a report."""

import math
import time
from contextlib import ExitStack, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data import PreprocessOptions, ReadOptions
from arctune.errors import ArctuneError, InputError
from arctune.model.damage import diagnosing
from arctune.report import Epoch, Report
from arctune.report.advice import next_steps
from arctune.report.preprocessing import preprocessing_record
from arctune.report.results import Candidate, Recipes
from arctune.runtime.executor import explaining_exhaustion
from arctune.train.assessment import assess, check_labels, embed_untrained
from arctune.train.distributed.world import SINGLE_PROCESS, World
from arctune.train.exporting import export
from arctune.train.fitting import TRAINED, Fitted, Fitting
from arctune.train.network import Network, assemble
from arctune.train.preparation import Job, Location, Request, prepare
from arctune.train.settings import Settings
from arctune.train.split import Split
from arctune.train.trainer import Trainer
from arctune.utils.files import replacing
from arctune.utils.locks import locked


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
    team: World = SINGLE_PROCESS,
    **settings: Any,
) -> Report:
    """Trains a model, writes it to `out` as standard ONNX, and reports how good it is.

    Args:
        train: A file, a folder of images, or a pair (inputs, labels).
        backbone: An ONNX file, its folder or a Hugging Face id. Without one, `train` holds vectors.
        start_from: A classifier, imported or trained here, whose classes, centres and loss the run
            starts with. Without `backbone`, it is the backbone too. It may be `out`.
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
    if not isinstance(out, str | PathLike):
        raise InputError("out must be a file's path. Inputs and labels go in one pair: (x, y).")
    request = Request(
        train=train,
        eval=eval,
        backbone=backbone,
        start_from=as_path(start_from),
        out=Path(out).expanduser(),
        embedding_out=as_path(embedding_out),
        checkpoint=as_path(checkpoint),
        checkpoint_seconds=checkpoint_seconds,
        resume=resume,
        device=device,
        progress=progress,
        read=read,
        preprocess=preprocess,
        settings=Settings(**settings),
    )
    return run(request, team)


def run(request: Request, world: World) -> Report:
    """Prepares, fits, exports and evaluates. The old files stay until all of that has succeeded."""
    started = time.monotonic()
    with ExitStack() as stack:
        if request.in_place and world.rank == 0:
            stack.enter_context(locked(request.out))
        job = prepare(request, world)
        stack.enter_context(diagnosing(*job.models))
        stack.enter_context(explaining_exhaustion())

        before = embed_untrained(job)
        network = assemble(job)
        if job.start:
            job.notes.extend(job.start.accuracy_notes(network.untrained, job.inputs.data))
        suspects = check_labels(job, network)
        fitting = Fitting(job, network)
        fitted = fitting.fit()

        drafts = stack.enter_context(ExitStack())
        writing = replacing if world.rank == 0 else nullcontext
        draft = drafts.enter_context(writing(request.out))
        alone = request.embedding_out and drafts.enter_context(writing(request.embedding_out))
        parity = _export_and_save(job, network, fitted, fitting.trainer, draft, alone)
        report = _describe(request, job, network, fitted, fitting.trainer)
        report["recipes"] = _recipes(job, fitted, fitting._split)
        thresholds = fitted.thresholds
        del fitting, fitted  # the evaluation needs the device's memory

        try:
            results = assess(job, draft, network.untrained, before, thresholds)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"--resume goes on from {job.checkpointer.path}") from None
        world.on_root(drafts.close, "for the export")
    job.checkpointer.finish()

    report["facts"].update(parity=parity, seconds=round(time.monotonic() - started, 1))
    notes = [*job.notes, *job.state.notes, *job.checkpointer.notes]
    result = Report(**report, **results, notes=notes, suspects=suspects)
    result.advice = next_steps(result, job.inputs)
    return result


def as_path(location: Location | None) -> Path | None:
    return Path(location).expanduser() if location else None


def _export_and_save(
    job: Job,
    network: Network,
    fitted: Fitted,
    trainer: Trainer | None,
    out: Path,
    embedding_out: Path | None,
) -> float:
    """The model gets the disk's room first. If it or its evaluation fails, no training is lost."""
    try:
        parity = export(job, network, fitted, out, embedding_out)
    except ArctuneError:
        if trainer:
            trainer.save()
        raise
    if trainer and (job.checkpointer.keep or job.eval is not None):
        trainer.save()
    return parity


def _describe(
    request: Request, job: Job, network: Network, fitted: Fitted, trainer: Trainer | None
) -> dict[str, Any]:
    """The parts of the report that need no evaluation data."""
    data, recipe = job.inputs.data, job.recipe
    names = {*network.backbone_weights, *network.projection_weights}
    weights = sum(math.prod(t.dims) for t in network.model.graph.initializer if t.name in names)
    source = {"backbone": str(request.backbone), "embedding": job.backbone.tensor}
    facts = {
        **(source if request.backbone else {}),
        "rows": len(data),
        "classes": len(data.classes),
        "tune": " ".join([recipe.tune, *recipe.tune_weights]),
        "kept": fitted.name,
        "trained_weights": weights + len(data.classes) * recipe.sub_centres * network.width,
        **{name: getattr(recipe, name) for name in ("loss", "margin", "scale", "epochs")},
        "batch_size": recipe.batch_size,
        "precision": recipe.precision,
        "device": job.device,
        "seed": recipe.seed,
        "skipped_steps": job.state.skipped,
        **({"start_from": str(request.start_from)} if job.start else {}),
        **({"ranks": job.world.size} if job.world.size > 1 else {}),
    }
    history = trainer.history() if trainer else []
    return {
        "title": request.out.name,
        "facts": facts,
        "history": [Epoch(epoch, *values) for epoch, values in enumerate(history, 1)],
        "best_epoch": job.state.best_epoch if fitted.name == TRAINED else None,
        "losses": trainer.first_losses() if trainer else [],
        "measured_on": None if job.eval is None else job.eval.source,
        "preprocessing": preprocessing_record(job.inputs.preprocessor),
    }


def _recipes(job: Job, fitted: Fitted, split: Split) -> Recipes | None:
    tried = [Candidate(name, share, name == fitted.name) for name, share in job.state.candidates]
    refitted = bool(split.refit[0]) if fitted.name == TRAINED else job.start is None
    return Recipes(tried, len(np.unique(split.rows)), split.fold_count, refitted) if tried else None
