"""One method on one draw of one task."""

import csv
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import arctune
from accuracy_suite.tasks import TASKS, Row, sample


@dataclass(frozen=True)
class Run:
    task: str
    method: str
    draw: int
    backbone: str  # a folder or a hub id: ONNX for arctune, a checkpoint for a peer
    data: Path
    device: str
    validate: bool
    quick: bool
    settings: tuple[str, ...] = ()  # arctune's, as name=value


def measure(run: Run) -> dict[str, Any]:
    """The accuracy in percent, and the seconds from the training files to a model."""
    split = TASKS[run.task].split(run.data, Random(run.draw), run.validate)
    train, scored = sample(split) if run.quick else split
    if not train or not scored:
        raise FileNotFoundError(f"{run.data} holds no data for {run.task}")
    inputs = [row[0] for row in scored]
    if run.method == "arctune":
        answers, facts = with_arctune(run, train, inputs)
    else:
        from accuracy_suite.peers import with_peer  # PyTorch takes seconds to load

        answers, facts = with_peer(run, train, inputs)
    right = [answer == row[1] for answer, row in zip(answers, scored, strict=True)]
    return {
        "accuracy": round(100 * sum(right) / len(right), 2),
        "rows": [len(train), len(scored)],
        **facts,
    }


def with_arctune(run: Run, train: list[Row], inputs: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Runs the command, which never sees the scored rows, and asks the file that it wrote."""
    task = TASKS[run.task]
    with tempfile.TemporaryDirectory() as folder:
        source = (write_texts if task.is_text else copy_images)(train, Path(folder))
        model = Path(folder, "model.onnx")
        command = [sys.executable, "-m", "arctune", "finetune", "--train", str(source)]
        command += ["--backbone", run.backbone, "--out", str(model), "--device", run.device]
        command += ["--seed", str(run.draw)]
        if task.side:
            command += ["--image-size", str(task.side)]
        command += map(as_flag, run.settings)
        started = time.perf_counter()
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise RuntimeError(f"arctune ended with {done.returncode}: {done.stdout[-1500:]}")
        given = inputs if task.is_text else [Path(file) for file in inputs]
        predictions = arctune.Classifier(model, run.device).predict(given)
    accepted = round(100 * sum(one.accepted for one in predictions) / len(predictions), 2)
    extras = {"accepted": accepted, "seconds": round(seconds, 1), "log": done.stdout}
    return [one.classes[0] for one in predictions], extras  # the peers reject nothing either


def as_flag(setting: str) -> str:
    name, _, value = setting.partition("=")
    name = name.replace("_", "-")
    return {"true": f"--{name}", "false": f"--no-{name}"}.get(value.lower(), f"--{name}={value}")


def write_texts(rows: list[Row], folder: Path) -> Path:
    path = folder / "train.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def copy_images(rows: list[Row], folder: Path) -> Path:
    root = folder / "images"
    for file, name in rows:
        (root / name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, root / name / Path(file).name)
    return root
