"""What a training will do: the user's settings, with all that was left automatic filled in."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from arctune.data import Dataset
from arctune.data.modalities import MODALITIES
from arctune.errors import InputError
from arctune.train.settings import MARGINS, Settings

RULES = 2  # a resumed run keeps the rules that it began with; 1 is that of checkpoints 1 and 2

MOST_HELD_OUT = 5000
_ROWS_FOR_A_TENTH = {False: 10_000, True: 2000}  # by whether the backbone trains
_FEWEST_STEPS = 600  # of Adagrad
_FEWEST_ADAMW_STEPS = {False: 100, True: 300}  # by whether the rows are augmented
_ADAGRAD_BACKBONE_RATE = 1.5e-3
_USUAL_SAMPLE_RATE = 0.1  # at which Partial FC's authors found no loss of accuracy
_LONGEST_SECONDS, _FEWEST_SAMPLED = 2 * 3600, 20_000  # of a full head; classes
# Rows * classes * width of a full head in a second, by whether it is on a GPU. Fixed, so that the
# same command makes the same model: two cores, and a GPU a fraction as fast as an H100.
_HEAD_SPEED = {False: 1.4e10, True: 5e12}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The fields of `Settings`. A rate of None follows from the layer, or from a probe.

    Attributes:
        rules: The version of the automatic choices.
        cross_validates: `validation` is the share of one fold, and there may be several.
        refit: None leaves it to the split, which knows what was held out.
        scarcity: From 0 to 1, how far the rows are so few that training would learn them by heart.
        views: The forms of each row that are stored, its own included. With 0, each step makes new.
    """

    tune: str
    tune_weights: tuple[str, ...]
    effort: float
    embedding: str | None
    pooling: str | None
    hidden: tuple[int, ...]
    width: int | None
    loss: str
    margin: float
    scale: float
    sub_centres: int
    sample_rate: float
    epochs: int
    batch_size: int
    accumulate: int
    optimiser: str
    learning_rate: float | None
    projection_rate: float | None
    backbone_rate: float | None
    warmup: float
    decay: str
    clip: float | None
    precision: str
    augment: bool
    dropout: float
    adversarial: float
    class_names: bool
    drop_suspects: bool
    validation: float
    refit: bool | None
    memory: int
    seed: int

    rules: int
    cross_validates: bool
    balanced: bool
    scarcity: float
    trains_backbone: bool
    views: int = 0

    @property
    def varies_afresh(self) -> bool:
        return self.augment and not self.views

    def updates(self, rows: int) -> int:
        return self.epochs * math.ceil(rows / (self.batch_size * self.accumulate))

    def record(self) -> dict[str, Any]:
        """What must be the same to resume."""
        derived = ("balanced", "scarcity", "trains_backbone", "views", "memory")  # or the export's
        unused = () if self.adversarial else ("adversarial",)  # which older records lack
        return {key: value for key, value in asdict(self).items() if key not in derived + unused}


