"""The settings that decide what a backbone's files leave open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike


@dataclass(frozen=True, kw_only=True)
class PreprocessOptions:
    """How to feed texts and images to a backbone. Defaults come from the backbone's own files.

    `prefix` goes before every text, and "" turns the backbone's default prompt off.
    `image_size` is one side or (height, width). `image_mean` and `image_std` apply to pixels
    scaled to [0, 1]. `image_fit` is "stretch", "crop" or "pad", and `image_channels` is "rgb",
    "bgr" or "grey".
    """

    tokenizer: str | PathLike[str] | None = None
    max_length: int | None = None
    prefix: str | None = None
    image_size: int | tuple[int, int] | None = None
    image_mean: float | Sequence[float] | None = None
    image_std: float | Sequence[float] | None = None
    image_fit: str | None = None
    image_channels: str | None = None
