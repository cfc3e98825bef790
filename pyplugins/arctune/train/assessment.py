"""The last phase of `finetune`: scores the exported file, beside the untrained backbone."""

from pathlib import Path
from typing import Any

import numpy as np

from arctune import report, runtime
from arctune.data import DiskArray
from arctune.data.inputs import Inputs
from arctune.graph.storage import LARGEST_BYTES
from arctune.inference.scorer import gather, open_searcher, score_inputs
from arctune.model.export import Thresholds
from arctune.report.examples import worst_mistakes
from arctune.report.threshold import relative_scores
from arctune.train.examples import embed_rows
from arctune.train.preparation import Job


def embed_untrained(job: Job) -> DiskArray | None:
    """The evaluation data, on rank 0. Done before training, so that a bad row costs no work."""
    found = []

    def embed() -> None:
        found.append(
            embed_rows(job.backbone, job.width, _inputs(job), job.session_device, job.show_progress)
        )

    if job.eval is not None:
        job.world.on_root(embed, "for the evaluation data")
    return found[0] if found else None


def assess(
    job: Job, path: Path, train: DiskArray, before: DiskArray | None, thresholds: Thresholds
) -> dict[str, Any]:
    """The parts of a `Report` that come from evaluation data.

    `train` and `before` are the untrained backbone's embeddings of the two data sets.
    """
    if job.eval is None:
        return {}
    return job.world.on_root(
        lambda: _measure(job, path, train, before, thresholds), "for the evaluation"
    )


def _inputs(job: Job) -> Inputs:
    assert job.eval is not None
    return Inputs(job.eval, job.inputs.preprocessor, job.backbone.whole)


def _measure(
    job: Job, path: Path, train: DiskArray, before: DiskArray | None, thresholds: Thresholds
) -> dict[str, Any]:
    inputs, classes, train_labels = _inputs(job), job.inputs.data.classes, job.inputs.data.labels
    labels, centres = inputs.data.labels, len(classes) * job.recipe.sub_centres
    assert labels is not None and train_labels is not None and before is not None
    # Centres that were sharded may not fit on one GPU.
    too_large = job.world.size > 1 and 4 * centres * job.width > LARGEST_BYTES
    device = "cpu" if too_large else job.session_device
    session = open_searcher(path, centres, device)
    session = session or runtime.create_session(path, device, kernels=False)
    unseen = labels >= len(classes)
    blocks = score_inputs(session, inputs, centres, progress=job.show_progress, title="Evaluating")
    predicted, scores, after = gather(blocks, job.exported_width, keep=unseen)
    del session, blocks

    results: dict[str, Any] = {}
    if not unseen.all():
        results["classification"] = report.classification(labels, predicted, classes)
        results["mistakes"] = worst_mistakes(
            inputs.data, inputs.preprocessor, predicted, scores, len(classes)
        )
        # The baselines know only classes with training rows. A run may have started with others.
        if np.isin(labels[~unseen], train_labels).all():
            results["baselines"] = report.baselines(
                train,
                train_labels,
                before,
                labels,
                predicted,
                device=job.session_device,
            )
    if unseen.any():
        results["verification"] = report.verification(after, labels[unseen])
        results["verification_before"] = report.verification(
            before[np.flatnonzero(unseen)], labels[unseen]
        )
    if thresholds.overall is not None:
        scores = relative_scores(scores, thresholds.class_factors(classes)[predicted])
        results["rejection"] = report.rejection(
            thresholds.overall, scores, labels, predicted, len(classes)
        )
    return results
