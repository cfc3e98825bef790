"""The settings that decide what a data file, or a backbone's files, leave open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a data file. Whatever is left at its default is found from the file.

    A column is given by its name, in any case, or by its position from 1. In an `.npz` file the
    columns are the arrays.
    """

    input_column: str | None = None
    label_column: str | None = None
    ignore_columns: Sequence[str] = ()
    labels_file: str | PathLike[str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    keep_columns: Sequence[str] = ()
    whole_labels: bool = False
    sheet: str | None = None
    split: str | None = None


@dataclass(frozen=True, kw_only=True)
class PreprocessOptions:
    """How to feed texts, images and sound to a backbone. Defaults come from its own files.

    `prefix` goes before every text, and "" turns the backbone's default prompt off.
    `image_size` is one side or (height, width). `image_mean` and `image_std` apply to pixels
    scaled to [0, 1]. `image_fit` is "stretch", "crop" or "pad", and `image_channels` is "rgb",
    "bgr" or "grey". `audio_features` names what the backbone takes of a sound, `audio_rate` is its
    samples a second, and `audio_seconds` the most that is used of a clip.
    """

    tokenizer: str | PathLike[str] | None = None
    max_length: int | None = None
    prefix: str | None = None
    image_size: int | tuple[int, int] | None = None
    image_mean: float | Sequence[float] | None = None
    image_std: float | Sequence[float] | None = None
    image_fit: str | None = None
    image_channels: str | None = None
    audio_features: str | None = None
    audio_rate: int | None = None
    audio_seconds: float | None = None
