"""Runs the C learner, through tests/native/drive_learner.cc.

$ARCTUNE_LEARNER is a command to run in that program's place, such as a sanitized or emulated one,
and $ARCTUNE_LEARNER_RUNTIME the libonnxruntime.so for it.
"""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper

from arctune.device import files
from arctune.inference import Prediction
from support import REPOSITORY

BUILD = Path(os.environ.get("ARCTUNE_NATIVE_BUILD", REPOSITORY / "build/native"))
PROGRAM = BUILD / "tests/native/drive_learner"
COMMAND = shlex.split(os.environ.get("ARCTUNE_LEARNER", "")) or [PROGRAM]
RUNTIME = os.environ.get("ARCTUNE_LEARNER_RUNTIME") or next(
    Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
)


def command(folder, state, *words, device="cpu", stock=0):
    """An array or a dict among `words` becomes the inputs, and a list the labels."""
    line = [*COMMAND, RUNTIME, folder, state, device, stock]
    for word in words:
        if not isinstance(word, np.ndarray | dict):
            line.append(",".join(word) if isinstance(word, list) else word)
            continue
        line.append("clear")
        for name, value in (word if isinstance(word, dict) else {"": word}).items():
            value.tofile(file := state.with_name(f"{len(line)}.input"))
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            line += ["input", name, kind, ",".join(map(str, value.shape)), file]
    return list(map(str, line))


def drive(*arguments, **options):
    done = subprocess.run(command(*arguments, **options), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace").splitlines()


def values(lines, kind):
    return [line.split(",")[1:] for line in lines if line.startswith(f"{kind},")]


def predictions(lines):
    return [
        Prediction(tuple(row[1::2]), tuple(map(float, row[2::2])), row[0] == "1", None)
        for row in values(lines, "row")
    ]


def stored(path):
    return files.decode_state(path.read_bytes(), path)[1]
