"""Telling the splits of a data set, such as `train` and `test`, from its classes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from arctune.data.column_names import name_words
from arctune.data.labels import listed
from arctune.errors import InputError

# The words of each role, with the roles in the order in which they are offered to the user.
_ROLES = (
    "train training trainval",
    "val valid validation validate dev development",
    "test testing eval evaluation holdout heldout",
    "pred predict prediction unlabeled unlabelled",
)
_FILLER = "(?:sets?|data|dataset|images?|imgs?|split)"
_ROLE_WORDS = [re.compile(f"(?:{'|'.join(role.split())}){_FILLER}?") for role in _ROLES]
TRAINING, VALIDATION, TEST, PREDICTION = range(len(_ROLES))


def parse_split(name: str) -> tuple[int, tuple[str, ...]] | None:
    """The role that a name has, and its other words: `seg_test2` is a test set of `seg`."""
    words = [word for word in name_words(name) if not re.fullmatch(rf"\d+|{_FILLER}", word)]
    for role, pattern in enumerate(_ROLE_WORDS):
        rest = tuple(word for word in words if not pattern.fullmatch(word))
        if len(rest) < len(words):
            return role, rest
    return None


def is_filler(name: str) -> bool:
    """Whether a name, such as `images`, says nothing of its files."""
    return re.fullmatch(f"{_FILLER}|audios?|wavs?|clips", name.casefold()) is not None


def split_names(names: Iterable[str]) -> list[str]:
    """The names that differ only in their role, training first. `train` beside `bus` is none."""
    groups = defaultdict(list)
    for name in names:
        if parsed := parse_split(name):
            groups[parsed[1]].append((parsed[0], name))
    for _, group in sorted(groups.items()):
        if len({role for role, _ in group}) > 1:
            return [name for _, name in sorted(group)]
    return []


def check_class_folders(source: Path, classes: Sequence[str]) -> None:
    """Refuse splits that lie below the classes, or beside other folders further up."""
    below: dict[Path, set[str]] = defaultdict(set)
    for name in classes:
        folder = source
        for part in name.split("/"):
            below[folder].add(part)
            folder /= part
    for folder, names in below.items():
        splits = split_names(sorted(names))
        whole = all(len(below[up]) == 1 for up in folder.parents if up in below)
        if any(folder / name in below for name in splits):
            raise _splits_error(folder, splits)
        if len(splits) > len(names) / 2 and not whole:
            raise InputError(
                f"{folder} holds the splits {listed(splits)}, which are not classes. Put the "
                f"splits first, as in {Path(splits[0], folder.name)}, and give one to --train and "
                "another to --eval."
            )
        if len(splits) > len(names) / 2:
            raise _splits_error(folder, splits)


def _splits_error(folder: Path, splits: Sequence[str]) -> InputError:
    return InputError(
        f"{folder} holds the splits {listed(splits)}, which are not classes; give one of those "
        f"folders, with a subfolder for each class: --train {folder / splits[0]} "
        f"--eval {folder / splits[1]}"
    )
