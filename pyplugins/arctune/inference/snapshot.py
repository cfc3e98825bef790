"""A classifier's file as it was when it was opened."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeVar

from arctune import runtime
from arctune.data import load_preprocessor
from arctune.data.preprocessing import check_inputs
from arctune.errors import InputError
from arctune.model.damage import blaming
from arctune.model.export import Parts, read_header, read_parts

T = TypeVar("T")

_CHUNK_BYTES = 2**24


class Snapshot:
    """The names, the preprocessing and the weights of one version of a file.

    The weights are read on first use. The files are held open, so that they outlast a replacement.
    """

    def __init__(self, path: Path, device: str) -> None:
        self.path, self._absolute, self._device = path, path.absolute(), device
        self._lock, self._session = threading.RLock(), None
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close)
        with blaming(path):
            while not self._open():
                self._closing.close()
            self.preprocessor = load_preprocessor(self.header.signature)
            check_inputs(self.header.signature, self.preprocessor)

    @property
    def session(self) -> Any:
        with self._lock:
            if self._session is None:
                self._session = self._read(self._create_session)
            return self._session

    def parts(self) -> Parts:
        return self._read(lambda path: read_parts(path, self.header))

    def _create_session(self, path: Path) -> Any:
        session = runtime.create_session(path, self._device, kernels=False)
        # A file's time is too coarse to show that it was written twice within milliseconds.
        metadata = {entry.key: entry.value for entry in self.header.signature.metadata_props}
        if session.get_modelmeta().custom_metadata_map.get("classes") != metadata["classes"]:
            raise self._overwritten()
        return session

    def _open(self) -> bool:
        """False if the file was replaced meanwhile."""
        self._files: dict[str, tuple[IO[bytes], tuple[int, ...]]] = {}
        self._hold(self.path.name)
        try:
            self.header = read_header(self.path)
            for name in self.header.data_files:
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise InputError(f"The data of {self.path} is not in its folder: {name!r}.")
                self._hold(name)
        except InputError:
            if self._is_current():
                raise
        return self._is_current()

    def _hold(self, name: str) -> None:
        path = self._locate(name)
        try:
            file = self._closing.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"Cannot read {self.path.parent / name}: {error.strerror}.") from error
        self._files[name] = file, _version(os.fstat(file.fileno()))

    def _locate(self, name: str) -> Path:
        """A model that was written through a link has its data beside the link's target."""
        path = self._absolute.parent / name
        return path if path.exists() else self._absolute.resolve().parent / name

    def _is_current(self) -> bool:
        try:
            return all(_version(self._locate(n).stat()) == v for n, (_, v) in self._files.items())
        except OSError:
            return False

    def _read(self, read: Callable[[Path], T]) -> T:
        """Applies `read` to the file, or to a copy of the open one if another has its place."""
        with self._lock:
            if self._is_current():
                beside = all((self._absolute.parent / name).exists() for name in self._files)
                try:
                    with blaming(self._absolute):
                        result = read(self._absolute if beside else self._absolute.resolve())
                except Exception:
                    if self._is_current():
                        raise
                else:
                    if self._is_current():
                        return result
            with tempfile.TemporaryDirectory(prefix="arctune-") as folder:
                for name, (file, version) in self._files.items():
                    (copy := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                    with copy.open("wb") as target:  # no seek: forked processes share the offset
                        while chunk := os.pread(file.fileno(), _CHUNK_BYTES, target.tell()):
                            target.write(chunk)
                    if _version(os.fstat(file.fileno())) != version:
                        raise self._overwritten()
                return read(Path(folder, self.path.name))

    def _overwritten(self) -> InputError:
        return InputError(f"{self.path} was written over after it was opened. Open it again.")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
