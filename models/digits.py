"""Trains an MLP and a margin head on scikit-learn's digits, and tests the exported file."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import arctune


def run(out: Path, device: str = "cpu", seed: int = 0) -> float:
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)
    arctune.finetune((x_train, y_train), out, hidden=[128], width=32, device=device, seed=seed)

    # From here on, arctune is not needed.
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    (scores,) = session.run(["scores"], {"x": x_test.astype(np.float32)})
    return float(np.mean(classes[scores.argmax(1)] == y_test.astype(str)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, help="keep the model in this file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            accuracy = run(args.out or Path(folder) / "digits.onnx", args.device, args.seed)
        except arctune.ArctuneError as error:
            raise SystemExit(str(error)) from None
    print(f"Test accuracy in stock ONNX Runtime: {accuracy:.2%}")
