"""Small files to stand for those that examples name."""

import csv
from pathlib import Path

import numpy as np
import onnx

import arctune
from support import training
from support.backends import parse_model

INTENTS = ("card_arrival", "extra_charge", "old_intent")


def texts(name, rows=30, classes=INTENTS, header=("text", "intent")):
    sentences, labels = training.sentences(rows)
    with Path(name).open("w", newline="") as file:
        named = (classes[label % len(classes)] for label in labels)
        csv.writer(file).writerows([header, *zip(sentences, named, strict=True)])


def vectors(name):
    x, y = training.blobs(40)
    np.savez(name, x=x, y=y)


def arrays():
    """The variables of a training and a test set."""
    names = ("x", "y", "x_test", "y_test")
    return dict(zip(names, (*training.blobs(40), *training.blobs(20, seed=1)), strict=True))


def images(folder):
    from PIL import Image

    for number, (x, label) in enumerate(zip(*training.stripes(12), strict=True)):
        path = Path(folder, f"person {label}", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((x.transpose(1, 2, 0) * 50 + 128).clip(0, 255).astype("B")).save(path)


def image_backbone(name):
    onnx.save(training.cnn(), name)


def text_backbone(folder):
    """A folder is found before a Hugging Face id of the same name."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return training.transformer(Path(folder))


def text_classifier(name):
    texts(".train.csv")
    arctune.finetune(".train.csv", name, backbone=text_backbone(".backbone"), epochs=1)


def op_model(name):
    text = "g (float[batch, 8] x) => (float[batch, 8] scores) {scores = ai.arctune.Softmax(x)}"
    onnx.save(parse_model(text), name)
