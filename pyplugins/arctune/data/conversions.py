"""Converting a model that has no ONNX file in another process, and keeping the result."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from arctune.data import pretrained
from arctune.errors import ArctuneError, InputError, SetupError
from arctune.graph.storage import LARGEST_BYTES
from arctune.utils.extras import install_advice
from arctune.utils.files import remove_drafts
from arctune.utils.locks import locked

VERSION = 1  # of an entry's contents. Another version's entries are made again.
_WORKER = ("-P", "-m", "arctune.importers.pretrained")
# The worker can fetch nothing, and unpickles only tensors, whatever its libraries ask for.
_WORKER_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
}


@dataclass(frozen=True)
class Source:
    """A publisher's model. `root` holds its settings, and after `fetch` the files named to it."""

    name: str
    root: Path
    commit: str | None
    names: Callable[[], list[str]]
    fetch: Callable[[list[str]], object]

    @classmethod
    def local(cls, name: str, root: Path) -> Source:
        return cls(name, root, None, lambda: pretrained.local_names(root), lambda _: None)

    @functools.cached_property
    def entry(self) -> Path:
        """Its place in the cache. A folder counts by its contents, so it may move."""
        if self.commit:
            return cache_folder() / f"{'--'.join(re.split('[/@]', self.name)[:2])}--{self.commit}"
        digests = {}
        for name in pretrained.needed(self.root, self.names()):
            status = (self.root / name).stat()
            digests[name] = _digest(self.root / name, status.st_size, status.st_ctime_ns)
        return cache_folder() / hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:40]

    @property
    def is_cached(self) -> bool:
        return (self.entry / pretrained.MODEL_FILE).is_file()


@functools.lru_cache(maxsize=256)
def _digest(path: Path, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "arctune")
    return Path(os.environ.get("ARCTUNE_CACHE") or usual).expanduser() / f"backbones-{VERSION}"


def converted(source: Source) -> Path:
    """The folder of the converted model. Of several callers, one converts and the others wait."""
    if source.is_cached:
        return source.entry
    _prepare(source)
    entry, lock = source.entry, source.entry.with_name(f".{source.entry.name}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()
        with locked(lock):
            if not source.is_cached:
                _write_entry(source)
    except OSError as error:
        if not source.is_cached:  # on a file system with no locks, another may have been first
            raise ArctuneError(
                f"Cannot keep the converted {source.name} in {entry.parent}: "
                f"{error.strerror or error}. ARCTUNE_CACHE names another folder."
            ) from error
    return entry


def _write_entry(source: Source) -> None:
    """It appears whole, by one rename."""
    entry = source.entry
    remove_drafts(entry)
    shutil.rmtree(entry, ignore_errors=True)  # someone has removed its model
    with tempfile.TemporaryDirectory(".draft", f".{entry.name}.", entry.parent, True) as outer:
        (draft := Path(outer, entry.name)).mkdir()
        _convert(source, draft)
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
        draft.rename(entry)


def _prepare(source: Source) -> None:
    """Fetches the weights, unless it is plain already that they would be of no use."""
    root, names = source.root, source.names()
    if indexes := [name for name in names if name.endswith(".index.json")]:
        source.fetch(indexes)
    reason = pretrained.obstacle(root)
    if not reason and not pretrained.has_weights(root, names):
        reason = "it has neither model.safetensors nor pytorch_model.bin"
    # Shards may be mostly a decoder, which is dropped.
    if not reason and (size := pretrained.stated_bytes(root)) > 4 * LARGEST_BYTES:
        reason = f"its weights take {size / 2**30:.1f} GiB, and a backbone at most 2"
    if reason:
        raise _refusal(source, reason)
    modules = ("torch", "onnxscript", str(pretrained.library(pretrained.encoder_folder(root))))
    if not all(map(importlib.util.find_spec, modules)):
        plain = source.name.partition("@")[0] if source.commit else root.resolve()
        folder = f"{Path(plain).name}-onnx"
        command = shlex.join(["arctune", "convert", source.name, "--out", folder])
        raise SetupError(
            f"{source.name} has no ONNX file, and converting it needs the export extra. "
            f"{install_advice('export')}\nOr install those on another machine, run `{command}` "
            f"there, and give the folder {folder} as the backbone here."
        )
    source.fetch(pretrained.needed(root, names))


def _convert(source: Source, out: Path) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"arctune: converting {source.name} to ONNX, this once.", file=sys.stderr)
    done = subprocess.run(
        [sys.executable, *_WORKER, source.root.absolute(), out.absolute()],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, **_WORKER_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    message = done.stdout.strip()
    if done.returncode == pretrained.REFUSED:
        raise _refusal(source, message)
    if done.returncode == pretrained.BROKEN_SETUP:
        raise SetupError(f"Cannot convert {source.name}: {message}. {install_advice('export')}")
    if done.returncode == pretrained.NO_ROOM:
        raise OSError(message)
    if status := done.returncode:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = done.stderr.strip().splitlines()[-1:]
        raise ArctuneError(" ".join([f"Converting {source.name} stopped ({how}).", *last_words]))
    origin = {"id": source.name, "commit": source.commit} if source.commit else {}
    record = {"version": VERSION, **origin, **pretrained.read_json(out / pretrained.RECORD_FILE)}
    (out / pretrained.RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")


def _refusal(source: Source, reason: str) -> InputError:
    return InputError(
        f"{source.name} has no ONNX file, and cannot be converted: {reason.rstrip('.')}."
    )
