"""Checkpoints, trained models and backbones with their settings, damaged in one place."""

import contextlib
import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from arctune import cli
from arctune.train.checkpoint import Checkpoint
from manual.stand_ins import common
from robustness.properties import altered, altered_json, damaged, pick, write
from support import REPOSITORY

_RUN = "--epochs 4 --width 4 --validation 0.25 --scale 16 --margin 0.2 --learning-rate 0.1"
_RUN += " --projection-rate 0.03 --train data.npz --out out.onnx --checkpoint saved --resume"
# The stored checkpoints, with the rows, classes and flags of their runs.
_FIXTURES = {
    1: ("train", 40, 3, "--batch-size 8 --refit --backbone-rate 5e-4"),
    2: ("sharding", 60, 6, "--batch-size 10 --no-refit"),
}


def command(line):
    """The message of a command that fails, else None. A traceback passes through."""
    errors = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        status = cli.main(line.split())
    assert status in (0, 1), line
    return errors.getvalue() if status else None


def _other_tensors(rng, tensors):
    tensors, name = dict(tensors), pick(rng, sorted(tensors))
    x = tensors.pop(name)
    wrong = [x.astype("f8"), x.astype("i4"), x[None], np.atleast_1d(x)[:-1], np.zeros((), "f")]
    return tensors | pick(rng, [{}, {name: x, "extra": x}, *({name: other} for other in wrong)])


def _malformed(rng, path):
    """Writes the checkpoint again with a right checksum, as another program might."""
    saved = Checkpoint.load(path)
    field = pick(rng, ["tensors", "tensors", "progress", "progress", "identity", "parts"])
    change = _other_tensors if field == "tensors" else altered
    replace(saved, **{field: change(rng, getattr(saved, field))}).save(path)


def damaged_checkpoints(version):
    """Damaged bytes are refused, or make no difference to the model."""
    folder, rows, classes, flags = _FIXTURES[version]
    fixture = REPOSITORY / "tests" / folder / f"checkpoint_format_{version}.safetensors"
    numbers = np.arange(rows)
    x = np.stack([numbers % classes, numbers % 5, numbers % 7], axis=1).astype("f")
    np.savez("data.npz", x=x, y=numbers % classes)

    def restored():
        if version == 2:
            shutil.copytree(f"{fixture}.parts", "saved.parts", dirs_exist_ok=True)
        return [Path(shutil.copy(fixture, "saved"))] * 2 + sorted(Path().glob("saved.parts/*/*"))

    restored()
    assert command(f"finetune {_RUN} {flags}") is None
    expected = Path("out.onnx").read_bytes()

    def check(rng):
        path, whole = pick(rng, restored()), rng.random() < 0.6
        if whole:
            _malformed(rng, path)
        else:
            write(path, damaged(rng, path.read_bytes()))
        before = path.read_bytes()
        write("out.onnx", b"old")
        if message := command(f"finetune {_RUN} {flags}"):
            assert "saved" in message and "checkpoint" in message, message
            assert Path("out.onnx").read_bytes() == b"old" and path.read_bytes() == before
            return "refused"
        assert whole or Path("out.onnx").read_bytes() == expected
        return "resumed"

    return check


def _write_data_and_backbones():
    """Returns, for each kind of input, its data and its backbone."""
    common.vectors("vectors.npz")
    common.texts("texts.csv")
    common.images("photos")
    common.text_backbone("words")
    Path("pictures").mkdir()
    common.image_backbone("pictures/model.onnx")
    return {"vectors.npz": None, "texts.csv": "words", "photos": "pictures"}


def damaged_classifiers():
    models = {}
    for data, backbone in _write_data_and_backbones().items():
        flag = f"--backbone {backbone}" if backbone else ""
        assert not command(
            f"finetune --train {data} {flag} --out m.onnx --epochs 1 --validation .3"
        )
        models[data] = Path("m.onnx").read_bytes()

    def check(rng):
        data = pick(rng, models)
        if rng.random() < 0.5:
            model = onnx.load_from_string(models[data])
            entry = pick(rng, [*model.metadata_props, model.metadata_props[0]])
            entry.value = altered_json(rng, entry.value)
            onnx.save(model, "m.onnx")
        else:
            write("m.onnx", damaged(rng, models[data]))
        uses = [f"predict m.onnx {data}", f"evaluate m.onnx {data}"]
        message = command(pick(rng, [*uses, "threshold m.onnx --set 0.5 --out new.onnx"]))
        assert not message or re.search(r"m\.onnx|model| node ", message), message
        return "refused" if message else "ran"

    return check


def damaged_backbones():
    backbones = {data: folder for data, folder in _write_data_and_backbones().items() if folder}
    settings = {
        "words/tokenizer_config.json": {"model_max_length": 9, "pad_token": {"content": "[PAD]"}},
        "words/config.json": {"max_position_embeddings": 12},
        "pictures/config.json": {
            "pretrained_cfg": {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3}
            | {"crop_pct": 0.9, "interpolation": "bicubic"}
        },
        "pictures/preprocessor_config.json": {"size": {"shortest_edge": 9}, "crop_size": 8}
        | {"image_mean": [0.5] * 3, "image_std": 0.5, "rescale_factor": 0.004, "resample": 3},
    }
    files = {name: json.dumps(value).encode() for name, value in settings.items()}
    files |= {str(path): path.read_bytes() for path in sorted(Path().glob("[wp]*/*.*"))}

    def check(rng):
        data, folder = pick(rng, backbones.items())
        path = Path(name := pick(rng, [name for name in files if name.startswith(folder)]))
        in_value = name.endswith("json") and rng.random() < 0.8
        bad = altered_json(rng, files[name]).encode() if in_value else damaged(rng, files[name])
        write(path, bad)
        flags = f"--train {data} --backbone {folder} --tune {pick(rng, ['head', 'last'])}"
        uses = [f"finetune {flags} --out out.onnx --epochs 1"] * 3 + [f"inspect {folder}"]
        try:
            return "refused" if command(pick(rng, uses)) else "ran"
        finally:
            path.unlink() if name in settings else write(path, files[name])

    return check
