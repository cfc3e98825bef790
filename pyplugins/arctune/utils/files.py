"""Writing files so that a failure leaves what was there before."""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from arctune.errors import ArctuneError, InputError
from arctune.utils.external_data import data_files, own_data_files, remove_unused, rename_by_content
from arctune.utils.locks import locked

_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


def check_writable(path: Path) -> None:
    """Refuses a destination now that would fail after the work is done."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    # Renaming a draft onto a stream would remove it, or the file that it is redirected to.
    if (path.exists() and not path.is_file()) or _STREAM.fullmatch(str(path)):
        raise InputError(f"Cannot write {path}: it is a pipe or a device.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder {path.parent} is read-only.")


def check_destinations(destinations: Iterable[Path | None], sources: Iterable[Any]) -> None:
    """Refuses files that cannot be written, or that would replace an input or each other.

    A source is a path, which for an ONNX model covers its external data, or has a method
    `reads(path)`. Anything else, such as data in memory, is skipped.
    """
    paths, sources = list(filter(None, destinations)), list(sources)
    files = [Path(source).expanduser() for source in sources if isinstance(source, str | PathLike)]
    readers = [source for source in sources if hasattr(source, "reads")]
    if any(path.exists() for path in paths):
        models = {name for file in files for name in (file.absolute(), _real(file))}
        files += [data for model in models for data in data_files(model)]
    for number, path in enumerate(paths):
        check_writable(path)
        others = [*paths[:number], *paths[number + 1 :]]
        taken = [*files, *others, *(Path(f"{other}.data") for other in others)]
        if any(same_file(path, file) for file in taken) or any(r.reads(path) for r in readers):
            raise InputError(f"Cannot write {path}: this run already uses that file.")


def is_in_place(out: Path, model: Path) -> bool:
    """Whether writing `out` changes what `model` names. Writing another hard link does not."""
    return _real(out) == _real(model)


def same_file(a: Path, b: Path) -> bool:
    """Under any name or link. The file need not exist yet."""
    try:
        return a.samefile(b)
    except OSError:
        return _real(a) == _real(b)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises at a loop of links


def remove_drafts(path: Path) -> None:
    """Removes what a killed process left of its attempts to write `path`."""
    path = path.resolve()
    for folder in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.draft"):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """Yields a folder beside `path` in which to prepare it, and removes that afterwards."""
    try:
        with tempfile.TemporaryDirectory(".draft", f".{path.name}.", path.parent, True) as folder:
            yield Path(folder)
    except OSError as error:
        raise ArctuneError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft of `path`, which takes its place only if the block succeeds.

    A model's external data, written beside the draft as NAME.data, moves with it. All get the old
    file's permissions.
    """
    path = path.resolve()
    with draft_folder(path) as folder:
        yield folder / path.name
        with locked(path):
            _commit(folder / path.name, path)


def _commit(draft: Path, path: Path) -> None:
    """One rename changes the model and its data: new data never takes a name that is in use."""
    data = [file for file in draft.parent.iterdir() if file != draft]
    old = own_data_files(path)
    # Writers of this name must not clear away data that another has only just moved in.
    with locked(path.parent) if data or old else nullcontext():
        if any(os.path.lexists(path.with_name(file.name)) for file in (draft, *data)):
            data = [rename_by_content(file, draft) for file in data]
        for file in (*data, draft):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            with suppress(OSError):  # there is no older file, or the file system has no modes
                shutil.copymode(path, file)
        for file in (*data, draft):
            file.replace(path.with_name(file.name))
        remove_unused(old)
