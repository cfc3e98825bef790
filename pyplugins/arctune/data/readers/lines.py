"""The numbered lines of a text file, in the encodings that people save."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from arctune.data.limits import CHUNK_BYTES, MAX_LINE_CHARACTERS
from arctune.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Bytes that did not decode, or UTF-16 with no mark, in which every other byte is zero.
_NOT_TEXT = re.compile("[\udc80-\udcff]|[^\0]\0[^\0]\0[^\0]")
_BEYOND_ASCII = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")
FALLBACK_ENCODING = "cp1252"


def find_encoding(path: Path, given: str | None) -> str:
    """Take the byte-order mark's encoding, else UTF-8, else Windows-1252.

    A file with any UTF-8 beyond ASCII counts as UTF-8, so that a damaged one is refused at the
    damaged line and not misread throughout.
    """
    with path.open("rb") as file:
        start = file.read(4)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if given is not None:
        try:
            "".encode(given)
        except LookupError:
            raise InputError(f"--encoding: {given!r} is not a known text encoding") from None
        return given
    undecoded = False
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as text:
        while block := text.read(CHUNK_BYTES):
            if "\0" in block or (not block.isascii() and _BEYOND_ASCII.search(block)):
                return "utf-8"
            undecoded |= not block.isascii()
    return FALLBACK_ENCODING if undecoded else "utf-8"


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield (number from 1, line), with every kind of line ending turned into a line feed."""
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number} is past the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters"
                    )
                if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                    raise UnicodeError
                # Joined files keep their marks, DOS ends with Ctrl-Z, and databases pad with zeros.
                yield number, line.lstrip("\ufeff\x1a").replace("\0", "")
        except UnicodeError:
            raise InputError(
                f"{path}, line {max(number, 1)} is not {encoding} text. Save the file as UTF-8, "
                "or name its encoding with --encoding, such as utf-16-le or cp1251."
            ) from None
