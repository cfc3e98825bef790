"""A checksum of every row, to tell whether data has changed."""

import json
import math
import zlib
from pathlib import Path

from arctune.data.dataset import Dataset
from arctune.data.storage import chunk_slices
from arctune.errors import InputError

_TEXTS_AT_ONCE = 256


def data_checksum(data: Dataset) -> int:
    """The CRC-32 of the inputs and soft labels. Images count by their bytes, so they may move."""
    crc = 0
    if data.kind == "features":
        for rows in chunk_slices(len(data), 4 * math.prod(data.row_shape)):
            crc = zlib.crc32(data.inputs(rows).tobytes(), crc)
    else:
        for rows in data.batches(_TEXTS_AT_ONCE):
            for item in data.inputs(rows):
                content = json.dumps(item).encode() if data.kind == "text" else _bytes_of(item)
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
