"""Random crops and noise for training clips."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from arctune.data.augmenter import Augmenter
from arctune.data.dataset import Dataset
from arctune.data.modalities.audio_features import WAVEFORM
from arctune.data.windows import fitted
from arctune.graph.builder import Builder
from arctune.graph.symbolic import Dim

_RETENTION = 0.9  # the least share of their likeness to their class that varied clips keep
_MILD_SHARE = 0.9
_DECIBELS, _MILDER_BY = 20, 20  # the range of the noise; the step to a fainter one


class Clips(Protocol):
    """What is needed of an `AudioPreprocessor`."""

    rate: int
    samples: int | None

    def clips(self, data: Dataset, rows: np.ndarray) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class AudioAugmenter(Augmenter):
    """Every row becomes `window` samples. The host does the work, which is one pass over them.

    Attributes:
        share: The least of a clip, or of the window if that is shorter, that a crop keeps.
        noise: The chance of noise, between white and brown.
        decibels: The least by which the sound exceeds the noise.
    """

    draws = 6

    audio: Clips
    window: int
    share: float = 0.6
    noise: float = 0.5
    decibels: float = 10.0

    def add_to(self, b: Builder, batch: Dim, takes_bytes: bool) -> None:
        b.input(WAVEFORM, np.float32, [batch, self.window])

    def feeds(self, data: Dataset, rows: np.ndarray, draws: np.ndarray) -> dict[str, np.ndarray]:
        return {WAVEFORM: np.stack(list(map(self._varied, self.audio.clips(data, rows), draws)))}

    def at_length(self, length: int) -> AudioAugmenter:
        return replace(self, window=length)

    def made_safe(self, retention: Callable[[Augmenter], float]) -> AudioAugmenter:
        """Each change is measured against the plain window, which itself repeats and cuts clips."""
        least, safe = _RETENTION * retention(replace(self, share=1, noise=0)), self
        if retention(replace(self, noise=0)) < least:
            safe = replace(safe, share=_MILD_SHARE)
        if retention(replace(self, share=1, noise=1)) < least:
            safe = replace(safe, decibels=self.decibels + _MILDER_BY)
        return safe

    def describe(self) -> str:
        return (
            f"Training clips were varied: crops of {self.share:.0%} to 100% of up to "
            f"{self.window / self.audio.rate:.2g} s, and in {self.noise:.0%} of them noise "
            f"{self.decibels:g} to {self.decibels + _DECIBELS:g} dB below the sound (--no-augment)."
        )

    def _varied(self, clip: np.ndarray, draws: np.ndarray) -> np.ndarray:
        size, place, noisy, level, colour, seed = draws
        length = int(min(len(clip), self.window) * (self.share + (1 - self.share) * size))
        start = int(place * (len(clip) - length + 1))
        crop = clip[start : start + length]
        if noisy < self.noise:
            noise = _noise(length, 2 * colour, np.random.default_rng(int(seed * 2**53)))
            gain = crop.std() * 10 ** (-(self.decibels + _DECIBELS * level) / 20)
            crop = crop + (gain * noise).astype(np.float32)
        return fitted(crop, self.window, zeros=self.audio.samples is not None)


def _noise(length: int, slope: float, random: np.random.Generator) -> np.ndarray:
    """Of deviation 1. Its power falls as frequency ** -slope, above a hundredth of the band."""
    size = 1 << length.bit_length()
    spectrum = np.fft.rfft(random.standard_normal(size))
    spectrum *= np.linspace(0, 1, len(spectrum)).clip(0.01) ** (-slope / 2)
    noise = np.fft.irfft(spectrum)[:length]
    return noise / noise.std()
