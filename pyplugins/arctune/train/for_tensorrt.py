"""What TensorRT must know before it trains: that it takes the steps, and their batches' shapes."""

import numpy as np

from arctune.model.export import CENTRES
from arctune.tensorrt.build import input_dims
from arctune.tensorrt.executor import check_step
from arctune.tensorrt.profiles import Shapes
from arctune.train.examples import Examples
from arctune.train.frozen import partition
from arctune.train.head import Head
from arctune.train.optimisers import ParameterGroup
from arctune.train.optimisers.adagrad import Adagrad
from arctune.train.preparation import Job
from arctune.train.step import Step, StepOptions, build_step


def check_backbone(job: Job) -> None:
    """Parses each step that holds the backbone, under a stand-in head, before any row is read."""
    inputs = job.inputs.in_windows() if job.inputs.window else job.inputs
    for trial in job.plan.trials:
        recipe = trial.recipe
        if not (trial.weights or recipe.augment):
            continue
        weights = [] if recipe.augment else trial.weights
        trainable = partition(job.backbone, weights, inputs, job.width).trainable
        network, names = trial.adaptation.apply(trainable)
        options = StepOptions(
            recipe.batch_size,
            accumulate=recipe.accumulate > 1,
            half=recipe.precision == "float16",
            device="tensorrt",
        )
        groups = [ParameterGroup((*names, CENTRES), Adagrad(), 0.1)]
        check_step(build_step(network, Head(2, 1.0), (2, job.width), groups, options).model)


def batch_shapes(step: Step, examples: Examples) -> Shapes:
    """The smallest, usual and largest shape of the inputs that follow a batch's longest row."""
    if examples.lengths is None or examples.augmenter:
        return {}
    order, dims = np.argsort(examples.lengths), input_dims(step.model.graph)
    batches = [examples.feeds(order[[place]]) for place in (0, len(order) // 2, -1)]
    return {
        name: [(dims[name][0], *batch[name].shape[1:]) for batch in batches]
        for name in batches[0]
        if name in dims
    }
