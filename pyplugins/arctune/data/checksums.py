"""A checksum of every row, to tell whether data has changed."""

import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

from arctune.data.dataset import Dataset
from arctune.data.storage import chunk_slices
from arctune.errors import InputError

_TEXTS_AT_ONCE = 256


def row_contents(data: Dataset) -> Iterator[bytes]:
    """Each row's input. Images count by their bytes, so they may move."""
    if data.kind == "features":
        for rows in chunk_slices(len(data), 4 * math.prod(data.row_shape)):
            yield from (row.tobytes() for row in data.inputs(rows))
        return
    for rows in data.batches(_TEXTS_AT_ONCE):
        for item in data.inputs(rows):
            yield json.dumps(item).encode() if data.kind == "text" else _bytes_of(item)


def data_checksum(data: Dataset) -> int:
    """The CRC-32 of the inputs and soft labels."""
    crc = 0
    for content in row_contents(data):
        crc = zlib.crc32(content, crc)
    if data.has_soft_labels:
        for rows in chunk_slices(len(data), 4 * len(data.classes)):
            crc = zlib.crc32(data.soft_labels(rows).tobytes(), crc)
    return crc


def _bytes_of(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
