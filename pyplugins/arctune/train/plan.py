"""Which trainings a run will try. `--tune auto` fits them into a budget of arithmetic."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx

from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.model.backbone import Backbone
from arctune.model.blocks import choose_adaptation, has_attention
from arctune.model.cost import Cost, Costs
from arctune.model.transforms import Transform, Unfreeze
from arctune.train.class_token import without_other_tokens
from arctune.train.recipe import Recipe, resolve
from arctune.train.settings import Settings
from arctune.train.split import MOST_FOLDS
from arctune.utils import threads


@dataclass(frozen=True)
class _Processor:
    """In multiply-adds: the budget at effort 1, the least that a step counts, a second's work."""

    budget: float
    least_step: float
    speed: float


_CPU = _Processor(9e12, 1e8, 2.2e10)  # the speed is one core's
_GPU = _Processor(1.5e15, 3e11, 2.5e13)
_FEWEST_EPOCHS = {False: 6, True: 10}  # by whether the rows are augmented
_FEWEST_VIEWS, _MOST_VIEWS = 4, 8
_GPU_BATCH, _ROWS_FOR_GPU_BATCH = 64, 2000
_HELD_OUT = 0.2  # of the rows, as a fold is reckoned
_NEW_LENGTH_SECONDS = 0.02  # for a GPU to plan a sequence's convolutions


@dataclass(frozen=True)
class Trial:
    """One way of training, which is judged on held-out rows.

    Attributes:
        weights: The backbone's own that change, through `adaptation`.
        asked_for: It stands unless it measures worse. The others have to prove themselves.
        work: Multiply-adds, where they were counted.
    """

    name: str
    recipe: Recipe
    weights: list[str] = field(default_factory=list)
    adaptation: Transform = field(default_factory=lambda: Unfreeze([]))
    most_folds: int = MOST_FOLDS
    asked_for: bool = False
    work: float = 0.0

    @property
    def is_speculative(self) -> bool:
        """Whether the run can do without it."""
        return bool(self.weights) and not self.asked_for


@dataclass(frozen=True)
class Plan:
    """The cheap trials come first. `untried` says what the budget left out."""

    trials: list[Trial]
    untried: str | None = None
    seconds: float = 0.0

    @property
    def announcement(self) -> str:
        names = [
            f"{t.name} ({t.recipe.epochs} epochs)" if t.weights else t.name for t in self.trials
        ]
        minutes = round(self.seconds / 60)
        time = f"about {minutes} minutes" if minutes > 1 else "a minute or so"
        return f"Trying: {'; '.join(['class means', *names])}. That should take {time}."


class _Way(NamedTuple):
    """Of training the last `blocks`. `held` is a held-out row's cost, if not that of a window."""

    recipe: Recipe
    blocks: int
    cost: Cost
    held: Cost | None


class _Bought(NamedTuple):
    epochs: int
    folds: int
    work: float


def make_plan(
    asked: Settings,
    recipe: Recipe,
    backbone: Backbone,
    inputs: Inputs,
    width: int,
    for_gpu: bool,
    may_adapt: bool,
) -> Plan:
    """`recipe` is that of `asked`. Without `may_adapt`, auto leaves the backbone alone."""
    # Settings that describe one training ask for that training.
    described = recipe.rules == 1 or asked.describes_a_training or inputs.data.has_soft_labels
    compares = recipe.cross_validates and recipe.refit is not False and not described
    asked = replace(asked, sample_rate=recipe.sample_rate)  # all trials sample alike
    if recipe.trains_backbone:
        weights, how = choose_adaptation(
            backbone.pooled, recipe.tune, asked.tune_weights, recipe.seed
        )
        name = " ".join(["backbone", recipe.tune, *asked.tune_weights])
        own = Trial(name, recipe, weights, how, asked_for=True)
        tune = "head" if asked.tune == "head" else "projection"
        frozen = replace(asked, tune=tune, tune_weights=(), augment=False, adversarial=None)
        rivals = [Trial(tune, resolve(frozen, inputs.data, width)[0])] if compares else []
        return Plan([*rivals, own])

    trials = [Trial(recipe.tune, recipe, asked_for=described or recipe.augment)]
    if not (asked.tune == "auto" and backbone.has_weights):
        return Plan(trials)
    processor = _GPU if for_gpu else _CPU
    model = backbone.pooled if for_gpu else without_other_tokens(backbone.pooled)
    costs = _costs(model, inputs)
    work, untried = float(len(inputs.data) * costs.of([]).frozen), None
    # Sequences are embedded whole, and train in windows.
    whole, costs = costs, _costs(model, inputs.in_windows()) if inputs.window else costs
    padded = inputs.sees_padding and not inputs.window
    if compares and may_adapt and recipe.epochs and not (backbone.fixed_batch or padded):
        adapting, untried = _adapting_trial(asked, backbone, inputs, width, costs, whole, processor)
        trials += filter(None, [adapting])
    cores = threads.usable() ** 0.8 if processor is _CPU else 1
    seconds = (work + sum(trial.work for trial in trials)) / (processor.speed * cores)
    if for_gpu and inputs.window and inputs.lengths is not None:
        # All rows are embedded whole, and the held-out ones again after every epoch.
        lengths, held = len(np.unique(inputs.lengths)), _HELD_OUT * len(inputs.data)
        epochs = sum(trial.most_folds * trial.recipe.epochs for trial in trials if trial.weights)
        seconds += _NEW_LENGTH_SECONDS * (lengths + epochs * min(lengths, held))
    return Plan(trials, untried, seconds)


