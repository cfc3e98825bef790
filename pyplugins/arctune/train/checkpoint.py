"""Checkpoints: safetensors files with a format version and a checksum."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from arctune.errors import ArctuneError, InputError
from arctune.utils.files import replacing

FORMAT_VERSION = 2  # adds `parts`; a file without them is written as format 1


@dataclass(frozen=True)
class Checkpoint:
    """`identity` says which run this is, and `progress` how far it got. Both are JSON."""

    identity: dict[str, Any]
    progress: dict[str, Any]
    tensors: dict[str, np.ndarray]
    parts: dict[str, Any] | None = None  # names the files that hold several ranks' centres

    def save(self, path: Path) -> None:
        """Replaces `path` in one move, so that it always holds a whole checkpoint."""
        parts = {"parts": self.parts} if self.parts else {}
        record = json.dumps({"identity": self.identity, "progress": self.progress, **parts})
        metadata = {
            "arctune_checkpoint": str(FORMAT_VERSION if parts else 1),
            "record": record,
            "crc32": str(checksum(self.tensors, record)),
        }
        with replacing(path) as draft:
            try:
                save_file(self.tensors, draft, metadata)
            except SafetensorError as error:
                raise ArctuneError(f"Cannot write the checkpoint {path}: {error}") from error

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        if not path.is_file():
            raise InputError(f"There is no checkpoint to resume at {path}.")
        try:
            with safe_open(path, framework="numpy") as file:
                metadata = file.metadata() or {}
                _check_version(path, metadata.get("arctune_checkpoint", ""))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError, TypeError) as error:
            raise damaged(path, error) from error
        record = metadata.get("record", "")
        if metadata.get("crc32") != str(checksum(tensors, record)):
            raise damaged(path, "its checksum does not match")
        try:
            checkpoint = cls(**json.loads(record), tensors=tensors)
        except (ValueError, TypeError) as error:
            raise damaged(path, f"its record cannot be read ({error})") from error
        objects = (checkpoint.identity, checkpoint.progress, checkpoint.parts or {})
        if not checkpoint.identity or not all(isinstance(value, dict) for value in objects):
            raise damaged(path, "its record does not describe a run")
        return checkpoint

    def require_run(self, identity: Mapping[str, Any], path: Path) -> None:
        """Refuses another run. Settings newer than the checkpoint are not compared."""
        now = json.loads(json.dumps(identity))
        differences = [
            f"{name} was {saved} and is now {now.get(name)}"
            for name, saved in self.identity.items()
            if saved != now.get(name)
        ]
        if differences:
            raise InputError(f"The checkpoint {path} is of another run: {'; '.join(differences)}.")


def damaged(path: Path, reason: object) -> InputError:
    return InputError(
        f"The checkpoint {path} is damaged: {reason}. Without --resume, the run starts afresh."
    )


def check_replaceable(path: Path) -> None:
    """Refuses to save over a file that is no checkpoint, such as a model's weights."""
    if not path.exists() or not path.stat().st_size:
        return
    with suppress(SafetensorError), safe_open(path, framework="numpy") as file:
        if "arctune_checkpoint" in (file.metadata() or {}):
            return
    raise InputError(
        f"The run would be saved over {path}, which is not an arctune checkpoint. Name another "
        "file. A model to start from is given as the backbone."
    )


def checksum(tensors: Mapping[str, np.ndarray], text: str = "") -> int:
    """The CRC-32 of some text and of tensors' names, types, shapes and values."""
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype.name}{tensor.shape}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data, crc)
    return crc


def _check_version(path: Path, version: str) -> None:
    if not version.isdecimal() or len(version) > 9:
        raise InputError(f"{path} is not an arctune checkpoint.")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint {path} has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade arctune."
        )
