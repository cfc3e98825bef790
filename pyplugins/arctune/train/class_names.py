"""A class's name, where it is words that describe the class, as one more training row."""

import math
from dataclasses import replace

import numpy as np

from arctune.data import DiskArray
from arctune.data.inputs import Inputs
from arctune.report import class_means
from arctune.report.similarity import unit_rows
from arctune.train.examples import embed_rows
from arctune.train.preparation import Job

_ROWS_WORTH_A_NAME = 30  # in the smallest class
_TRIED_NAMES, _RIVALS = 1000, 2000
_WORST_RANK, _LEAST_EVIDENCE = 0.25, 1.9  # a share of the classes; standard errors


def with_class_names(job: Job, untrained: DiskArray) -> tuple[Job, DiskArray]:
    """The job and its embeddings, with the names as their last rows if they fit their classes."""
    data, preprocessor = job.inputs.data, job.inputs.preprocessor
    assert data.labels is not None
    if (
        not job.recipe.class_names
        or job.start
        or np.bincount(data.labels).min() >= _ROWS_WORTH_A_NAME
    ):
        return job, untrained
    if not (examples := preprocessor.examples_from_names(data.classes)):
        return job, untrained
    labels = np.array(list(examples))
    longer = data.followed_by(list(examples.values()), labels, "the name of a class")
    names = Inputs(longer.subset(slice(len(data), None)), preprocessor, job.backbone.whole)
    found = embed_rows(job.backbone, job.width, names, job.session_device, False, job.world)
    own = data.labels
    if not job.world.on_root(
        lambda: _describe_their_classes(found, labels, untrained, own), "for the names"
    ):
        return job, untrained
    joined = DiskArray(np.float32, untrained.row_shape)
    for source in (untrained, found):
        for _, chunk in source.chunks():
            joined.append(chunk)
    job.notes.append(f"The names of {len(labels):,} classes were trained on as examples of them.")
    inputs = Inputs(longer, preprocessor, job.backbone.whole)
    return replace(job, inputs=inputs), joined


def _describe_their_classes(
    names: DiskArray, named: np.ndarray, embeddings: DiskArray, labels: np.ndarray
) -> bool:
    """Whether the names lie nearer their own class's rows than chance would put them."""
    means, tried = class_means(embeddings, labels, labels.max() + 1), slice(_TRIED_NAMES)
    rivals = means[:_RIVALS]
    centre, own = rivals.mean(0), means[named[tried]]
    points = unit_rows(names[tried])
    points -= points.mean(0) if len(points) > 2 else centre
    cosines = np.einsum("ij,ij->i", points, unit_rows(own - centre))
    ahead = points @ unit_rows(rivals - centre).T > cosines[:, None] + 1e-5
    count, rank = len(rivals), float(ahead.sum(1).mean())
    error = math.sqrt((count**2 - 1) / 12 / len(points))
    return rank <= _WORST_RANK * count and (count - 1) / 2 - rank >= _LEAST_EVIDENCE * error
