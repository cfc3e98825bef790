"""Trains a speaker model on sound files, then enrols and verifies speakers that it never heard.

FOLDER holds speaker/clip. The last speakers are held out. Each enrols with a few clips, and every
other clip of theirs is then checked against each enrolled voice.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import arctune
from arctune.autodiff import Builder
from arctune.data import Dataset, open_dataset
from arctune.report import Report

BINS, CHANNELS, WIDTH = 80, 96, 96
LAYERS = ((5, 1), (3, 2), (3, 3), (1, 1))  # the taps of each, and their spacing
# The default rate suits pretrained weights, and random ones need a larger one.
FROM_SCRATCH = {"tune": "all", "optimiser": "adamw", "backbone_rate": 2e-3, "validation": 0.1}


class Claims(NamedTuple):
    """The shares of true and of false claims that the enrolled model accepts."""

    true_accepted: float
    false_accepted: float


def small_tdnn(seed: int, channels: int = CHANNELS) -> onnx.ModelProto:
    """An untrained x-vector network with WeSpeaker's interface: `feats` in, `embs` out."""
    b, random = Builder(), np.random.default_rng(seed)

    def weight(name: str, inputs: int, *shape: int) -> str:
        return b.initializer(name, random.normal(0, math.sqrt(2 / inputs), shape).astype("f"))

    x = b.op("Transpose", b.input("feats", np.float32, ["B", "T", BINS]), perm=[0, 2, 1])
    inputs = BINS
    for layer, (taps, spacing) in enumerate(LAYERS):
        kernel = weight(f"layer{layer}.weight", inputs * taps, channels, inputs, taps)
        bias = b.initializer(f"layer{layer}.bias", np.zeros(channels, np.float32))
        pads = [taps // 2 * spacing] * 2
        x = b.op("Relu", b.op("Conv", x, kernel, bias, dilations=[spacing], pads=pads))
        inputs = channels
    mean = b.op("ReduceMean", x, [2])
    centred = b.op("Sub", x, mean)
    variance = b.op("ReduceMean", b.op("Mul", centred, centred), [2])
    deviation = b.op("Sqrt", b.op("Add", variance, 1e-5))
    x = b.op("Flatten", b.op("Concat", mean, deviation, axis=1))
    model = b.to_model(
        [b.op("MatMul", x, weight("last", 2 * inputs, 2 * inputs, WIDTH), out="embs")]
    )
    onnx.helper.set_model_props(model, {"framework": "wespeaker", "sample_rate": "16000"})
    return model


def split_speakers(data: Dataset, held_out: float = 1 / 3) -> tuple[Dataset, Dataset]:
    """The clips of the first speakers, and those of the last, of whom there are two or more."""
    assert data.labels is not None
    if (count := len(data.classes)) < 4:
        raise arctune.InputError(f"The recipe needs four speakers, and {data.source} has {count}.")
    is_new = data.labels >= count - max(2, round(held_out * count))
    return data.subset(np.flatnonzero(~is_new)), data.subset(np.flatnonzero(is_new))


def train(
    known: Dataset, new: Dataset, out: Path, backbone: str | None, seed: int, **settings: Any
) -> Report:
    """Without a `backbone`, all weights of the small network train."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(small_tdnn(seed), own := Path(folder, "tdnn.onnx"))
        settings = settings if backbone else FROM_SCRATCH | settings
        return arctune.finetune(
            known, out, backbone=backbone or own, eval=new, seed=seed, **settings
        )


def enrol_and_verify(path: Path, new: Dataset, clips: int, seed: int) -> Claims:
    """Adds the `new` speakers to the model. A claim holds if the model names that speaker."""
    assert new.labels is not None
    speakers, random = np.unique(new.labels), np.random.default_rng(seed)
    own = [random.permutation(np.flatnonzero(new.labels == speaker)) for speaker in speakers]
    if min(map(len, own)) <= clips:
        raise arctune.InputError(f"Each new speaker needs more than {clips} clips; see --clips.")
    enrolling = new.subset(np.concatenate([rows[:clips] for rows in own]))
    trials = np.concatenate([rows[clips:] for rows in own])
    model = arctune.Classifier(path).enroll(enrolling, out=path)
    named = np.array([found.label or "" for found in model.stream(new.subset(trials))])
    accepted = named[:, None] == [new.classes[speaker] for speaker in speakers]
    is_true = new.labels[trials, None] == speakers
    return Claims(float(accepted[is_true].mean()), float(accepted[~is_true].mean()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--backbone", help="a pretrained model, in the place of the small network")
    parser.add_argument("--clips", type=int, default=5, help="that enrol a speaker")
    parser.add_argument("--out", type=Path, default=Path("speakers.onnx"))
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        known, new = split_speakers(open_dataset(args.folder, kind="audio"))
        print(train(known, new, args.out, args.backbone, args.seed, device=args.device).to_text())
        claims = enrol_and_verify(args.out, new, args.clips, args.seed)
    except arctune.ArctuneError as error:
        raise SystemExit(str(error)) from None
    print(
        f"Enrolled from {args.clips} clips each, the new speakers pass {claims.true_accepted:.1%} "
        f"of their own claims, and {claims.false_accepted:.1%} of the claims to be another."
    )
