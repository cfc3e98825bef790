"""Runs Paddle and paddle2onnx in a process of their own.

paddle2onnx aborts the process on an op that it does not know, and pins an older onnx than arctune
needs, so it often lives in another environment.
"""

import json
import re
import shutil
import subprocess
from os import PathLike
from pathlib import Path
from typing import Any

import onnx

from arctune.errors import InputError, SetupError
from arctune.graph import storage
from arctune.importers.paddle import pir

_WORKER = Path(__file__).with_name("worker.py")
_NOT_INSTALLED = 3
_INSTALL = (
    "Run `python -m venv paddle-env && paddle-env/bin/pip install paddlepaddle paddle2onnx "
    "setuptools packaging`, and add `--python paddle-env`."
)


def find_python(given: str | PathLike[str]) -> str:
    path = Path(given).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if not found:
        raise SetupError(f"{given} is neither a Python interpreter nor a virtual environment.")
    return str(Path(found).absolute())


def translate(python: str, program: Path, folder: Path) -> Path:
    """A `.pdmodel` in Paddle 3's format."""
    result = folder / "translated.json"
    _run(python, program, folder, "translate", program.resolve(), result)
    return result


def export(
    python: str, document: dict[str, Any], weights: Path | None, shown: Path, folder: Path
) -> onnx.ModelProto:
    program, result = folder / "rest.json", folder / "rest.onnx"
    program.write_text(json.dumps(document), encoding="utf-8")
    try:
        _run(python, shown, folder, "export", program, weights.resolve() if weights else "", result)
    except InputError as error:
        if "unsupported operators" not in str(error):
            raise
        _run(python, shown, folder, "find_refused", program, folder / "refused")
        for op in pir.outer_block(document)["ops"][int((folder / "refused").read_text()) :]:
            raise InputError(f"Cannot convert {shown}. {_refusal(op)}") from error
        raise
    return storage.load(result)


def _run(python: str, shown: Path, folder: Path, *arguments: str | Path) -> None:
    done = subprocess.run(
        [python, _WORKER, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode == _NOT_INSTALLED:
        reason = done.stdout.strip().rpartition("\n")[2]
        raise SetupError(f"{python} cannot import Paddle 3 and paddle2onnx: {reason}\n{_INSTALL}")
    if done.returncode or not Path(arguments[-1]).exists():
        raise InputError(f"Cannot convert {shown}. {_reason(done.stdout)}")


def _reason(log: str) -> str:
    lines = re.sub(r"\x1b\[[0-9;]*m", "", log).strip().splitlines()
    causes = [line.strip() for line in lines if re.search("Error:|ERROR", line)]
    causes = [
        line for line in causes if "is detected by the operating system" not in line
    ] or causes
    return "Paddle reports:\n" + "\n".join((causes or lines)[-5:])


def _refusal(op: pir.Op) -> str:
    kind, *inner = map(pir.kind_of, pir.with_nested(op))
    if ours := sorted({"margin_cross_entropy", "shuffle_batch", "adagrad_"}.intersection(inner)):
        return f"arctune converts {ours[0]} only outside branches and loops."
    text = f"paddle2onnx has no conversion for {f'an op inside {kind!r}' if inner else kind}."
    if kind.endswith("_grad"):
        text += " Save the forward pass alone: arctune derives gradients itself."
    return text
