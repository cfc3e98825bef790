"""The sizes past which input is refused. docs/data.md states each of them."""

import math

from arctune.errors import InputError

MAX_ROWS = 2**31 - 1
MAX_FEATURES = 2**20
MAX_LABEL_CHARACTERS = 1000
MAX_TEXT_CHARACTERS = 2**20
MAX_LINE_CHARACTERS = 2**25
MAX_IMAGE_PIXELS = 2**27
MAX_IMAGE_SIDE = 4096
MAX_MEMBER_BYTES = 2**30
MAX_SHEET_BYTES = 2**31
# A packed file may unpack to this many bytes, or to this many times its size if that is more.
UNPACKED_BYTES, UNPACKED_RATIO = 2**28, 200

# How much of a file a reader holds at once.
CHUNK_BYTES = 2**22


def check_shape(shape: tuple[int, ...], source: str) -> None:
    if shape[0] > MAX_ROWS or math.prod(shape[1:]) > MAX_FEATURES:
        raise InputError(
            f"{source}: the shape {shape} is past the limit of {MAX_ROWS:,} rows "
            f"of {MAX_FEATURES:,} features"
        )


def check_width(features: int, source: str) -> None:
    if features > MAX_FEATURES:
        raise InputError(f"{source} is past the limit of {MAX_FEATURES:,} features")
