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
_HEAD_BYTES = 4096
# A WAV whose first chunk of data is said to be empty, and is followed by no tags.
_UNSTATED_SIZE = re.compile(rb"(?s)\A(RIFF.{4}WAVE(?:(?!data).)*data)\0{4}(?!LIST|id3 |ID3 |\Z)")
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
        with open_file(file) as raw, soundfile.SoundFile(stream := _Stream(raw)) as sound:
            _check_header(sound)
            # Else soundfile seeks after each read, which fails at the end of a FLAC from a pipe.
            sound.seekable = lambda: False
            # An MP3's length is an estimate, unless its first frame has a Xing or Info tag.
            yield sound, sound.format != "MP3" or bool(re.search(b"Xing|Info", stream.head[:64]))
    except OSError as error:
        raise InputError(f"the sound cannot be read ({error.strerror or error})") from None
    except soundfile.SoundFileError:
        raise InputError(
            "the file is damaged, cut short, or not WAV, FLAC, MP3, Ogg (Vorbis, Opus) or AIFF"
        ) from None


class _Stream:
    """A file as libsndfile can read it: without ID3 tags, and with no size of 0 for "unknown".

    It has no name, so that soundfile goes by the contents.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._start = file, 0
        if not (head := file.read(_HEAD_BYTES)):
            raise InputError("the file is empty")
        while head.startswith(b"ID3") or (self._start and head.startswith((b"\0", b"3DI"))):
            if head.startswith(b"ID3"):
                self._start += 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(head[6:10]))
            else:  # a tag's footer, or padding
                self._start += 10 if head[0] else len(head) - len(head.lstrip(b"\0"))
            self.seek(0)
            head = file.read(_HEAD_BYTES)
        self.head = _UNSTATED_SIZE.sub(b"\\1\xff\xff\xff\xff", head)
        self.seek(0)

    def read(self, size: int) -> bytes:
        place, found = self.tell(), self._file.read(size)
        head = self.head[place : place + len(found)]
        return head + found[len(head) :]

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset if whence else offset + self._start, whence) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start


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
        step = tenth * (min(most, sound.frames) // tenth + 1)
        while len(block := sound.read(step, "float32", always_2d=True)):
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
    """float32 samples within ±1: one channel, at `rate`."""
    with _opened(file) as (sound, _):
        if stretch.start:
            sound.seek(stretch.start)
        channels = sound.read(stretch.frames, "float32", always_2d=True)
        if (len(channels), sound.samplerate) != (stretch.frames, stretch.rate):
            raise InputError("the file changed while it was in use")
    mono = _mixed(channels)
    if rate != stretch.rate:
        mono = _library("soxr").resample(mono, stretch.rate, rate)
    return np.resize(mono, stretch.samples(rate))


def _mixed(channels: np.ndarray) -> np.ndarray:
    """The mean of the channels that have sound, or one of them if they have opposite polarity."""
    energies = channels.var(0)
    live = energies >= _QUIET * energies.max()
    mono = channels[:, live].mean(1)
    # Unrelated channels add their energies. These have lost more than half of that.
    if 2 * mono.var() * live.sum() ** 2 < energies[live].sum():
        return channels[:, np.argmax(2 * energies > energies.max())]
    return mono
