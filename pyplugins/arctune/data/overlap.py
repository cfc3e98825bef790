"""Finds the evaluation rows that are also training rows."""

import hashlib
from collections.abc import Iterator

from arctune.data.dataset import Dataset
from arctune.data.modalities import MODALITIES


def overlap_notes(held: Dataset, train: Dataset) -> list[str]:
    unseen = set(digests := list(_digests(held)))
    unseen.difference_update(_digests(train))
    repeated = [row for row, digest in enumerate(digests) if digest not in unseen]
    if not repeated:
        return []
    return [
        f"{len(repeated):,} of the {len(held):,} evaluation rows also occur in the training data, "
        f"so the accuracy may read too high. The first is {held.place(repeated[0])}."
    ]


def _digests(data: Dataset) -> Iterator[bytes]:
    contents = MODALITIES[data.kind].contents(data)
    return (hashlib.blake2b(content, digest_size=8).digest() for content in contents)
