"""What a run will do: the user's settings, with all that was left automatic filled in."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from arctune.data import Dataset
from arctune.data.modalities import MODALITIES
from arctune.errors import InputError
from arctune.train.settings import MARGINS, Settings

RULES = 2  # a resumed run keeps the rules that it began with; 1 is that of checkpoints 1 and 2

_FEWEST_STEPS = 600
MOST_HELD_OUT = 5000
_ROWS_FOR_A_TENTH = {False: 10_000, True: 2000}  # by whether the backbone trains


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The fields of `Settings`. A rate of None follows from the layer's width.

    Attributes:
        rules: The version of the automatic choices.
        cross_validates: `validation` is the share of one fold, and there may be several.
        refit: None leaves it to the split, which knows what was held out.
        insists: The user asked for training, so it stands unless it measures worse.
    """

    tune: str
    tune_weights: tuple[str, ...]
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
    learning_rate: float | None
    projection_rate: float | None
    backbone_rate: float
    warmup: float
    decay: str
    clip: float | None
    precision: str
    augment: bool
    validation: float
    refit: bool | None
    seed: int

    rules: int
    cross_validates: bool
    balanced: bool
    insists: bool
    trains_backbone: bool

    def record(self) -> dict[str, Any]:
        """What must be the same to resume."""
        derived = ("balanced", "insists", "trains_backbone")
        return {name: value for name, value in asdict(self).items() if name not in derived}


def resolve(
    asked: Settings, data: Dataset, fixed_batch: int = 0, rules: int = RULES
) -> tuple[Recipe, list[str]]:
    """The recipe, and notes on it. `fixed_batch` is the only batch size that the backbone takes."""
    rows, soft, tunes = len(data), data.has_soft_labels, asked.trains_backbone
    loss = asked.loss or ("softmax" if soft and not asked.margin else "arcface")
    if soft and loss != "softmax":
        raise InputError("A margin needs one class per row. Soft labels need loss=softmax.")
    augments = MODALITIES[data.kind].augments
    if asked.augment and not augments:
        raise InputError(f"--augment cannot vary {data.kind}, which {data.source} holds.")
    augment = augments and tunes and rules > 1 if asked.augment is None else asked.augment
    batch_size, accumulate = min(rows, asked.batch_size or (32 if tunes else 128)), asked.accumulate
    steps, usual_epochs = math.ceil(rows / (batch_size * accumulate)), 5 if tunes else 10
    automatic: dict[str, Any] = {
        "margin": MARGINS[loss][1],
        "scale": round(min(max(7 * math.log(len(data.classes)), 16), 64), 1),
        "epochs": min(max(usual_epochs, math.ceil(_FEWEST_STEPS / steps)), 10 * usual_epochs),
        "validation": 0.1 if rows >= _ROWS_FOR_A_TENTH[tunes] else 0.2,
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
    filled = {name: value for name, value in automatic.items() if given[name] is None}
    filled |= {"loss": loss, "augment": augment, "batch_size": batch_size, "accumulate": accumulate}
    recipe = Recipe(
        **given | filled,
        rules=rules,
        cross_validates=rules > 1 and asked.validation is None,
        balanced=rules > 1 and not soft,  # weights would change the probabilities that are learnt
        insists=rules == 1 or bool(tunes or augment or soft or asked.epochs or asked.hidden),
        trains_backbone=tunes,
    )
    return recipe, notes
