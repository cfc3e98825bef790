"""Small copies of the user's images, for the page."""

from __future__ import annotations

import base64
import io

from arctune.data.decoding import Picture, load_image
from arctune.errors import InputError

_SIDE = 128


def thumbnail(picture: Picture) -> str | None:
    """A data URI of the pixels alone; None if the file can no longer be read."""
    try:
        image = load_image(picture.path, "RGB", picture.levels)
    except InputError:
        return None
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # Pillow would copy the file's comment
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
