"""Finding a backbone's files, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import json
import re
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from arctune.data.labels import listed
from arctune.errors import InputError
from arctune.utils.extras import import_extra

Location = str | PathLike[str]

# owner/name, then optionally a file in the repository.
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.onnx))?", re.ASCII)
_USUAL_MODELS = ("onnx/model.onnx", "model.onnx")


class ModelFiles:
    """The files that come with a model: those in its folder, or in its Hub repository."""

    def __init__(self, location: Location) -> None:
        self.name = str(location)
        self._path = Path(location).expanduser()
        self._repository: str | None = None
        self._file: str | None = None
        self._listing: list[str] | None = None
        if self._path.exists():
            return
        hub_id = _HUB_ID.fullmatch(self.name) if isinstance(location, str) else None
        if (
            not hub_id
            or hub_id[1].endswith((".onnx", ".json"))
            or (hub_id[2] and Path(self._path.parts[0]).exists())
        ):
            raise InputError(
                f"{self.name} is not a file, a folder or a Hugging Face id such as owner/name"
            )
        self._repository, self._file = hub_id.groups()

    def model(self) -> Path:
        """The ONNX file, with its external data beside it."""
        if self._path.is_file():
            return self._path
        if self._repository is None:
            found = [*self._path.glob("*.onnx"), *self._path.glob("onnx/*.onnx")]
            names = sorted(path.relative_to(self._path).as_posix() for path in found)
            return self._path / self._choose_model(names)
        listing = self._hub_listing()
        name = self._file or self._choose_model([n for n in listing if n.endswith(".onnx")])
        if name not in listing:
            raise InputError(f"{self._repository} has no file {name}")
        for data in listing:
            if data != name and data.startswith(name):  # model.onnx_data, model.onnx.data
                self._download(data)
        return self._download(name)

    def _choose_model(self, names: list[str]) -> str:
        usual = [name for name in _USUAL_MODELS if name in names]
        if usual or len(names) == 1:
            return (usual or names)[0]
        if not names:
            raise InputError(f"{self.name} holds no .onnx file; export the model to ONNX first")
        raise InputError(
            f"{self.name} holds several models ({listed(names)}); "
            f"name one, as in {self.name}/{names[0]}"
        )

    def find(self, name: str) -> Path | None:
        """A file beside the model, or above its `onnx` folder."""
        if self._repository is not None:
            near = (
                (PurePosixPath(self._file or "").with_name(name).as_posix(),) if self._file else ()
            )
            found = [n for n in (*near, name, f"onnx/{name}") if n in self._hub_listing()]
            return self._download(found[0]) if found else None
        folder = (self._path if self._path.is_dir() else self._path.parent).absolute()
        folders = [folder, folder.parent if folder.name == "onnx" else folder / "onnx"]
        return next((f / name for f in folders if (f / name).is_file()), None)

    def config(self, name: str) -> dict[str, Any]:
        """A JSON settings file; empty if there is none."""
        path = self.find(name)
        try:
            settings = {} if path is None else json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        return settings if isinstance(settings, dict) else {}

    def _hub(self) -> Any:
        return import_extra("huggingface_hub", "text", f"Fetching {self.name}")

    def _hub_listing(self) -> list[str]:
        if self._listing is None:
            hub = self._hub()
            try:
                self._listing = list(hub.list_repo_files(self._repository))
            except Exception as error:  # the client's errors share no base class
                self._listing = self._cached_listing(hub)
                if not self._listing:
                    raise self._unreachable(error) from error
        return self._listing

    def _cached_listing(self, hub: Any) -> list[str]:
        """Without a connection, the files that were fetched before."""
        try:
            repositories = hub.scan_cache_dir().repos
        except hub.errors.CacheNotFound:
            return []
        return [
            file.file_path.relative_to(revision.snapshot_path).as_posix()
            for repository in repositories
            if repository.repo_id == self._repository and repository.repo_type == "model"
            for revision in repository.revisions
            if "main" in revision.refs
            for file in revision.files
        ]

    def _download(self, name: str) -> Path:
        hub = self._hub()
        try:
            return Path(hub.hf_hub_download(self._repository, name))
        except Exception as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> InputError:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        return InputError(
            f"{self.name} is not a file or folder here, and fetching it from the Hugging Face Hub "
            f"failed: {reason}"
        )


def find_backbone(location: Location) -> Path:
    """Return the ONNX file for a path, a folder or a Hugging Face id, downloading it if need be."""
    return ModelFiles(location).model()
