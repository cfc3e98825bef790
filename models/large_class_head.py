"""Trains a head of very many classes on stored embeddings. The embeddings here are synthetic.

Each class is a random direction. Its examples share a few strong directions of noise with all the
others, as pose and lighting are shared by faces, and the projection learns to remove them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import arctune

SHARED_DIRECTIONS = 8


def write_examples(path: Path, labels: np.ndarray, identities: np.ndarray, seed: int) -> Path:
    """Saves the rows as `path` and their labels beside it. Training reads them from the disk."""
    width = identities.shape[1]
    shared = np.random.default_rng(0).standard_normal((SHARED_DIRECTIONS, width), np.float32)
    random = np.random.default_rng(seed)
    rows = np.lib.format.open_memmap(path, "w+", np.float32, (len(labels), width))
    for start in range(0, len(labels), 2**14):
        chunk = identities[labels[start : start + 2**14]]
        chunk += 0.5 * random.standard_normal(chunk.shape, np.float32)
        chunk += random.standard_normal((len(chunk), SHARED_DIRECTIONS), np.float32) @ shared
        rows[start : start + len(chunk)] = chunk
    rows.flush()
    np.save(path.with_name(f"{path.stem}_labels.npy"), labels)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--examples", type=int, default=3, help="of each class")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", default="large_class_head.onnx")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    random = np.random.default_rng(1)
    identities = random.standard_normal((args.classes, args.width), np.float32)
    train_labels = np.arange(args.classes).repeat(args.examples)
    test_labels = random.integers(args.classes, size=2000)
    with tempfile.TemporaryDirectory() as folder:
        report = arctune.finetune(
            write_examples(Path(folder, "train.npy"), train_labels, identities, seed=2),
            args.out,
            eval=write_examples(Path(folder, "test.npy"), test_labels, identities, seed=3),
            epochs=args.epochs,
            batch_size=512,
            validation=0,
            precision="float32" if args.device == "cpu" else "float16",
            device=args.device,
        )
    print(report.to_text())
