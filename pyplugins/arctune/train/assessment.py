"""Scores the exported file on evaluation data, beside the untrained backbone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from arctune import report, runtime
from arctune.data import DiskArray
from arctune.data.inputs import Inputs
from arctune.data.storage import chunk_slices
from arctune.model.backbone import Backbone
from arctune.runtime.rows import run_rows
from arctune.train.examples import Examples
from arctune.train.frozen import cut_backbone
from arctune.train.network import Network
from arctune.train.scoring import MOST_SCORES
from arctune.train.settings import Settings
from arctune.utils.progress import progress_bar

_MOST_VALIDATION_WORK = 10**11  # multiply-adds, for baselines that nobody asked for


@dataclass
class Evaluation:
    """Evaluation data, and the untrained backbone's embeddings of it."""

    inputs: Inputs
    untrained: DiskArray | None = None

    def embed(self, backbone: Backbone, width: int, device: str, show_progress: bool) -> None:
        """Done before training, so that a row that cannot be read costs no work and no file."""
        cut = cut_backbone(backbone, [], self.inputs, width)
        examples = Examples(self.inputs, cut, device, show_progress)
        self.untrained = examples.embed(cut.live, device, show_progress)


def classify(
    session: Any, inputs: Inputs, centres: int, show_progress: bool
) -> tuple[np.ndarray, np.ndarray, DiskArray]:
    """Each row's best class, that class's score and the embedding, from an exported model."""
    data = inputs.data
    predicted, best = np.empty(len(data), np.int64), np.empty(len(data), np.float32)
    embeddings = DiskArray(np.float32, (session.get_outputs()[0].shape[1],))
    with progress_bar("Evaluating", len(data), "rows", show_progress) as bar:
        for block in data.batches(2048):
            values = np.empty((block.stop - block.start, *embeddings.row_shape), np.float32)
            for rows in inputs.batches(np.arange(block.start, block.stop), MOST_SCORES // centres):
                values[rows - block.start], scores = run_rows(session, inputs.feeds(rows))
                predicted[rows], best[rows] = scores.argmax(1), scores.max(1)
                bar.update(len(rows))
            embeddings.append(values)
    return predicted, best, embeddings


def assess(
    path: Path,
    network: Network,
    evaluation: Evaluation | None,
    threshold: float | None,
    device: str,
    show_progress: bool,
) -> dict[str, Any]:
    """The parts of a `Report` that come from evaluation data. It runs in stock ONNX Runtime."""
    if evaluation is None:
        return {}
    train, inputs, before = network.examples.inputs, evaluation.inputs, evaluation.untrained
    data = inputs.data
    assert data.labels is not None and train.data.labels is not None and before is not None
    classes = len(train.data.classes)
    session = runtime.create_session(path, device, kernels=False)
    predicted, scores, after = classify(session, inputs, classes, show_progress)
    del session

    results: dict[str, Any] = {}
    unseen = np.flatnonzero(data.labels >= classes)
    if len(unseen) < len(data):
        results["classification"] = report.classification(
            data.labels, predicted, train.data.classes
        )
        # The baselines know only classes with training rows. A run may have started with others.
        if np.isin(data.labels[data.labels < classes], train.data.labels).all():
            results["baselines"] = report.baselines(
                network.untrained, train.data.labels, before, data.labels
            )
    if len(unseen):
        results["verification"] = report.verification(after[unseen], data.labels[unseen])
        results["verification_before"] = report.verification(before[unseen], data.labels[unseen])
    if threshold is not None:
        results["rejection"] = report.rejection(threshold, scores, data.labels, predicted, classes)
    return results


def validation_notes(network: Network, settings: Settings, accuracy: float) -> list[str]:
    """For a run with no evaluation data: the validation accuracy beside the untrained baselines."""
    data, untrained = network.examples.inputs.data, network.untrained
    assert data.labels is not None and settings.validation is not None
    rows, held_out = data.split(settings.validation, settings.seed)
    if len(rows) * len(held_out) * untrained.shape[1] > _MOST_VALIDATION_WORK:
        return []
    gallery = DiskArray(np.float32, untrained.row_shape)
    for part in chunk_slices(len(rows), untrained.row_bytes):
        gallery.append(untrained[rows[part]])
    found = report.baselines(gallery, data.labels[rows], untrained[held_out], data.labels[held_out])
    assert found is not None  # a class's last row is never held out
    return [
        f"On the {len(held_out):,} held-out rows, training scored {accuracy:.1%}, against "
        f"{found.nearest_neighbour:.1%} for the untrained nearest neighbour and "
        f"{found.nearest_class_mean:.1%} for the nearest class mean. Those rows also chose the "
        "epoch; --eval gives an unbiased figure."
    ]
