"""Made-up voices, and small backbones with the interfaces of real sound models."""

import numpy as np
import onnx
import pytest

from arctune.autodiff import Builder
from arctune.data.modalities.audio_features import CONVENTIONS, FrontEnd
from arctune.runtime import create_session

soundfile = pytest.importorskip("soundfile", reason="needs the audio extra")
pytest.importorskip("soxr", reason="needs the audio extra")

RATE = 16000


def voice(speaker, seconds=0.3, seed=0, rate=RATE):
    """Tones below 3.5 kHz that swell and fade. The speaker is their band."""
    random, time = np.random.default_rng([speaker, seed]), np.arange(int(seconds * rate)) / rate
    tones = 200 + 650 * speaker + np.arange(0, 500, 200)[:, None] + random.uniform(0, 5)
    wave = np.sin(2 * np.pi * tones * time + random.uniform(0, 7, tones.shape)).mean(0)
    return (wave * np.sin(time * random.uniform(25, 35)) ** 4 * 0.2).astype(np.float32)


def noisy_voice(*arguments, **more):
    wave = voice(*arguments, **more)
    return wave + np.random.default_rng(len(wave)).normal(0, 0.01, len(wave)).astype(np.float32)


def features(convention, wave, rate=RATE, **more):
    sizes = {"bins": 80, "frame": rate // 40, "hop": rate // 100}
    front, b = FrontEnd(rate=rate, **CONVENTIONS[convention] | sizes | more), Builder()
    model = b.to_model([front.add(b, b.input("x", np.float32, ["batch", "samples"]))])
    # A louder row beside it must change nothing.
    return create_session(model).run(None, {"x": np.stack([wave, wave[::-1] * 9])})[0][0]


def speakers(folder, each=6, which=range(3), seed=0):
    """Class folders of clips that all differ in length."""
    for speaker in which:
        (folder / f"s{speaker}").mkdir(parents=True)
        for take in range(each):
            wave = noisy_voice(speaker, 0.2 + 0.017 * take + 0.003 * speaker, seed * 1000 + take)
            soundfile.write(folder / f"s{speaker}" / f"{take}.wav", wave, RATE)
    return folder


def backbone(path, name="feats", shape=("B", "T", 80), output="embs", more=(), **metadata):
    """Unpadded convolutions, the first into bands, and a mean. `more` names a length or a mask."""
    b, random = Builder(), np.random.default_rng(0)
    x, last = b.input(name, np.float32, shape), len(shape) == 3 and shape[2] == 80
    x = b.op("Transpose", x, perm=[0, 2, 1]) if last else x
    x, stride = (b.op("Unsqueeze", x, [1]), 160) if len(shape) == 2 else (x, 1)
    bands = np.sin(np.outer(np.arange(1, 17), np.arange(400)) * 0.085)[:, None] * np.hamming(400)
    bands = bands if stride > 1 else np.eye(16).repeat(5, 1)[..., None].repeat(3, 2)
    mix = np.eye(16)[..., None] + random.normal(0, 0.05, (16, 16, 3))
    for layer, kernel in enumerate([bands / 10, mix]):
        weight = b.initializer(f"conv{layer}", kernel.astype(np.float32))
        x = b.op("Relu", b.op("Conv", x, weight, strides=[1 if layer else stride]))
    x = b.op("ReduceMean", x, [2], keepdims=0)
    for other in more:  # the result is spoilt unless it tells the true count of frames
        count = b.input(other, np.int64, shape[:1] if other == "length" else shape[:2])
        count = (
            b.op("Unsqueeze", count, [1]) if other == "length" else b.op("ReduceSum", count, [1])
        )
        axis = 1 if last or len(shape) == 2 else 2
        wrong = b.op("Sub", count, b.op("Shape", name, start=axis, end=axis + 1))
        x = b.op("Add", x, b.cast(wrong, np.float32))
    if shape[0] == 1:
        x = b.op("Reshape", x, [1, 16])
    model = b.to_model([b.op("Identity", x, out=output)])
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path
