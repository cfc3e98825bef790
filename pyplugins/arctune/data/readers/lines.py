"""The numbered lines of a text file, in the encodings that people save."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from arctune.data.limits import MAX_LINE_CHARACTERS
from arctune.errors import InputError

WINDOWS_1252 = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", WINDOWS_1252]
_BLOCK_BYTES = 2**16
# Bytes that did not decode, or UTF-16 with no mark, in which every other byte is zero.
_NOT_TEXT = re.compile("[\udc80-\udcff]|[^\0]\0[^\0]\0[^\0]")
# Windows-1252 decodes nearly any bytes, so a wrong guess shows only in the text that it gives.
_TRAIL = "[\xa0-\xbf\u0152-\u2122]"
_GARBLED = re.compile(
    f"[Â-ß]{_TRAIL}|[à-ï]{_TRAIL}{{2}}|[ð-ô]{_TRAIL}{{3}}"  # UTF-8
    r"|(?:([\xa1-\xff])(?!\1)){5}"  # a word in another script
    "|[a-z][ŠŽŸ]|[a-z]{2}[³¹ƒˆ‡\u201a][a-z]"
)


def _sample(file: IO[bytes]) -> bytes:
    """The first block that is not ASCII, ending on a whole character."""
    file.seek(0)
    blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
    block = next((block for block in blocks if not block.isascii()), b"")
    more = file.read(_BLOCK_BYTES)
    # At a multiple of four bytes, that is within neither UTF-8's sequences nor a surrogate pair.
    ends = (n for n in range(4, len(more), 4) if more[n - 1] < 0x80 and more[n - 2] >> 2 != 0x36)
    return block + more[: next(ends, None)]


def find_encoding(file: IO[bytes], given: str | None) -> str:
    """The byte-order mark's encoding, else `given`, else the listed one that fits."""
    from charset_normalizer import from_bytes

    # Chunks of one byte leave the choice to the marks and to what decodes. The library's measure
    # of mess is made for prose, and in short tables it prefers Windows-1252 to valid UTF-8.
    found = from_bytes(
        _sample(file), steps=1, chunk_size=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if found is not None and (found.bom or given is None):
        return found.encoding.replace("_", "-")
    try:
        "".encode(given := given or "utf-8")
    except LookupError:
        raise InputError(f"--encoding: {given!r} is not a known text encoding") from None
    return given


def numbered_lines(
    raw: IO[bytes], path: str, encoding: str, guessed: bool = True
) -> Iterator[tuple[int, str]]:
    """Yield (number from 1, line), with every kind of line ending turned into a line feed."""
    number, doubtful = 0, guessed and encoding == WINDOWS_1252
    with open(raw.fileno(), encoding=encoding, errors="surrogateescape", closefd=False) as file:
        file.seek(0)
        try:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number} is past the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters"
                    )
                if "\0" in line or not line.isascii():
                    if doubtful and (_NOT_TEXT.search(line) or _GARBLED.search(line)):
                        for _ in numbered_lines(raw, path, "utf-8"):  # raises at the first bad line
                            pass
                    if _NOT_TEXT.search(line):
                        raise UnicodeError
                # Joined files keep their marks, DOS ends with Ctrl-Z, and databases pad with zeros.
                yield number, line.lstrip("\ufeff\x1a").replace("\0", "")
        except UnicodeError:
            raise InputError(
                f"{path}, line {max(number, 1)} is not {encoding} text. Save the file as UTF-8, "
                "or name its encoding with --encoding, such as cp1252, cp1251 or utf-16-le."
            ) from None
