"""Lets the training rows choose the layer of a speech model whose average is the embedding.

A recogniser's last layer keeps the words and little of the voice. Its early layers keep the voice.
"""

import math

import numpy as np

from arctune import runtime
from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.model.backbone import Backbone, pooled
from arctune.model.blocks import Choices, choose_adaptation
from arctune.model.channels import feature_axis
from arctune.model.cost import Costs
from arctune.report.similarity import unit_rows
from arctune.runtime.rows import run_rows
from arctune.train.settings import Settings
from arctune.utils.progress import long_phase

_WORK = 1e12  # multiply-adds, which decide the size of the sample
_FEWEST_ROWS, _MOST_ROWS, _FEWEST_OF_A_CLASS = 48, 240, 4
_CLEAR = 2.5  # standard errors; the best of some twenty layers leads by about two by luck


def choose_layer(backbone: Backbone, inputs: Inputs, asked: Settings) -> tuple[Backbone, list[str]]:
    """The backbone, cut after a block if that is clearly better, and a note if so.

    A cut leaves enough blocks for `asked.tune`. It is chosen on the CPU, so that every rank, and a
    run that resumes on another device, agree.
    """
    model, labels, b = backbone.whole, inputs.data.labels, Builder(backbone.whole)
    assert labels is not None
    if b.rank(backbone.tensor) != 3:
        return backbone, []
    choices, tune, seed = Choices(backbone.pooled), asked.tune, asked.seed
    blocks, fewest = choices.blocks, _fewest_blocks(choices, tune)
    layers = {
        number: (block.output, feature_axis(model, b, block.output))
        for number, block in enumerate(blocks[:-1], 1)
        if number >= fewest and len(b.info(block.output).shape or ()) == 3
    }
    cost = Costs(backbone.pooled, [inputs.window or 1]).of([]).frozen
    rows = _sample(labels, int(np.clip(_WORK / max(cost, 1), _FEWEST_ROWS, _MOST_ROWS)), seed)
    if not layers or len(set(labels[rows])) < 2:
        return backbone, []

    tensors = [*layers.values(), (backbone.tensor, backbone.feature_axis)]
    outputs = [backbone.pooling.add(b, tensor, axis, None) for tensor, axis in tensors]
    session, windows, found = runtime.create_session(b.to_model(outputs)), inputs.in_windows(), []
    with long_phase("Comparing layers", len(rows), "clips") as bar:
        for batch in windows.batches(rows):
            found.append(run_rows(session, windows.feeds(batch)))
            bar.update(len(batch))
    *earlier, last = (_recognised(np.vstack(x), labels[rows]) for x in zip(*found, strict=True))
    number, best = max(zip(layers, earlier, strict=True), key=lambda pair: pair[1].sum())
    # McNemar's test
    if best.sum() - last.sum() <= _CLEAR * math.sqrt(np.count_nonzero(best != last)):
        return backbone, []
    tensor, axis = layers[number]
    cut = pooled(model, tensor, axis, backbone.pooling)
    if asked.trains_backbone and not _can_train(cut, tune):
        return backbone, [
            f"Block {number} tells the classes apart better than the last, but --tune {tune} "
            f"cannot train there. Try --embedding {tensor} with --tune projection."
        ]
    note = (
        f"The backbone was cut after block {number} of {len(blocks)} (--embedding {tensor}). Class "
        f"means there recognise {best.mean():.0%} of {len(rows)} training clips, and "
        f"{last.mean():.0%} at its end (--embedding {backbone.tensor})."
    )
    return cut, [note]


def _can_train(backbone: Backbone, tune: str) -> bool:
    """A cut may bring an op without a gradient rule into the blocks that `tune` names."""
    try:
        choose_adaptation(backbone.pooled, tune, (), 0)
    except InputError:
        return False
    return True


def _fewest_blocks(choices: Choices, tune: str) -> int:
    named = set(choices.named(tune))
    training = [n for n, block in enumerate(choices.blocks, 1) if named.intersection(block.weights)]
    return len(training) if tune.startswith("last") else min(training, default=1)


def _sample(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """At most `count` rows, spread evenly over classes that have two or more."""
    random = np.random.default_rng(seed)
    classes = random.permutation(np.flatnonzero(np.bincount(labels) > 1))
    classes = classes[: count // _FEWEST_OF_A_CLASS]
    rows = [
        random.permutation(np.flatnonzero(labels == label))[: count // len(classes)]
        for label in classes
    ]
    return np.concatenate([np.empty(0, np.int64), *rows])


def _recognised(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each row is nearest to its class's mean, of the other rows' standardised features."""
    if len(x) != len(labels) or not np.isfinite(x).all():  # fairseq's layers put time first
        return np.zeros(len(labels), bool)
    x = unit_rows((x - x.mean(0)) / (x.std(0, np.float64) + 1e-12))
    members = labels[:, None] == np.unique(labels)
    sums = members.T @ x
    others = np.where(members, -np.inf, x @ unit_rows(sums).T).max(1)
    return (x * unit_rows(members @ sums - x)).sum(1) > others
