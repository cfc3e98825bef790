"""Enrols 10 classes into a model trained on the rest, and scores the old and the new ones.

The comparison is a model trained on all classes. Each seed draws another 10. The frozen backbone
runs once, and the models are trained on its embeddings.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import arctune
from arctune.data import open_dataset

NEW_CLASSES = 10
FEW = 5


def embedded(args: argparse.Namespace, folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and test data, each as (vectors, class names)."""
    parts, embedder = [], None
    for data in map(open_dataset, (args.train, args.test)):
        names = np.array(data.classes)[data.labels]
        if args.backbone is None:
            parts.append((data.inputs(slice(None)), names))
            continue
        if embedder is None:
            path = folder / "embedder.onnx"
            some = data.subset(np.unique(data.labels, return_index=True)[1][:2])
            arctune.finetune(some, path, backbone=args.backbone, tune="head", epochs=0)
            embedder = arctune.Classifier(path, progress=True)
        parts.append((np.stack([found.embedding for found in embedder.stream(data)]), names))
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--backbone", help="leave out if the files hold vectors")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    results: dict[str, list[list[float]]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (x, y), (test_x, test_y) = embedded(args, folder)
        arctune.finetune((x, y), folder / "all.onnx")
        for seed in range(args.seeds):
            random = np.random.default_rng(seed)
            new = random.choice(np.unique(y), NEW_CLASSES, replace=False)
            is_new, test_is_new = np.isin(y, new), np.isin(test_y, new)
            arctune.finetune((x[~is_new], y[~is_new]), folder / "old.onnx", seed=seed)
            old = arctune.Classifier(folder / "old.onnx")
            few = np.concatenate([random.permutation(np.flatnonzero(y == c))[:FEW] for c in new])
            models = {
                "before enrolment": old,
                f"enrolled from {FEW} rows each": old.enroll(
                    (x[few], y[few]), out=folder / "a.onnx"
                ),
                "enrolled from all rows": old.enroll((x[is_new], y[is_new]), out=folder / "b.onnx"),
                "trained on all classes": arctune.Classifier(folder / "all.onnx"),
            }
            for title, model in models.items():
                right = np.array([found.classes[0] for found in model.stream(test_x)]) == test_y
                shares = [right[~test_is_new].mean(), right[test_is_new].mean(), right.mean()]
                results.setdefault(title, []).append(shares)
    print(f"Accuracy in %, mean (least-most) of {args.seeds} draws: old classes, new classes, all")
    for title, shares in results.items():
        columns = 100 * np.array(shares).T
        print(f"{title:28}", *(f"{c.mean():5.1f} ({c.min():.1f}-{c.max():.1f})" for c in columns))


if __name__ == "__main__":
    main()
