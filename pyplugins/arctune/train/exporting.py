"""The third phase of `finetune`: writes the chosen model, and checks the file against it."""

from pathlib import Path

import numpy as np

from arctune.graph.streamed import Streamed
from arctune.inference.scorer import MOST_SCORES, Scored
from arctune.model.drop_in import drop_in_model
from arctune.model.export import inherited_metadata, loss_metadata, save_classifier
from arctune.model.learnt import Learnt
from arctune.model.parity import check_drop_in, check_parity, is_quantised, parity_tolerance
from arctune.train.corpus import Corpus
from arctune.train.distributed.centres import AllCentres, OwnCentres
from arctune.train.examples import first_batch
from arctune.train.fitting import Fitted
from arctune.train.memory import kept_for_learning
from arctune.train.preparation import Job

_PARITY_ROWS = 32
_MOST_LOADED_BYTES = 2**24  # of centres, for the check to run the file whole


def export(corpus: Corpus, fitted: Fitted, out: Path, embedding_out: Path | None) -> float:
    """Writes the models, and returns the difference that the parity check found."""
    job = corpus.job
    count = len(job.inputs.data)
    centres = len(job.inputs.data.classes) * job.recipe.sub_centres
    sample = max(1, min(_PARITY_ROWS, count, MOST_SCORES // centres))
    rows = np.linspace(0, count - 1, sample).astype(np.int64)
    # Quantisation's ranges, and padding, depend on the whole batch.
    if is_quantised(job.backbone.pooled) or job.inputs.sees_padding:
        rows = first_batch(job.inputs, cached=fitted.backbone.pooled is not job.backbone.pooled)[
            :sample
        ]
    expected, learnt = fitted.score(rows), kept_for_learning(corpus, fitted)

    def write(all_centres: AllCentres) -> float:
        differences = [_write_classifier(job, fitted, all_centres, learnt, out, rows, expected)]
        if embedding_out:
            unit = np.allclose(np.linalg.norm(corpus.untrained[rows], axis=1), 1, atol=1e-2)
            differences.append(_write_drop_in(job, fitted, unit, embedding_out, rows, expected))
        return max(differences)

    return OwnCentres(fitted.centres, job.shard).lend(job.world, write, "for the export")


def _metadata(job: Job) -> dict[str, str]:
    return inherited_metadata(job.backbone.whole) | job.inputs.preprocessor.metadata()


def _write_classifier(
    job: Job,
    fitted: Fitted,
    all_centres: AllCentres,
    learnt: Learnt,
    path: Path,
    rows: np.ndarray,
    expected: Scored,
) -> float:
    embedder = fitted.backbone.pooled
    tolerance = parity_tolerance(embedder, job.device)
    if fitted.projection:
        embedder = fitted.projection.merge(embedder, {})
    metadata = _metadata(job) | fitted.thresholds.metadata() | loss_metadata(vars(fitted.recipe))
    centres = Streamed(all_centres.shape, np.dtype(np.float32), all_centres.pieces)
    save_classifier(path, embedder, centres, job.inputs.data.classes, metadata, learnt=learnt)
    del embedder
    scores = np.maximum(expected.scores, learnt.best_corrections(expected.embeddings))
    slopes = np.where(scores > expected.scores, learnt.slope, 1)
    feeds, whole = job.inputs.feeds(rows), centres.nbytes <= _MOST_LOADED_BYTES
    return check_parity(path, feeds, expected.embeddings, scores, tolerance, slopes, whole)


def _write_drop_in(
    job: Job, fitted: Fitted, unit_length: bool, path: Path, rows: np.ndarray, expected: Scored
) -> float:
    backbone = fitted.backbone
    model = drop_in_model(backbone, fitted.projection, _metadata(job), unit_length)
    tolerance = parity_tolerance(backbone.pooled, job.device)
    difference = check_drop_in(
        model, backbone, job.inputs.feeds(rows), expected.embeddings, tolerance
    )
    path.write_bytes(job.inputs.preprocessor.detached(model).SerializeToString())
    return difference
