"""Finds AdamW's learning rate from how far one step moves the embeddings.

Good rates differ fifty-fold between backbones, and tenfold between two exports of one network, as
folding its norms rescales the filters. Adam's first step moves every weight by the rate, so the
drift, 1 - cosine, that it causes grows with the rate's square, and says what the network can take.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from arctune.model.blocks import has_attention, lora_rank, sizes
from arctune.train.plan import Trial, is_vision_transformer
from arctune.train.preparation import Job
from arctune.train.runners import StepRunner
from arctune.train.step import CONTROLS

BACKBONE_RATE = "arctune.backbone_rate"
_PROBED_DRIFT = 1e-3  # small enough to grow with the square, and far above rounding
_FIRST_RATE, _LEAST_RATE, _MOST_RATE = 1e-5, 1e-7, 2e-2
_PROBES, _OVERFLOWS = 5, 16
_LONG_RUN = 1000  # updates
_LORA_GROWTH = 0.08  # about twice the elements of a new factor
_STILL = 1e-6  # the schedule's factor, at which the head's weights stay where they are


def wanted_drift(job: Job, trial: Trial, untrained_error: float | None) -> float:
    """More rows, varied rows, and an embedding that suits the task less, all bear larger steps.

    A vision transformer forgets what it knew at such steps, so only the last counts for it. Its
    last blocks alone have little to forget, and a short run has to move them fast.
    """
    rows = len(job.inputs.data)
    data = min(max(math.sqrt(rows / 500), 0.5), 3) * (1 + trial.recipe.augment)
    if is_vision_transformer(job.backbone, job.inputs):
        haste = min(1 / _trained_share(job, trial), _LONG_RUN / trial.recipe.updates(rows))
        data = 0.5 * max(haste, 1) ** 1.5
    misfit = 1.0 if untrained_error is None else min(max((untrained_error / 0.25) ** 2, 0.7), 10)
    return min(0.02 * data * misfit, 1.0)


def highest_rate(job: Job, trial: Trial) -> float:
    """A first step says little about LoRA, whose factors grow as rate * sqrt(updates) and multiply
    each other's steps. Attention then saturates, and does not recover."""
    if lora_rank(trial.recipe.tune) and has_attention(job.backbone.pooled):
        return _LORA_GROWTH / math.sqrt(trial.recipe.updates(len(job.inputs.data)))
    return math.inf


def _trained_share(job: Job, trial: Trial) -> float:
    """Of the weights, by the blocks that train."""
    if not trial.recipe.tune.startswith("last"):
        return 1.0
    size = sizes(job.backbone.pooled)
    return sum(size[name] for name in trial.weights) / sum(size.values())


def probe_rate(
    runner: StepRunner,
    window: Mapping[str, np.ndarray],
    centres: np.ndarray,
    embed: Callable[[], np.ndarray],
    drift: float,
) -> float:
    """The rate whose first step would cause `drift`. `runner` is left as it starts."""
    batch = {name: value[:1] for name, value in window.items()}
    batch[CONTROLS] = np.array([[_STILL, 1, 1]], np.float32)
    before = embed()

    def after_step(rate: float) -> np.ndarray:
        runner.executor.write(BACKBONE_RATE, np.full(1, rate / _STILL, np.float32))
        for _ in range(_OVERFLOWS):  # each halves the loss scale
            runner.load(batch)
            runner.run()
            if np.isfinite(runner.losses()[0]):
                break
        after = embed()
        runner.restart(centres)
        return after

    return search_rate(before, after_step, drift)


def search_rate(
    before: np.ndarray, after_step: Callable[[float], np.ndarray], drift: float
) -> float:
    """`after_step` gives the unit embeddings `before` as a first step at some rate leaves them."""
    rate = _FIRST_RATE
    for _ in range(_PROBES):
        moved = float(np.mean(np.square(after_step(rate) - before).sum(1))) / 2
        factor = math.sqrt(_PROBED_DRIFT / max(moved, 1e-12)) if math.isfinite(moved) else 0.0
        rate *= min(max(factor, 0.1), 10)
        if 0.3 < factor < 3:
            break
    return min(max(rate * math.sqrt(drift / _PROBED_DRIFT), _LEAST_RATE), _MOST_RATE)
