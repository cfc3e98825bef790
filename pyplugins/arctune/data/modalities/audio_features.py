"""The features that sound models take, computed from the waveform in standard ONNX ops.

All that precedes the power spectrum is linear in a frame, so it is one convolution. Unlike STFT,
every runtime has that op.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from arctune.data.model_inputs import ModelInput, is_companion, model_inputs
from arctune.data.sound import RATES
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.edits import rename, with_weights
from arctune.graph.nodes import FIXED, attribute
from arctune.graph.shape_inference import sizes_of

WAVEFORM = "waveform"
_ALIAS = "backbone.waveform"  # for a value of the backbone's own that has our input's name
_PREEMPHASIS = 0.97
_KALDI_LOWEST_HZ = 20.0
_MOST_FRAME, _MOST_BINS = 4096, 512
_WINDOWS = {
    "hann": np.hanning,
    "hamming": np.hamming,
    "povey": lambda size: np.hanning(size) ** 0.85,
    "periodic hann": lambda size: np.hanning(size + 1)[:-1],
}

# What each name of --audio-features stands for.
CONVENTIONS: dict[str, dict[str, Any]] = {
    "waveform": {"features": "waveform"},
    "wav2vec2": {"features": "waveform", "normalise": "standard"},
    "kaldi": {"features": "kaldi", "scale": 32768.0, "window": "povey"},
    "wespeaker": {"features": "kaldi", "scale": 32768.0, "window": "hamming", "normalise": "mean"},
    "3d-speaker": {"features": "kaldi", "window": "povey", "normalise": "mean"},
    "nemo": {"features": "nemo", "window": "hann", "normalise": "standard"},
    "whisper": {"features": "whisper", "window": "periodic hann"},
}


@dataclass(kw_only=True)
class FrontEnd:
    """From samples within ±1 to a backbone's inputs.

    Attributes:
        features: "waveform", or the log mel energies of "kaldi", "nemo" or "whisper".
        scale: Multiplies the samples.
        normalise: Over time and for each bin: "none", the "mean" removed, or also the deviation
            ("standard").
        frame, hop: In samples.
        samples: The one length that the backbone takes, if any. Clips are cut, or end in zeros.
    """

    features: str
    rate: int
    scale: float = 1.0
    normalise: str = "none"
    bins: int | None = None
    frame: int | None = None
    hop: int | None = None
    window: str | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        if self.rate not in RATES:
            raise InputError(f"--audio-rate must be from {RATES[0]:,} to {RATES[-1]:,}")
        framed = (
            self.window in _WINDOWS
            and 0 < (self.hop or 0) <= (self.frame or 0) <= _MOST_FRAME
            and 0 < (self.bins or 0) <= _MOST_BINS
        )
        known = framed if self.features in ("kaldi", "nemo", "whisper") else False
        if not (known or self.features == "waveform") or self.normalise not in _NORMALISATIONS:
            raise InputError(f"arctune cannot compute these features of sound: {self.summary()}")

    def summary(self) -> str:
        parts = [_FEATURES.get(self.features, self.features)]
        if self.features != "waveform":
            frame, hop = (1000 * (size or 0) / self.rate for size in (self.frame, self.hop))
            parts += [f"{self.bins} bins", f"{frame:.3g} ms every {hop:.3g}"]
            parts += [f"{self.window} window"]
        parts += [f"samples times {self.scale:g}"] * (self.scale != 1)
        return ", ".join(
            filter(None, [*parts, _NORMALISATIONS.get(self.normalise, self.normalise)])
        )

    def samples_for(self, frames: int) -> int:
        """A length that gives this many frames."""
        hop, frame = self.hop or 1, self.frame or 1
        less = {"kaldi": hop - frame, "nemo": hop}.get(self.features, 0)
        return frames * hop - less

    def add(self, b: Builder, x: str) -> str:
        """[batch, samples] -> [batch, bins, frames]. The waveform itself has one bin."""
        if self.samples:
            x = b.op("Slice", b.op("Pad", x, [0, 0, 0, self.samples]), [0], [self.samples], [1])
            x = b.op("Reshape", x, [0, self.samples])
        x = b.op("Unsqueeze", x if self.scale == 1 else b.op("Mul", x, self.scale), [1])
        if self.features != "waveform":
            x = {"kaldi": self._kaldi, "nemo": self._nemo, "whisper": self._whisper}[self.features](
                b, x
            )
        if self.normalise == "none":
            return x
        x = b.op("Sub", x, b.op("ReduceMean", x, [2]))
        if self.normalise == "mean":
            return x
        squares, count = b.op("ReduceSumSquare", x, [2]), b.op("Shape", x, start=2)
        count = b.cast(count, np.float32)
        if self.features == "waveform":  # as transformers has it
            return b.op("Div", x, b.op("Sqrt", b.op("Add", b.op("Div", squares, count), 1e-7)))
        variance = b.op("Div", squares, b.op("Max", b.op("Sub", count, 1.0), 1.0))
        return b.op("Div", x, b.op("Add", b.op("Sqrt", variance), 1e-5))

    def _kaldi(self, b: Builder, x: str) -> str:
        """Each whole frame loses its mean, and is then pre-emphasised and windowed."""
        size = _power_of_two(self.frame or 0)
        basis = self._basis(size)
        emphasised = basis - _PREEMPHASIS * np.pad(basis[:, 1:], [(0, 0), (0, 1)])
        emphasised[:, 0] -= _PREEMPHASIS * basis[:, 0]  # the first sample is its own predecessor
        emphasised -= emphasised.mean(1, keepdims=True)
        mels = np.log1p(np.fft.rfftfreq(size, 1 / self.rate) / 700)
        edges = np.linspace(np.log1p(_KALDI_LOWEST_HZ / 700), mels[-1], (self.bins or 0) + 2)
        x = self._energies(b, x, emphasised, _triangles(mels, edges))
        return b.op("Log", b.op("Max", x, float(np.finfo(np.float32).eps)))

    def _nemo(self, b: Builder, x: str) -> str:
        """The whole clip is pre-emphasised, and frames are centred."""
        frame, size = self.frame or 0, _power_of_two(self.frame or 0)
        taps = np.array([[[-_PREEMPHASIS, 1]]], np.float32)
        x = b.op("Conv", x, taps, pads=[1, 0], kernel_shape=[2])
        before = size // 2 - (size - frame) // 2
        x = b.op("Pad", x, [0, 0, before, 0, 0, frame - before], mode="reflect")
        x = self._energies(b, x, self._basis(size), self._slaney(size))
        return b.op("Log", b.op("Add", x, 2.0**-24))

    def _whisper(self, b: Builder, x: str) -> str:
        """Frames are centred, the last is dropped, and the range is 80 dB."""
        size, half = self.frame or 0, (self.frame or 0) // 2
        x = b.op("Pad", x, [0, 0, half, 0, 0, max(0, half - (self.hop or 0))], mode="reflect")
        x = self._energies(b, x, self._basis(size), self._slaney(size))
        x = b.op("Mul", b.op("Log", b.op("Max", x, 1e-10)), 1 / float(np.log(10)))
        x = b.op("Max", x, b.op("Sub", b.op("ReduceMax", x, [1, 2]), 8.0))
        return b.op("Mul", b.op("Add", x, 4.0), 0.25)

    def _basis(self, size: int) -> np.ndarray:
        """[cosines then sines, frame]: the windowed Fourier transform of `size` points."""
        angles = np.outer(np.arange(size // 2 + 1), np.arange(self.frame or 0)) * (2 * np.pi / size)
        return np.vstack([np.cos(angles), np.sin(angles)]) * _WINDOWS[self.window or ""](self.frame)

    def _slaney(self, size: int) -> np.ndarray:
        """librosa's filters: of equal area, evenly spaced to 1 kHz (mel 15), and then in ratio."""
        step, top = np.log(6.4) / 27, self.rate / 2
        highest = 15 + np.log(top / 1000) / step if top > 1000 else top * 0.015
        mels = np.linspace(0, highest, (self.bins or 0) + 2)
        edges = np.where(mels > 15, 1000 * np.exp(step * (mels - 15)), mels / 0.015)
        triangles = _triangles(np.fft.rfftfreq(size, 1 / self.rate), edges)
        return triangles * (2 / (edges[2:] - edges[:-2]))[:, None]

    def _energies(self, b: Builder, x: str, basis: np.ndarray, filters: np.ndarray) -> str:
        taps = basis[:, None].astype(np.float32)
        x = b.op("Conv", x, taps, strides=[self.hop], kernel_shape=[self.frame])
        both = np.tile(filters, 2)[..., None].astype(np.float32)  # adds the two squares as well
        return b.op("Conv", b.op("Mul", x, x), both, kernel_shape=[1])


