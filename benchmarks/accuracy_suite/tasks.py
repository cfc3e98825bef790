"""The tasks: which rows train and which are scored. A draw's number decides both."""

import csv
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

Row = tuple[str, str]  # a text or an image's path, and its class
Split = tuple[list[Row], list[Row]]  # to train on, to score


@dataclass(frozen=True)
class Task:
    title: str
    backbone: str
    split: Callable[[Path, Random, bool], Split]  # of the data folder; True to validate
    side: int | None = None  # of the images, where it is not the backbone's own

    @property
    def is_text(self) -> bool:
        return self.backbone == "minilm"


def by_class(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[1]].append(row)
    return dict(sorted(groups.items()))


def shuffled_classes(rows: list[Row], random: Random) -> dict[str, list[Row]]:
    return by_class(random.sample(rows, len(rows)))


def intents(data: Path, part: str) -> list[Row]:
    with (data / "banking77" / f"{part}.csv").open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def few_intents(
    data: Path, random: Random, validate: bool, *, each: int, large: int = 0, noise: float = 0
) -> Split:
    """`each` rows a class, but 100 in `large` classes. A share `noise` gets a random label."""
    groups = shuffled_classes(intents(data, "train"), random)
    sizes = dict.fromkeys(groups, each)
    roomy = [name for name, rows in groups.items() if len(rows) >= 140]
    sizes.update(dict.fromkeys(random.sample(roomy, large), 100))
    train = [row for name, rows in groups.items() for row in rows[: sizes[name]]]
    for index in random.sample(range(len(train)), round(noise * len(train))):
        train[index] = train[index][0], random.choice(list(groups))
    if validate:  # up to 40 a class, as the test set has
        return train, [row for name, rows in groups.items() for row in rows[sizes[name] :][:40]]
    return train, intents(data, "test")


def all_intents(data: Path, random: Random, validate: bool) -> Split:
    train = intents(data, "train")
    if not validate:
        return train, intents(data, "test")
    random.shuffle(train)
    return train[len(train) // 10 :], train[: len(train) // 10]


def photos(data: Path, part: str) -> list[Row]:
    files = sorted((data / "grocery" / part).rglob("*.jpg"))
    return [(str(file), file.parent.name) for file in files]


def all_products(data: Path, random: Random, validate: bool) -> Split:
    return photos(data, "train"), photos(data, "val" if validate else "test")


def few_products(data: Path, random: Random, validate: bool) -> Split:
    """20 products, with 5 photos each to train on and up to 10 to score."""
    train, scored = (shuffled_classes(p, random) for p in all_products(data, random, validate))
    names = random.sample(list(scored), 20)
    return (
        [row for name in names for row in train[name][:5]],
        [row for name in names for row in scored[name][:10]],
    )


def characters(data: Path, random: Random, validate: bool) -> Split:
    """Drawers 1 to 10 train, 11 to 15 validate and 16 to 20 test."""
    files = sorted((data / "omniglot").rglob("*.png"))

    def drawn_by(drawers: range) -> list[Row]:
        chosen = (file for file in files if int(file.stem.rpartition("_")[2]) in drawers)
        return [(str(file), "-".join(file.parts[-3:-1])) for file in chosen]

    return drawn_by(range(1, 11)), drawn_by(range(11, 16) if validate else range(16, 21))


def sample(split: Split) -> Split:
    """Four rows each of three classes: enough to see that a method runs."""
    train, scored = map(by_class, split)
    names = [name for name in scored if name in train][:3]
    return (
        [row for name in names for row in train[name][:4]],
        [row for name in names for row in scored[name][:4]],
    )


TASKS = {
    "bank-1": Task("banking77, 1 row a class", "minilm", partial(few_intents, each=1)),
    "bank-5": Task("banking77, 5 a class", "minilm", partial(few_intents, each=5)),
    "bank-10": Task("banking77, 10 a class", "minilm", partial(few_intents, each=10)),
    "bank-uneven": Task(
        "banking77, 7 classes of 100, 70 of 3", "minilm", partial(few_intents, each=3, large=7)
    ),
    "bank-noisy": Task(
        "banking77, 10 a class, a fifth relabelled",
        "minilm",
        partial(few_intents, each=10, noise=0.2),
    ),
    "bank-all": Task("banking77, all rows", "minilm", all_intents),
    "grocery-resnet": Task("Grocery Store, ResNet-18", "resnet18", all_products),
    "grocery-dino": Task("Grocery Store, DINOv2-small", "dinov2", all_products),
    "grocery-few": Task("20 products, 5 photos each, DINOv2-small", "dinov2", few_products),
    "omniglot": Task("Omniglot, new drawers, ResNet-18 at 64 pixels", "resnet18", characters, 64),
}
