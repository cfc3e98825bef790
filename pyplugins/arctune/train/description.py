"""The parts of a run's report that need no evaluation data."""

import math
from typing import Any

from arctune.report import Epoch
from arctune.report.examples import suspected_labels
from arctune.report.preprocessing import preprocessing_record
from arctune.train.adversary import NO_TOKENS
from arctune.train.corpus import Corpus
from arctune.train.fitting import Fitted, Fitting
from arctune.train.preparation import Job, Request

_SHOWN = ("loss", "margin", "scale", "epochs", "batch_size", "precision")


def describe(
    request: Request, job: Job, corpus: Corpus, fitting: Fitting, fitted: Fitted
) -> dict[str, Any]:
    """The curves are those of the trial that was kept, or else of the last that ran."""
    data, number = job.inputs.data, job.state.current
    if job.state.trials[number].failed and not job.state.trials[number].result:
        number -= 1
    trial, state, split = (
        job.plan.trials[number],
        job.state.trials[number],
        fitting.split_of(number),
    )
    recipe, kept = trial.recipe, fitted.name == trial.name
    weights = len(data.classes) * recipe.sub_centres * job.exported_width if kept else 0
    if kept and fitting.training:
        network = fitting.training.network
        names = {*network.backbone_weights, *network.projection_weights}
        weights += sum(
            math.prod(t.dims) for t in network.model.graph.initializer if t.name in names
        )
    source = {"backbone": str(request.backbone), "embedding": job.backbone.tensor}
    rate = recipe.backbone_rate if state.backbone_rate is None else state.backbone_rate
    optimiser = {"optimiser": recipe.optimiser, "backbone_rate": rate}
    adversarial = trial.weights and recipe.adversarial and NO_TOKENS not in job.notes
    facts = {
        **(source if request.backbone else {}),
        "rows": len(data),
        "classes": len(data.classes),
        "tune": " ".join([recipe.tune, *recipe.tune_weights]),
        "kept": fitted.name,
        **({"untried": job.plan.untried} if job.plan.untried else {}),
        "trained_weights": weights,
        **{name: getattr(recipe, name) for name in _SHOWN},
        **(optimiser if trial.weights else {}),
        **({"adversarial": recipe.adversarial} if adversarial else {}),
        "device": job.device,
        "seed": recipe.seed,
        "skipped_steps": state.skipped,
        **({"start_from": str(request.start_from)} if job.start else {}),
        **({"ranks": job.world.size} if job.world.size > 1 else {}),
    }
    first_rows = len(split.training_rows(0, len(corpus.labels)))
    return {
        "title": request.out.name,
        "facts": facts,
        "history": [Epoch(epoch, *values) for epoch, values in enumerate(state.history(split), 1)],
        "best_epoch": state.best_epoch if kept else None,
        "losses": state.losses[
            : recipe.epochs * math.ceil(first_rows / recipe.batch_size)
        ].tolist(),
        "measured_on": None if job.eval is None else job.eval.source,
        "preprocessing": preprocessing_record(job.inputs.preprocessor),
        "recipes": fitting.recipes(fitted.name),
        "suspects": suspected_labels(data, job.inputs.preprocessor, corpus.doubts),
    }
