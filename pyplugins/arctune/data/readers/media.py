"""The kinds of input whose rows are files: images and sound."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from arctune.data.dataset import Kind
from arctune.data.decoding import check_image
from arctune.data.readers import columns


@dataclass(frozen=True)
class Medium:
    """`check(file, decode)` raises InputError for a bad header, or with `decode` a bad body."""

    one: str
    many: str
    suffixes: Sequence[str]
    column_names: Sequence[frozenset[str]]
    check: Callable[[str, bool], None]


@dataclass(frozen=True, repr=False)
class Embedded:
    """A file in a table's cell. `name` is the one that it was stored with, if any."""

    kind: Kind
    content: bytes
    name: str

    def __len__(self) -> int:
        return len(self.content)

    def __repr__(self) -> str:
        return f"<{MEDIA[self.kind].one} {self.name}>"


def _check_sound(file: str, decode: bool) -> None:
    from arctune.data.sound import check_sound

    check_sound(file, decode)


_IMAGE_SUFFIXES = "jpg jpeg jpe jfif png bmp gif tif tiff webp pbm pgm ppm pnm avif heic heif hif"
# The last few are not decoded. They are refused by name rather than left out as other files.
_SOUND_SUFFIXES = "wav wave flac mp3 ogg oga opus aif aiff m4a aac wma amr"
MEDIA: dict[Kind, Medium] = {
    "images": Medium("image", "images", _IMAGE_SUFFIXES.split(), columns.IMAGE_NAMES, check_image),
    "audio": Medium(
        "sound file", "sound files", _SOUND_SUFFIXES.split(), columns.AUDIO_NAMES, _check_sound
    ),
}
_KINDS = {f".{suffix}": kind for kind, medium in MEDIA.items() for suffix in medium.suffixes}


def kind_of_file(name: str) -> Kind | None:
    return _KINDS.get(os.path.splitext(name)[1].lower())  # noqa: PTH122
