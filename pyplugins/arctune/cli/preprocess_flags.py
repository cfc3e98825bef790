"""The flags that say how texts, images and sound are fed to a backbone."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arctune.data import PreprocessOptions


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("expected numbers, as in 0.5 or 0.48,0.46,0.41") from None


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError("expected one side or HEIGHTxWIDTH, as in 112 or 256x128")
    return int(sides[0]), int(sides[-1])


def add_preprocess_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "texts, images and sound (the backbone's own if left out)"
    ).add_argument
    add("--tokenizer", metavar="FILE", help="tokenizer.json, its folder, or a Hugging Face id")
    add("--max-length", type=int, metavar="N", help="tokens kept of each text")
    add("--prefix", metavar="TEXT", help="put before every text, such as 'query: '")
    add("--image-size", type=_size, metavar="HxW", help="such as 112 or 256x128")
    add("--image-mean", type=_numbers, metavar="M[,M,M]", help="of pixels scaled to [0, 1]")
    add("--image-std", type=_numbers, metavar="S[,S,S]", help="of pixels scaled to [0, 1]")
    add("--image-fit", choices=["stretch", "crop", "pad"], help="for another aspect ratio")
    add("--image-channels", choices=["rgb", "bgr", "grey"], help="the order of the channels")
    add(
        "--audio-features",
        choices=["waveform", "wav2vec2", "kaldi", "wespeaker", "3d-speaker", "nemo", "whisper"],
        help="what the backbone takes of a sound",
    )
    add("--audio-rate", type=int, metavar="HZ", help="samples a second that the backbone takes")
    add("--audio-seconds", type=float, metavar="S", help="the most used of a clip (default: 30)")


def preprocess_options(args: argparse.Namespace) -> PreprocessOptions:
    from arctune.data import PreprocessOptions

    names = [field.name for field in fields(PreprocessOptions)]
    return PreprocessOptions(**{name: getattr(args, name) for name in names})
