"""The files of a transformers, sentence-transformers or timm model, read without PyTorch."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from arctune.errors import InputError

MODEL_FILE, RECORD_FILE = "model.onnx", "conversion.json"  # of a converted model
REFUSED, BROKEN_SETUP, NO_ROOM = 3, 4, 5  # the converter's exit statuses
SETTINGS = ("*config*.json", "modules.json")
VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm")
_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json")
# Of each folder, the first form that it has.
_WEIGHTS = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*-of-*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
)
_PACKAGE = "sentence_transformers."
_ENCODERS = ("Transformer", "CLIPModel")


@dataclass(frozen=True)
class Module:
    """`kind` is the class's name, or its whole path if it is not one of the library's own."""

    kind: str
    folder: str

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.folder, name))


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _config(path: Path) -> dict[str, Any]:
    return settings if isinstance(settings := read_json(path), dict) else {}


def listed_modules(path: Path) -> list[Module]:
    """The steps in a modules.json, the encoder first."""
    entries = read_json(path)
    try:
        return [_module(e["type"], e["path"]) for e in ([] if entries is None else entries)]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{path} is not a list of modules, each with a type and a path inside the model's "
            "folder"
        ) from error


def _module(kind: str, folder: str) -> Module:
    path = PurePosixPath(folder)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(folder)
    return Module(kind.rpartition(".")[2] if kind.startswith(_PACKAGE) else kind, folder)


def _folders(root: Path) -> list[PurePosixPath]:
    """The encoder's is the first."""
    folders = [module.folder for module in listed_modules(root / "modules.json")]
    return list(dict.fromkeys(map(PurePosixPath, [*folders, ""])))


def encoder_folder(root: Path) -> Path:
    return root / _folders(root)[0]


def library(encoder: Path) -> str | None:
    """The library that loads the model in this folder, if it holds one."""
    config = _config(encoder / "config.json")
    if "architecture" in config and config.get("model_type") in (None, "timm_wrapper"):
        return "timm"
    return "transformers" if "model_type" in config else None


def is_model(root: Path) -> bool:
    return (root / "modules.json").is_file() or library(root) is not None


def obstacle(root: Path) -> str | None:
    """Why the settings alone rule a conversion out."""
    encoder = encoder_folder(root)
    for module in listed_modules(root / "modules.json")[:1]:
        if module.kind not in _ENCODERS:
            return f"its first module is {module.kind}, and not sentence-transformers' Transformer"
    if not library(encoder):
        return "its encoder has no config.json that names a type of model"
    # Such code often changes a known type of model, which would then load and be wrong.
    if "AutoModel" in str(_config(encoder / "config.json").get("auto_map")):
        return "it needs code of its own (auto_map in config.json), which arctune never runs"
    return None


def stated_bytes(root: Path) -> int:
    """The size of weights that come in shards, as large ones do; else 0."""
    for index in encoder_folder(root).glob("*.index.json"):
        stated = _config(index).get("metadata")
        if isinstance(stated, dict) and isinstance(size := stated.get("total_size"), int | float):
            return int(size)
    return 0


def local_names(root: Path) -> list[str]:
    files = (file for folder in _folders(root) for file in (root / folder).glob("*"))
    return [file.relative_to(root).as_posix() for file in files if file.is_file()]


def needed(root: Path, names: Collection[str]) -> list[str]:
    """Those of a repository's files that a conversion reads. None is code."""
    chosen = []
    for folder in _folders(root):
        here = [path.name for path in map(PurePosixPath, names) if path.parent == folder]
        weights = next((form for form in _WEIGHTS if form[0] in here), ())
        patterns = (*SETTINGS, *_TOKENIZER_FILES, *weights)
        chosen += [str(folder / n) for n in here if any(fnmatchcase(n, p) for p in patterns)]
    return sorted(chosen)


def has_weights(root: Path, names: Collection[str]) -> bool:
    return any(str(_folders(root)[0] / form[0]) in names for form in _WEIGHTS)
