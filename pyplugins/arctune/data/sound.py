"""Decoding a sound file to one channel at a model's rate, with libsndfile and libsoxr."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from arctune.data.members import open_file
from arctune.errors import InputError
from arctune.utils.extras import import_extra

RATES = range(1000, 768_001)
USUAL_SECONDS = 30.0
SHORTEST_SECONDS = 0.025  # one frame of the usual features
_MOST_VALUES = 2**27  # decoded at once, over all channels
_LOUDEST = 16.0  # floats may pass full scale, which is 1, but not by this much
_QUIET = 0.01  # of the energy of the loudest stretch, or channel
_OPEN_ENDED = 0x7FFF0000  # from here up, a size is what programs write to a pipe
_STATED_SIZE = re.compile(r"^ ?(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)


class Stretch(NamedTuple):
    """The part of a file that is used, in the file's own frames, and whether there is more."""

    start: int
    frames: int
    rate: int
    is_cut: bool

    def samples(self, rate: int) -> int:
        return round(self.frames * rate / self.rate)


def _library(module: str) -> Any:
    return import_extra(module, "audio", "Reading sound")


@contextmanager
def _opened(file: str) -> Iterator[tuple[Any, bool]]:
    """The decoder, and whether its count of frames is exact."""
    soundfile = _library("soundfile")
    try:
        with open_file(file) as raw:
            counted = _has_frame_count(raw)
            with soundfile.SoundFile(_Nameless(raw)) as sound:
                _check_header(sound)
                yield sound, counted or sound.format != "MP3"
    except OSError as error:
        raise InputError(f"the sound cannot be read ({error.strerror or error})") from None
    except soundfile.SoundFileError:
        raise InputError(
            "the file is damaged, cut short, or not WAV, FLAC, MP3, Ogg (Vorbis, Opus) or AIFF"
        ) from None


class _Nameless:
    """Makes soundfile go by the contents, and not by the suffix."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _has_frame_count(raw: IO[bytes]) -> bool:
    """An MP3's length is an estimate, unless its first frame has a Xing or Info tag."""
    if not (head := raw.read(10)):
        raise InputError("the file is empty")
    tags = sum(byte << 7 * (3 - i) for i, byte in enumerate(head[6:]))
    raw.seek(10 + tags if head.startswith(b"ID3") else 0)
    first = raw.read(64)
    raw.seek(0)
    return b"Xing" in first or b"Info" in first


def _check_header(sound: Any) -> None:
    """libsndfile plays what there is of a file that was cut short, and says so only in its log."""
    log = sound.extra_info
    short = any(int(real) + 1 < int(size) < _OPEN_ENDED for size, real in _STATED_SIZE.findall(log))
    # Some recorders leave out Ogg's mark of the end, but their last page is whole.
    if short or ("lacks an end-of-stream bit" in log and "Junk after the last page" in log):
        raise InputError("the file is cut short")
    if sound.samplerate not in RATES:
        raise InputError(
            f"its rate of {sound.samplerate:,} Hz is outside {RATES[0]:,} to {RATES[-1]:,}"
        )
    if not sound.frames:
        raise InputError("the clip is empty")


def check_sound(file: str, decode: bool) -> None:
    """Check the header, and with `decode` the samples too."""
    if decode:
        survey(file, USUAL_SECONDS)
    else:
        with _opened(file):
            pass


def survey(file: str, seconds: float) -> Stretch:
    """Checks the whole clip, and finds the `seconds` to use: the first, but for a quiet opening."""
    with _opened(file) as (sound, exact):
        rate, tenth = sound.samplerate, sound.samplerate // 10
        most = round(seconds * rate)
        if min(most, sound.frames) * sound.channels > _MOST_VALUES:
            raise InputError(f"the part to use is past the limit of {_MOST_VALUES:,} samples")
        energies, frames, varies = [], 0, False
        while len(block := sound.read(tenth * (most // tenth + 1), "float32", always_2d=True)):
            if not (peak := np.abs(block).max()) <= _LOUDEST:
                raise InputError(f"it has a sample of {peak:g}, and full scale is 1")
            varies |= bool((block != block[0]).any())
            squares = np.square(block - block.mean(0)).sum(1)
            energies.append(np.add.reduceat(squares, np.arange(0, len(block), tenth)))
            frames += len(block)
        if exact and frames < sound.frames < 2**62:
            raise InputError("the file is cut short")
    if frames < SHORTEST_SECONDS * rate:
        raise InputError(
            f"the clip lasts {1000 * frames / rate:.2g} ms, and the least is "
            f"{1000 * SHORTEST_SECONDS:g}"
        )
    if not varies:
        raise InputError("the clip is silent")
    energy = np.concatenate(energies)
    onset = tenth * int(np.argmax(energy >= _QUIET * energy.max()))
    start = 0 if 2 * onset <= most else max(0, min(onset, frames - most))
    return Stretch(start, min(frames, most), rate, frames > most)


def load_sound(file: str, stretch: Stretch, rate: int) -> np.ndarray:
    """float32 samples within ±1: the mean of the channels, at `rate`."""
    with _opened(file) as (sound, _):
        if stretch.start:
            sound.seek(stretch.start)
        channels = sound.read(stretch.frames, "float32", always_2d=True)
        if (len(channels), sound.samplerate) != (stretch.frames, stretch.rate):
            raise InputError("the file changed while it was in use")
    mono, energies = channels.mean(1), np.square(channels).sum(0)
    if np.square(mono).sum() * len(energies) ** 2 < _QUIET * energies.max():  # opposite polarity
        mono = channels[:, np.argmax(2 * energies > energies.max())]
    if rate != stretch.rate:
        mono = _library("soxr").resample(mono, stretch.rate, rate)
    return np.resize(mono, stretch.samples(rate))
