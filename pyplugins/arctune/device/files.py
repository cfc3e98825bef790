"""A bundle's manifest and its state files. plugins/learner reads the same."""

import math
import os
import re
import struct
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

from arctune.errors import InputError
from arctune.utils.files import remove_drafts, replacing
from arctune.utils.locks import locked

FORMAT = 1
MANIFEST, FIRST_STATE, METADATA = "manifest.txt", "first.state", "metadata.json"
GRAPHS = ("frozen", "embed", "score", "add", "forget", "settle", "start", "step")

MAGIC = b"arctune bundle "
_STATE_MAGIC = b"arctune state 1\n"
_MANIFEST = re.compile(
    rb"(?P<body>arctune bundle 1\nid (?P<id>[0-9a-f]{8})\nrows (?P<rows>[1-9]\d{0,8})\n"
    rb"(?P<files>(?:file \w[\w.]* \d+ [0-9a-f]{8}\n)+))end (?P<sum>[0-9a-f]{8})\n"
)

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Manifest:
    """`id` ties states to the bundle. `rows` is the most that one run of `frozen` may take."""

    id: int
    rows: int
    files: Mapping[str, tuple[int, int]]  # name -> size and CRC-32

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        text = read_file(path)
        if (version := re.match(rb"arctune bundle (\d{1,9})\n", text)) and version[1] != b"1":
            raise InputError(
                f"{path} is of format {int(version[1])}, and this release reads format {FORMAT}."
            )
        found = _MANIFEST.fullmatch(text)
        if not found or zlib.crc32(found["body"]) != int(found["sum"], 16):
            raise InputError(f"{path} is damaged, or is not a bundle's manifest.")
        lines = (line.split() for line in found["files"].decode().splitlines())
        files = {name: (int(size), int(crc, 16)) for _, name, size, crc in lines}
        return cls(int(found["id"], 16), int(found["rows"]), files)

    def encode(self) -> bytes:
        lines = [f"arctune bundle {FORMAT}", f"id {self.id:08x}", f"rows {self.rows}"]
        lines += [f"file {name} {size} {crc:08x}" for name, (size, crc) in self.files.items()]
        body = "".join(f"{line}\n" for line in lines).encode()
        return body + f"end {zlib.crc32(body):08x}\n".encode()

    def contents(self, folder: Path, name: str) -> bytes:
        if name not in self.files:
            raise InputError(f"{folder / MANIFEST} does not list {name}.")
        data = read_file(folder / name)
        if (len(data), zlib.crc32(data)) != self.files[name]:
            raise InputError(f"{folder / name} is damaged, or belongs to another bundle.")
        return data


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def replace_state(path: Path, data: bytes, checksum: bytes) -> None:
    """Only a file that ends in `checksum` may go: any other holds what another learner learnt."""
    folder = path.resolve().parent
    with locked(folder):  # as plugins/learner does
        if path.exists() and (not path.is_file() or read_file(path)[-8:] != checksum):
            raise InputError(
                f"Cannot write {path}: another learner has changed it. "
                "Open it again, or move it away to save this one's state."
            )
        remove_drafts(path)
        with replacing(path) as draft:
            draft.write_bytes(data)
        with suppress(OSError):  # some file systems cannot flush a folder
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def encode_state(bundle_id: int, tensors: Mapping[str, np.ndarray]) -> bytes:
    parts = [_STATE_MAGIC, _numbers(bundle_id, len(tensors))]
    for name, value in sorted(tensors.items()):
        text, kind = name.encode(), helper.np_dtype_to_tensor_dtype(value.dtype)
        parts += [_numbers(len(text)), _padded(text), _numbers(kind, value.ndim, *value.shape)]
        parts += [_numbers(value.nbytes), _padded(value.tobytes())]
    body = b"".join(parts)
    return body + _numbers(zlib.crc32(body))


def decode_state(data: bytes, path: Path) -> tuple[int, Tensors]:
    """The bundle's id, and the tensors."""
    if (version := re.match(rb"arctune state (\d)\n", data)) and version[0] != _STATE_MAGIC:
        raise InputError(
            f"{path} is of format {int(version[1])}, and this release reads format {FORMAT}."
        )
    body, place = memoryview(data)[:-8], len(_STATE_MAGIC)

    def numbers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", take(8 * count))

    def take(size: int) -> memoryview:
        nonlocal place
        start, place = place, place + size + -size % 8
        if place > len(body):
            raise ValueError("cut short")
        return body[start : start + size]

    try:
        if not version or data[-8:] != _numbers(zlib.crc32(body)):
            raise ValueError("wrong checksum")
        (bundle_id, count), tensors = numbers(2), Tensors()
        for _ in range(count):
            name, (kind, rank) = str(take(*numbers(1)), "utf-8"), numbers(2)
            shape, dtype = numbers(rank), helper.tensor_dtype_to_np_dtype(kind)
            values = np.frombuffer(take(*numbers(1)), dtype, math.prod(shape))
            tensors[name] = values.reshape(shape)
    except (ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{path} is damaged, or is not a learner's state.") from error
    return bundle_id, tensors


def encode_names(names: Iterable[str]) -> np.ndarray:
    """Each slot's class and a zero byte. A vacant slot has an empty name."""
    return np.frombuffer("".join(f"{name}\0" for name in names).encode(), np.uint8)


def decode_names(names: np.ndarray) -> list[str]:
    return names.tobytes().decode(errors="replace").split("\0")[:-1]


def _numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