def resolve(
    asked: Settings,
    data: Dataset,
    width: int,
    fixed_batch: int = 0,
    rules: int = RULES,
    for_gpu: bool = False,
) -> tuple[Recipe, list[str]]:
    """The recipe, and notes on it. `auto` stands for the projection here: `plan` adds to that.

    `width` is the embedding's, and `fixed_batch` the only batch size that the backbone takes.
    """
    rows, soft, tunes = len(data), data.has_soft_labels, asked.trains_backbone
    loss = asked.loss or ("softmax" if soft and not asked.margin else "arcface")
    if soft and loss != "softmax":
        raise InputError("A margin needs one class per row. Soft labels need loss=softmax.")
    augments = MODALITIES[data.kind].augments
    if asked.augment and not augments:
        raise InputError(f"--augment cannot vary {data.kind}, which {data.source} holds.")
    augment = augments and tunes and rules > 1 if asked.augment is None else asked.augment
    # A rate that was given without an optimiser has always been Adagrad's.
    usual = "adamw" if asked.backbone_rate is None and rules > 1 else "adagrad"
    optimiser = asked.optimiser or usual
    adamw = tunes and optimiser == "adamw"

    may_tune = tunes or (asked.tune == "auto" and not asked.describes_a_training)
    if asked.adversarial and not (data.kind == "text" and may_tune):
        raise InputError("--adversarial needs texts, and a backbone that trains: see --tune.")

    usual_batch = (16 if adamw and rows < 300 else 32) if tunes else 128
    batch_size, accumulate = min(rows, asked.batch_size or usual_batch), asked.accumulate
    steps = math.ceil(rows / (batch_size * accumulate))
    epochs, fewest = 5 if tunes else 10, _FEWEST_STEPS
    if adamw:
        epochs, fewest = (10 if rows <= 20_000 else 5) * (1 + augment), _FEWEST_ADAMW_STEPS[augment]
    hard = rules > 1 and not soft  # weights and dropout would change the probabilities learnt
    scarcity = _scarcity(data, width) if hard else 0.0
    adversarial = asked.adversarial if tunes else 0.0
    if adversarial is None:
        adversarial = _adversarial_size(data) if data.kind == "text" and adamw else 0.0
    scale = min(max(7 * math.log(len(data.classes)), 16), 64)
    automatic: dict[str, Any] = {
        "margin": round(MARGINS[loss][1] + 0.1 * scarcity * (loss == "arcface"), 2),
        "scale": round(max(scale * (1 - 0.55 * scarcity), 12), 1),
        "dropout": round(0.3 * scarcity, 2) if asked.tune != "head" and not adversarial else 0.0,
        "epochs": min(max(epochs, math.ceil(fewest / steps)), (3 if adamw else 10) * epochs),
        "validation": 0.1 if rows >= _ROWS_FOR_A_TENTH[tunes] else 0.2,
        "backbone_rate": None if optimiser == "adamw" else _ADAGRAD_BACKBONE_RATE,
        "precision": "float32",
        "sample_rate": 1.0,
        "adversarial": adversarial,
        "class_names": hard,
        "drop_suspects": hard,
    }
    if rules == 1:
        share = min(0.1, MOST_HELD_OUT / rows) if rows >= 300 else 0.0
        refit = asked.validation is None and share > 0.02 and not tunes
        automatic |= {"validation": share, "refit": refit, "pooling": "mean"}
    notes = []
    if fixed_batch and (tunes or augment):
        batch_size, accumulate = fixed_batch, max(1, batch_size * accumulate // fixed_batch)
        notes.append(
            f"The batch size is fixed at {batch_size}; {accumulate} batches make an update."
        )
    given = asdict(asked)
    filled: dict[str, Any] = {
        name: value for name, value in automatic.items() if given[name] is None
    }
    filled |= {"tune": "projection" if asked.tune == "auto" else asked.tune, "loss": loss}
    filled |= {"augment": augment, "optimiser": optimiser}
    filled |= {"batch_size": batch_size, "accumulate": accumulate}
    recipe = Recipe(
        **given | filled,
        rules=rules,
        cross_validates=rules > 1 and asked.validation is None,
        balanced=hard,
        scarcity=scarcity,
        trains_backbone=tunes,
    )
    may_sample = asked.sample_rate is None and hard and asked.sub_centres == asked.accumulate == 1
    if may_sample and accumulate == 1 and _takes_hours(recipe.epochs, data, width, for_gpu):
        recipe = replace(recipe, sample_rate=_USUAL_SAMPLE_RATE)
        notes.append(
            f"Each step saw its batch's classes and {_USUAL_SAMPLE_RATE:.0%} of the others, as all "
            "would take hours. --sample-rate 1 uses all."
        )
    return recipe, notes


def _takes_hours(epochs: int, data: Dataset, width: int, for_gpu: bool) -> bool:
    """Of a head that sees all of many classes in each step."""
    classes = len(data.classes)
    seconds = epochs * len(data) * classes * width / _HEAD_SPEED[for_gpu]
    return classes >= _FEWEST_SAMPLED and seconds > _LONGEST_SECONDS


def _usual_class_size(data: Dataset) -> float:
    assert data.labels is not None
    counts = np.bincount(data.labels)
    return float(np.median(counts[counts > 0]))


def _adversarial_size(data: Dataset) -> float:
    """0.05 up to 5 rows a class, and 0.02 from about 30."""
    return round(min(max(0.05 * math.sqrt(5 / _usual_class_size(data)), 0.02), 0.05), 3)


def _scarcity(data: Dataset, width: int) -> float:
    """1 up to 10 rows a class, and 0 from 40. Few features, or many rows in all, count as 0."""
    usual = _usual_class_size(data)
    ramps = (math.log(40 / usual, 4), math.log(20_000 / len(data), 4), math.log(width / 32, 4))
    return min(max(min(ramps), 0.0), 1.0)
