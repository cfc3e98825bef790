"""Zip archives and compressed files, read where they lie and within a bound.

No name in an archive ever becomes a path on disk.
"""

from __future__ import annotations

import bz2
import errno
import gzip
import lzma
import os
import posixpath
import re
import tempfile
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from arctune.data import limits
from arctune.data.labels import shown
from arctune.data.members import Member
from arctune.data.storage import temporary_space
from arctune.errors import InputError

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_DEEPEST = 64
_WESTERN = "cp850"  # in which Windows writes names in western Europe; the US's letters are the same


class UnpackError(InputError):
    """The fault of a whole archive, which skipping rows does not get round."""


class Allowance:
    """How many bytes a packed file may still unpack to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._most = max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * path.stat().st_size)
        self._spent = 0

    def check(self, size: int) -> None:
        if size > self._most:
            raise UnpackError(
                f"{self._path} unpacks to more than {self._most:,} bytes, which is past the limit "
                "for its size. If that is as it should be, unpack it or save it uncompressed."
            )

    def spend(self, size: int) -> None:
        self._spent += size
        self.check(self._spent)


@contextmanager
def damage_named(name: object) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError, ValueError) as error:
        if isinstance(error, InputError) or getattr(error, "filename", None):
            raise
        raise InputError(f"{name} is damaged or cut short ({error})") from None


def checked_zip(file: Any, name: object, allowance: Allowance, encoding: str) -> zipfile.ZipFile:
    """Open a zip whose members can be unpacked, a bounded piece at a time."""
    archive = zipfile.ZipFile(file, metadata_encoding=encoding)
    allowance.check(sum(info.file_size for info in archive.infolist()))
    for info in archive.infolist():
        if info.flag_bits & _ENCRYPTED:
            raise InputError(f"{name} has a password; unpack it first")
        # zipfile unpacks the others with no bound.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{name} is compressed by a method other than Deflate; unpack it first"
            )
    return archive


class _Archive:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.allowance, self.notes = path, Allowance(path), list[str]()
        with damage_named(path):
            try:  # macOS writes UTF-8, and does not say so
                self.zip = checked_zip(path, path, self.allowance, "utf-8")
            except UnicodeDecodeError:
                self.zip = self._with_code_page(encoding)
        self.files: dict[str, zipfile.ZipInfo] = {}
        self.folders: dict[str, set[str]] = defaultdict(set, {"": set()})
        for info in self.zip.infolist():
            name = unicodedata.normalize("NFC", info.filename).replace("\\", "/")
            parts = [part for part in name.split("/") if part not in ("", ".")]
            if ".." in parts or len(parts) > _DEEPEST:
                problem = "leads out of it" if ".." in parts else "is nested too deeply"
                raise InputError(f"{path} holds {shown(name, 200)}, which {problem}")
            if parts and not name.endswith("/"):
                self.files["/".join(parts)] = info
                for depth, part in enumerate(parts):
                    self.folders["/".join(parts[:depth])].add(part)

    def _with_code_page(self, given: str | None) -> zipfile.ZipFile:
        advice = "name their encoding with --encoding, such as cp866, cp932 or gbk"
        try:
            archive = checked_zip(self.path, self.path, self.allowance, given or _WESTERN)
        except (LookupError, UnicodeError):
            raise InputError(f"{self.path}: its names are not {given}; {advice}") from None
        if given is None:
            guessed = [i.filename for i in archive.infolist() if not i.flag_bits & _UTF8_NAME]
            for folder in sorted({re.sub(r"[^/\\]*$", "", name) for name in guessed}):
                if any(len(r) > 2 or not r.isalpha() for r in re.findall("[^\0-\x7f]+", folder)):
                    raise InputError(f"{self.path} has names such as {shown(folder)}; {advice}")
            example = shown(next(name for name in guessed if not name.isascii()))
            self.notes.append(
                f"{self.path}: its names are not UTF-8; read them as code page 850, such as "
                f"{example} (see --encoding)."
            )
        return archive


@dataclass(frozen=True)
class Zipped:
    """A file or a folder in a zip, with as much of `Path` as the readers use."""

    archive: _Archive
    at: str = ""

    def __str__(self) -> str:
        return f"{self.archive.path}/{self.at}".removesuffix("/")

    def __truediv__(self, name: str) -> Zipped:
        at = posixpath.normpath(posixpath.join(self.at, unicodedata.normalize("NFC", name)))
        return Zipped(self.archive, "" if at == "." else at)

    @property
    def name(self) -> str:
        return posixpath.basename(self.at)

    @property
    def parent(self) -> Zipped:
        return Zipped(self.archive, posixpath.dirname(self.at))

    def is_dir(self) -> bool:
        return self.at in self.archive.folders

    def exists(self) -> bool:
        return self.is_dir() or self.at in self.archive.files

    def open(self, mode: str = "rb") -> IO[bytes]:
        if self.at not in self.archive.files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return self.archive.zip.open(self.archive.files[self.at])


Entry = Path | Zipped


def open_zip(path: Path, encoding: str | None) -> Zipped:
    return Zipped(_Archive(path, encoding))


def allowance_of(entry: Entry) -> Allowance:
    """All that is in one zip shares its allowance, however it is packed again."""
    return entry.archive.allowance if isinstance(entry, Zipped) else Allowance(entry)


def suffix_of(entry: Entry) -> str:
    return PurePosixPath(entry.name).suffix.lower()


def _chunks(entry: Entry, unpack: Callable[..., Any] | None = None) -> Iterator[bytes]:
    allowance = allowance_of(entry)
    with entry.open("rb") as packed, unpack(packed) if unpack else packed as file:
        while chunk := file.read(limits.CHUNK_BYTES):
            allowance.spend(len(chunk))
            yield chunk


def as_row(entry: Entry) -> str:
    """The path of a plain file, or a member with its bytes."""
    if isinstance(entry, Path):
        return str(entry)
    info = entry.archive.files.get(entry.at)
    if info is None:
        raise InputError("the archive holds no such file")
    if info.file_size > limits.MAX_MEMBER_BYTES:
        raise InputError(f"the file is past the limit of {limits.MAX_MEMBER_BYTES:,} bytes")
    with damage_named("the file"):
        content = b"".join(_chunks(entry))
    return Member.of(str(entry), lambda: content)


@contextmanager
def unpacked(entry: Entry) -> Iterator[IO[bytes]]:
    """The file itself; or if it is compressed or in a zip, an unnamed and checked copy."""
    unpack = COMPRESSIONS.get(suffix_of(entry))
    if isinstance(entry, Path) and unpack is None:
        with entry.open("rb") as file:
            yield file
        return
    with temporary_space():
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    with copy:
        with damage_named(entry):
            for chunk in _chunks(entry, unpack):
                with temporary_space():
                    copy.write(chunk)
                    copy.flush()
        copy.seek(0)
        yield copy
