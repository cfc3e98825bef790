"""Decoding an image file as a viewer shows it."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data.limits import MAX_IMAGE_PIXELS
from arctune.errors import InputError
from arctune.utils.extras import import_extra

# Pillow reads more, among them EPS, for which it runs another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")


def pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "image", "Reading images")


@contextmanager
def _opened(path: Path | str) -> Iterator[Any]:
    library = pillow()
    library.init()
    too_large = f"the image is past the limit of {MAX_IMAGE_PIXELS:,} pixels"
    try:
        with library.open(path, formats=[f for f in _FORMATS if f in library.OPEN]) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(too_large)
            yield image
    except library.DecompressionBombError:
        raise InputError(too_large) from None
    except library.UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise InputError(f"the file is damaged, or in none of the formats {formats}") from None
    except (InputError, MemoryError):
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


def load_image(path: Path | str, mode: str) -> Any:
    """Decode an image upright, over white, with 8 bits a channel, in mode "RGB" or "L"."""
    library = pillow()
    with _opened(path) as image:
        image.load()
        with suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF data
            pillow("ImageOps").exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":
            white = 1.0 if image.mode == "F" else 65535.0
            levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
            image = library.fromarray(levels.round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            backdrop = library.new("RGBA", image.size, "white")
            image = library.alpha_composite(backdrop, image.convert("RGBA"))
        return image.convert(mode)
