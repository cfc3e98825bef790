"""Decoding an image file as a viewer shows it."""

from __future__ import annotations

import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data.limits import MAX_IMAGE_PIXELS
from arctune.data.members import open_file
from arctune.errors import InputError, SetupError
from arctune.utils import threads
from arctune.utils.extras import import_extra

# Pillow reads more, among them EPS, for which it runs another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# [black, white] for each type of grey pixel that has more than 8 bits.
Levels = dict[str, list[float]]
FULL_LEVELS: Levels = {"uint16": [0.0, 65535.0], "int32": [0.0, 65535.0], "float32": [0.0, 1.0]}


@dataclass(frozen=True)
class Picture:
    """An image's file, and the range of its pixels if they have more than 8 bits."""

    path: Path | str
    levels: Levels | None = None


class RangeError(InputError):
    """An image is sound, but its pixels are not on the scale of the training images."""


def pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "image", "Reading images")


def _is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS and b"avif" not in start


def _register_heic() -> None:
    """pi-heif, since the wheels of pillow-heif also bundle an encoder that is under the GPL."""
    if "HEIF" not in pillow().OPEN:  # A program's own choice stays.
        import_extra("pi_heif", "image", "Reading HEIC photos").register_heif_opener()


def _limit_decoders() -> None:
    """Each of these starts threads of its own, though images are already decoded side by side."""
    if avif := sys.modules.get("PIL.AvifImagePlugin"):
        vars(avif)["DEFAULT_MAX_THREADS"] = 1
    if heif := sys.modules.get("pi_heif"):
        heif.options.DECODE_THREADS = 1


@contextmanager
def _opened(path: Path | str) -> Iterator[Any]:
    library = pillow()
    library.init()
    too_large = f"the image is past the limit of {MAX_IMAGE_PIXELS:,} pixels"
    try:
        with open_file(path) as file:
            if is_heic := _is_heic(file.read(32)):
                _register_heic()
            if threads.limit:
                _limit_decoders()
            formats = [name for name in _FORMATS if name in library.OPEN]
            with library.open(file, formats=formats) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise InputError(too_large)
                yield image
    except library.DecompressionBombError:
        raise InputError(too_large) from None
    except library.UnidentifiedImageError:
        if is_heic:
            raise InputError("the HEIC image is damaged or cut short") from None
        known = ", ".join(_FORMATS)
        raise InputError(f"the file is damaged, or in none of the formats {known}") from None
    except (InputError, SetupError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"the image cannot be read ({reason})") from None


def check_image(path: Path | str, decode: bool) -> None:
    """Check the header, and with `decode` the pixels too."""
    with warnings.catch_warnings(action="ignore"):
        if decode:
            load_image(path, "RGB")
        else:
            with _opened(path):
                pass


def _deep_type(image: Any) -> str | None:
    return (
        "uint16" if image.mode.startswith("I;") else {"I": "int32", "F": "float32"}.get(image.mode)
    )


def deep_pixels(path: Path | str) -> tuple[str, np.ndarray] | None:
    """The type and pixels of an image of more than 8 bits. Others are not decoded.

    Of 16-bit colour, whose type is "colour", Pillow gives only the top 8 bits.
    """
    with warnings.catch_warnings(action="ignore"), _opened(path) as image:
        if name := _deep_type(image):
            return name, np.asarray(image)
        if image.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in image.tile):
            return "colour", np.asarray(image.convert("RGB"))
    return None


def _eight_bits(image: Any, name: str, levels: Levels | None) -> Any:
    if levels is not None and name not in levels:
        raise RangeError(
            f"the range of its {name} pixels is not known, as the model was trained on "
            f"{' and '.join(levels)}"
        )
    black, white = (levels or FULL_LEVELS)[name]
    values = np.asarray(image, np.float32)
    if levels is not None and np.mean(abs(2 * values - black - white) > 3 * (white - black)) > 0.5:
        raise RangeError(
            f"most of its pixels are far outside the range that the model was trained on, "
            f"{black:g} to {white:g}"
        )
    values = np.nan_to_num(values.clip(black, white) - np.float32(black)) * (255 / (white - black))
    return pillow().fromarray(values.round().clip(0, 255).astype(np.uint8))


def load_image(path: Path | str, mode: str, levels: Levels | None = None) -> Any:
    """Decode an image upright, over white, with 8 bits a channel, in mode "RGB" or "L"."""
    library = pillow()
    with _opened(path) as image:
        image.load()
        with suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF data
            pillow("ImageOps").exif_transpose(image, in_place=True)
        if name := _deep_type(image):
            image = _eight_bits(image, name, levels)
        if image.has_transparency_data:
            backdrop = library.new("RGBA", image.size, "white")
            image = library.alpha_composite(backdrop, image.convert("RGBA"))
        return image.convert(mode)
