"""Finding a backbone's files, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import glob
import re
from fnmatch import fnmatchcase
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from arctune.data import pretrained
from arctune.data.conversions import Source, converted
from arctune.data.labels import listed
from arctune.errors import InputError
from arctune.utils.extras import import_extra
from arctune.utils.files import same_file

Location = str | PathLike[str]

# owner/name, then optionally a revision, and a file in the repository.
_HUB_ID = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)(?:@((?:refs/\w+/)?\w[\w.-]*))?(?:/(.+\.onnx))?", re.ASCII
)
_USUAL_MODELS = ("onnx/model.onnx", "model.onnx")
_SETTINGS = ("*config*.json", "*modules.json", "*tokenizer.json")  # fetched together


class ModelFiles:
    """The files that come with a model: those in its folder, or in its Hub repository.

    A model that has no ONNX file is converted by `model`. From then on, its files are those that
    the conversion wrote, unless `converts` is off.
    """

    def __init__(self, location: Location, converts: bool = True) -> None:
        self.name, self._converts = str(location), converts
        self._path = Path(location).expanduser()
        self._repository: str | None = None
        self._revision: str | None = None
        self._file: str | None = None
        if self._path.exists():
            return
        hub_id = _HUB_ID.fullmatch(self.name) if isinstance(location, str) else None
        if (
            not hub_id
            or hub_id[1].endswith((".onnx", ".json"))
            or (hub_id[3] and Path(self._path.parts[0]).exists())
        ):
            raise InputError(
                f"{self.name} is not a file, a folder or a Hugging Face id such as owner/name"
            )
        self._repository, self._revision, self._file = hub_id.groups()

    def model(self) -> Path:
        """The ONNX file, with its external data beside it."""
        if self._source and (self._repository is None or self._source.is_cached):
            return converted(self._source) / pretrained.MODEL_FILE
        if self._repository is None:
            if self._path.is_file():
                return self._path
            return self._path / self._choose_model(self._local_models)
        for name in [self._file] if self._file else _USUAL_MODELS:
            if (path := self._fetch_model(name)).is_file():
                return path
        if self._file:
            raise InputError(f"{self._repository} has no file {self._file}")
        names = _names(self._snapshot, list(self._snapshot.rglob("*.onnx")))
        names = names or [name for name in self._listing if name.endswith(".onnx")]
        if not names and self._source:
            return converted(self._source) / pretrained.MODEL_FILE
        return self._fetch_model(self._choose_model(names))

    def _choose_model(self, names: list[str]) -> str:
        if chosen := _plain_choice(names):
            return chosen
        if not names:
            raise InputError(
                f"{self.name} holds no .onnx file, and no config.json of a transformers, "
                "sentence-transformers or timm model to convert"
            )
        raise InputError(
            f"{self.name} holds several models ({listed(names)}); "
            f"name one, as in {self.name}/{names[0]}"
        )

    def would_take(self, path: Path) -> bool:
        """Whether a new file at `path` would be this folder's model from then on."""
        if path.suffix != ".onnx" or self._repository or not self._path.is_dir():
            return False
        return any(
            same_file(path, self._path / name)
            and _plain_choice([*self._local_models, name]) == name
            for name in (path.name, f"onnx/{path.name}")
        )

    def find(self, name: str) -> Path | None:
        """A file beside the model, or above its `onnx` folder."""
        if self._source and self._source.is_cached:
            folders = [self._source.entry]
        elif self._repository is None:
            folder = (self._path if self._path.is_dir() else self._path.parent).absolute()
            folders = [folder, folder.parent if folder.name == "onnx" else folder / "onnx"]
        else:
            root = self._snapshot
            if not any(fnmatchcase(name, pattern) for pattern in _SETTINGS):
                root = self._fetch(f"*{glob.escape(name)}")
            folders = [(root / (self._file or "model.onnx")).parent, root, root / "onnx"]
        return next((f / name for f in folders if (f / name).is_file()), None)

    def read_json(self, name: str) -> Any:
        """The contents of a JSON file; None if there is none."""
        path = self.find(name)
        return None if path is None else pretrained.read_json(path)

    def config(self, name: str) -> dict[str, Any]:
        """A JSON settings file; empty if there is none."""
        settings = self.read_json(name)
        return settings if isinstance(settings, dict) else {}

    def originals(self) -> list[Path]:
        """The files here that a conversion is made from."""
        if not self._source:
            return []
        root = self._source.root
        return [root / name for name in pretrained.needed(root, pretrained.local_names(root))]

    @cached_property
    def _source(self) -> Source | None:
        """What there is to convert. A repository may turn out to have an ONNX file as well."""
        if not self._converts:
            return None
        if self._repository is None:
            plain = self._path.is_dir() and not self._local_models
            is_model = plain and pretrained.is_model(self._path)
            return Source.local(self.name, self._path) if is_model else None
        if self._file or not pretrained.is_model(root := self._snapshot):
            return None
        # The snapshot's folder is named after its commit.
        return Source(self.name, root, root.name, lambda: self._listing, self._fetch_files)

    @property
    def _local_models(self) -> list[str]:
        return _names(self._path, [*self._path.glob("*.onnx"), *self._path.glob("onnx/*.onnx")])

    @cached_property
    def _listing(self) -> list[str]:
        return list(self._hub("list_repo_files"))

    def _fetch_files(self, names: list[str]) -> None:
        self._revision = self._snapshot.name  # the branch may have moved since
        self._fetch(*map(glob.escape, names))

    @cached_property
    def _snapshot(self) -> Path:
        return self._fetch()

    def _fetch_model(self, name: str) -> Path:
        return self._fetch(f"{glob.escape(name)}*") / name  # with model.onnx_data, model.onnx.data

    def _fetch(self, *patterns: str) -> Path:
        """The repository's folder in the Hub's cache, which also serves without a connection."""
        wanted = [*_SETTINGS, *patterns]
        return Path(self._hub("snapshot_download", allow_patterns=wanted, tqdm_class=_LateBar))

    def _hub(self, function: str, **arguments: Any) -> Any:
        hub = import_extra("huggingface_hub", "text", f"Fetching {self.name}")
        arguments |= {"revision": self._revision} if self._revision else {}
        try:
            return getattr(hub, function)(self._repository, **arguments)
        except Exception as error:  # the client's errors share no base class
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise InputError(
                f"{self.name} is not a file or folder here, and fetching it from the Hugging Face "
                f"Hub failed: {reason}"
            ) from error


class _LateBar(tqdm):
    """Shows on a terminal, and only once a download takes time."""

    def __init__(self, *arguments: Any, name: str = "", **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"disable": None, "delay": 1})


def _plain_choice(names: list[str]) -> str | None:
    usual = [name for name in _USUAL_MODELS if name in names]
    return (usual or names)[0] if usual or len(names) == 1 else None


def _names(folder: Path, files: list[Path]) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in files)


def find_backbone(location: Location) -> Path:
    """Return the ONNX file for a path, a folder or a Hugging Face id, fetched or converted."""
    return ModelFiles(location).model()