_FEATURES = {
    "waveform": "the waveform",
    "kaldi": "Kaldi's filter banks",
    "nemo": "NeMo's log mels",
    "whisper": "Whisper's log mels",
}
_NORMALISATIONS = {"none": "", "mean": "minus the mean", "standard": "mean 0 and deviation 1"}


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _triangles(places: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """[filters, places]. Filter i rises from edge i to edge i + 1, and falls to the next."""
    return np.array([np.interp(places, edges[i : i + 3], [0, 1, 0]) for i in range(len(edges) - 2)])


def sound_input(model: onnx.ModelProto) -> ModelInput:
    """The input that is not a mask or a count of frames."""
    inputs = model_inputs(model)
    main = [value for value in inputs if not is_companion(value)]
    if len(main) != 1 or main[0].dtype.kind != "f" or len(main[0].shape or ()) not in (2, 3):
        found = ", ".join(
            f"{v.name!r} ({v.dtype} {[size or 'any' for size in v.shape or ()]})" for v in inputs
        )
        raise InputError(
            "the data holds audio, which fills one floating-point input of two or three axes, "
            f"but the model has {found}"
        )
    return main[0]


def bins_axis(value: ModelInput, features: str) -> int:
    """Of an input with three axes: the fixed one if the other is open, else the usual one."""
    _, first, second = value.shape or ()
    if features == "waveform":
        return 1 if first == 1 or second is None else 2
    if (first is None) != (second is None):
        return 1 if first else 2
    return 2 if features == "kaldi" else 1


def with_front_end(model: onnx.ModelProto, front: FrontEnd) -> onnx.ModelProto:
    """A copy of a normalized `model` whose one input is WAVEFORM, float32 [batch, samples].

    Rows have no padding, so a mask is all ones and each length is the whole.
    """
    result = with_weights(model, {})
    rename(result.graph, {WAVEFORM: _ALIAS})
    main, own, b = sound_input(result), model_inputs(result), Builder()
    b.reserve(value.name for value in own)
    stated = next(value for value in result.graph.input if value.name == main.name)
    batch = (sizes_of(stated.type) or [None])[0] or "batch"
    features = front.add(b, b.input(WAVEFORM, np.float32, [batch, "samples"]))
    rows, frames = b.op("Shape", features, end=1), b.op("Shape", features, start=2)
    for value in own:
        rank = len(value.shape or ())
        if value.name != main.name:
            ones = b.op("Concat", rows, *[[1]] * (rank - 2), frames, axis=0)
            x = b.op("Expand", frames, rows) if rank == 1 else b.op("Expand", [1], ones)
        elif rank == 2:
            x = b.op("Squeeze", features, [1])
        elif bins_axis(main, front.features) == 2:
            x = b.op("Transpose", features, perm=[0, 2, 1])
        else:
            x = features
        b.op("Identity", b.cast(x, value.dtype), out=value.name)

    names = [value.name for value in own]
    added = b.to_model(names, fold=False).graph
    made = [*(t.name for t in added.initializer), *(n for node in added.node for n in node.output)]
    rename(added, {name: FIXED + name for name in made if name not in names})
    for position, node in enumerate(added.node):
        result.graph.node.insert(position, node)
    result.graph.initializer.extend(added.initializer)
    del result.graph.input[:]
    result.graph.input.extend(added.input)
    return result


def without_front_end(
    model: onnx.ModelProto, front: FrontEnd, inputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """Undoes `with_front_end`, given the backbone's own `inputs`."""
    result = with_weights(model, {})
    graph, own = result.graph, {_ALIAS if v.name == WAVEFORM else v.name for v in inputs}

    def is_added(name: str) -> bool:
        return name.startswith(FIXED) or name in own

    for index in reversed(range(len(graph.node))):
        if is_added(graph.node[index].output[0]):
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if is_added(graph.initializer[index].name):
            del graph.initializer[index]
    del graph.input[:]
    graph.input.extend(inputs)
    # Later rewrites may have taken the batch size or the count of frames from the front end.
    main = sound_input(result)
    frames = 1 if len(main.shape or ()) == 2 else 3 - bins_axis(main, front.features)
    for node in graph.node:
        if node.op_type == "Shape" and (node.input[0].startswith(FIXED) or WAVEFORM in node.input):
            axis = frames if attribute(node, "start") else 0
            sizes: dict[str, Any] = {"start": axis, "end": axis + 1}
            node.CopyFrom(onnx.helper.make_node("Shape", [main.name], node.output, **sizes))
    rename(graph, {_ALIAS: WAVEFORM})
    return result