def is_vision_transformer(backbone: Backbone, inputs: Inputs) -> bool:
    return inputs.data.kind in ("images", "features") and has_attention(backbone.pooled)


def _costs(model: onnx.ModelProto, inputs: Inputs) -> Costs:
    if inputs.lengths is not None:
        mean = math.ceil(inputs.lengths.mean())
        return Costs(model, [size or mean for size in inputs.data.row_shape or (0,)])
    sample = inputs.feeds(np.arange(1))[model.graph.input[0].name]
    return Costs(model, sample.shape[1:])


def _adapting_trial(
    asked: Settings,
    backbone: Backbone,
    inputs: Inputs,
    width: int,
    costs: Costs,
    whole: Costs,
    processor: _Processor,
) -> tuple[Trial | None, str | None]:
    """The most blocks that the budget buys, in the best way: fresh augmentation for half of them
    or more, stored views, or plain rows."""
    data, by_blocks = inputs.data, costs.by_blocks("all")
    if not any(cost.step for cost in by_blocks):
        return None, None
    settings = replace(asked, tune="all")
    if processor is _GPU:
        batch_size = _GPU_BATCH if len(data) >= _ROWS_FOR_GPU_BATCH else None
        settings = replace(settings, batch_size=batch_size, precision=asked.precision or "float16")
    usual = resolve(settings, data, width)[0]
    scored = whole.by_blocks("all") if inputs.window else None
    ways = [
        _Way(usual, count, cost, scored[count - 1] if scored else None)
        for count, cost in enumerate(by_blocks, 1)
        if cost.step
    ][::-1]
    if usual.augment:
        # A vision transformer's last blocks learn nearly as much as all, where a CNN's do not. A
        # GPU's budget would fill the disk with views.
        stores = processor is _CPU and is_vision_transformer(backbone, inputs)
        fresh = [way for way in ways if 2 * way.blocks >= len(by_blocks)]
        stored = _with_views(ways, len(data), processor) if stores else []
        last = usual if asked.augment else resolve(replace(settings, augment=False), data, width)[0]
        ways = [*fresh, *stored, *(way._replace(recipe=last) for way in ways)]
    for way in ways:
        if (bought := _within_budget(way, len(data), processor)) is None:
            continue
        recipe, tune = way.recipe, f"last:{way.blocks}"
        try:
            weights, how = choose_adaptation(backbone.pooled, tune, (), recipe.seed)
        except InputError:
            continue
        tune = "all" if way.blocks == len(by_blocks) else tune
        own = replace(recipe, tune=tune, epochs=bought.epochs)
        left = ["the earlier blocks"] * (tune != "all")
        left += ["augmentation"] * (usual.augment and not recipe.augment)
        trial = Trial(f"backbone {tune}", own, weights, how, bought.folds, work=bought.work)
        return trial, " and ".join(left) or None
    return None, "training the backbone"


def _with_views(ways: list[_Way], rows: int, processor: _Processor) -> list[_Way]:
    """More updates of fewer blocks pay better, so only the last way may lose epochs."""

    def gets_all_epochs(way: _Way) -> bool:
        bought = _within_budget(way, rows, processor)
        return bought is not None and bought.epochs >= way.recipe.epochs

    stored = [
        way._replace(recipe=replace(way.recipe, views=views))
        for way in ways
        if (views := _count_views(way.recipe, way.cost, rows, processor))
    ]
    return [*filter(gets_all_epochs, stored[:-1]), *stored[-1:]]


def _count_views(recipe: Recipe, cost: Cost, rows: int, processor: _Processor) -> int:
    """As many as half of the budget buys, or 0 if those are too few to help."""
    views = cost.frozen and math.floor(processor.budget * recipe.effort / 2 / (rows * cost.frozen))
    return min(views, _MOST_VIEWS) if views >= _FEWEST_VIEWS else 0


def _within_budget(way: _Way, rows: int, processor: _Processor) -> _Bought | None:
    """For a trial and its refit. Folds get what the epochs leave over."""
    recipe, _, cost, held = way
    fresh = recipe.varies_afresh
    again, once = (cost.frozen, 0) if fresh else (0, cost.frozen * max(recipe.views, 1))
    once += held.frozen if held and not fresh else 0
    held = held or cost
    passes = 5 / 3 if recipe.adversarial else 1  # the first needs no gradients of weights
    epoch = rows * max(
        passes * cost.step + again, passes * processor.least_step / recipe.batch_size
    )
    fold = (1 - _HELD_OUT) * epoch + _HELD_OUT * rows * (held.forward + held.frozen * fresh)
    budget = processor.budget * recipe.effort - rows * once
    wanted = round(recipe.epochs * max(1, recipe.effort) ** 0.5)
    epochs = min(wanted, math.floor(budget / (fold + epoch)))
    if epochs < min(_FEWEST_EPOCHS[recipe.augment], wanted):
        return None
    enough = math.ceil(min(MOST_FOLDS, 400 / (_HELD_OUT * rows)))  # folds, for 400 held-out rows
    folds = max(1, min(enough, math.floor((budget / epochs - epoch) / fold)))
    return _Bought(epochs, folds, rows * once + epochs * (folds * fold + epoch))
