"""Writing files so that a failure leaves what was there before."""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from arctune.errors import ArctuneError, InputError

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


def check_destinations(destinations: list[Path | None], sources: list[Any]) -> None:
    """Refuses files that cannot be written, or that would replace an input or each other."""
    taken = {Path(s).expanduser().resolve() for s in sources if isinstance(s, str | PathLike)}
    for path in filter(None, destinations):
        check_writable(path)
        if path.resolve() in taken:
            raise InputError(f"Cannot write {path}: this run already uses that file.")
        taken.add(path.resolve())


def remove_drafts(path: Path) -> None:
    """Removes what a killed process left of its attempts to write `path`."""
    path = path.resolve()
    for folder in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.draft"):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft of `path`, which takes its place only if the block succeeds.

    Files written beside the draft move with it, and before it. All get the old file's permissions.
    """
    path = path.resolve()
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".draft", dir=path.parent))
        draft = folder / path.name
        yield draft
        files = sorted(folder.iterdir(), key=lambda file: file == draft)
        for file in files:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            with suppress(OSError):  # there is no older file, or the file system has no modes
                shutil.copymode(path, file)
        for file in files:
            file.replace(path.with_name(file.name))
    except OSError as error:
        raise ArctuneError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
