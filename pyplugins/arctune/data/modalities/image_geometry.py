"""Bringing an image to a model's size. Sizes here are Pillow's: (width, height)."""

from __future__ import annotations

from typing import Any

from arctune.data.decoding import pillow

# In the order of Pillow's numbers, which Hugging Face's settings use.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_MOST_RESIZED_PIXELS = 2**26

Size = tuple[int, int]


def fitted(image: Any, size: Size, fit: str, crop_fraction: float, resample: int) -> Any:
    """Stretch, pad with black or crop, in one resampling."""
    scales = (size[0] / image.width, size[1] / image.height)
    if fit == "crop":
        scale = max(scales) / crop_fraction
        left = max(0.0, (image.width - size[0] / scale) / 2)
        top = max(0.0, (image.height - size[1] / scale) / 2)
        return image.resize(size, resample, (left, top, image.width - left, image.height - top))
    if fit == "pad":
        inner = [max(1, round(side * min(scales))) for side in image.size]
        canvas = pillow().new(image.mode, size)
        corner = ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2)
        canvas.paste(image.resize(inner, resample), corner)
        return canvas
    return image.resize(size, resample)


def resized_size(original: Size, target: Size, fit: str) -> Size:
    """The size that covers `target` ("crop"), lies within it ("pad") or is it ("stretch")."""
    if fit == "stretch":
        return target
    if fit == "crop" and target[0] == target[1]:
        width, height = (int(target[0] * side / min(original)) for side in original)
    else:
        ratio = (min if fit == "crop" else max)(original[0] / target[0], original[1] / target[1])
        width, height = (max(1, round(side / ratio)) for side in original)
    return width, height


def resized_and_cropped(
    image: Any, resized: Size, size: Size, resample: int, convention: str, fill: tuple[int, ...]
) -> Any:
    """Resize, then keep the centre, as transformers or timm does. `fill` colours any border."""
    if resized[0] * resized[1] > _MOST_RESIZED_PIXELS:  # a thin strip, nearly all cropped away
        fraction = max(size[0] / resized[0], size[1] / resized[1])
        return fitted(image, size, "crop", fraction, resample)
    left, top = (_margin(have - want, convention) for have, want in zip(resized, size, strict=True))
    canvas = pillow().new(image.mode, size, fill)
    canvas.paste(image.resize(resized, resample), (-left, -top))
    return canvas


def _margin(excess: int, convention: str) -> int:
    """The two libraries halve an odd number of pixels differently."""
    if convention == "transformers":
        return excess // 2
    return round(excess / 2) if excess > 0 else int(excess / 2)
