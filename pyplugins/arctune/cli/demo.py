"""`arctune demo`: trains an MLP and a margin head on scikit-learn's digits, and tests the file."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import arctune
from arctune.runtime import create_session
from arctune.utils.extras import import_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, help="keep the model in this file")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        accuracy = train_and_test(args.out or Path(folder, "digits.onnx"), args.device, args.seed)
    print(f"Test accuracy in stock ONNX Runtime: {accuracy:.2%}")


def train_and_test(out: Path, device: str = "cpu", seed: int = 0) -> float:
    x, y = import_extra("sklearn.datasets", "demo", "The demo").load_digits(return_X_y=True)
    split = import_extra("sklearn.model_selection", "demo", "The demo").train_test_split
    x_train, x_test, y_train, y_test = split(x, y, stratify=y, random_state=0)
    arctune.finetune((x_train, y_train), out, hidden=[128], width=32, device=device, seed=seed)

    # The session is given nothing of arctune's.
    session = create_session(out, kernels=False)
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    (scores,) = session.run(["scores"], {"x": x_test.astype(np.float32)})
    return float(np.mean(classes[scores.argmax(1)] == y_test.astype(str)))
