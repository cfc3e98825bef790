"""Enrols 10 classes into a model trained on the rest, and scores the old and the new ones.

The comparison is a model trained on all classes. Each seed draws another 10. The frozen backbone
runs once, and the models are trained on its embeddings. A second table shows what is accepted,
with 10 more classes kept back as strangers.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import arctune
from arctune.data import open_dataset

NEW_CLASSES = 10
FEW = 5
ROWS_EACH = (1, 5, 100)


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


def acceptance(train: tuple, test: tuple, folder: Path, seed: int) -> dict[str, list[float]]:
    """The shares accepted of the old classes' rows, the new classes' and the strangers'."""
    (x, y), (test_x, test_y), random = train, test, np.random.default_rng(seed)
    new, strangers, old = np.split(random.permutation(np.unique(y)), [NEW_CLASSES, 2 * NEW_CLASSES])
    arctune.finetune((x[np.isin(y, old)], y[np.isin(y, old)]), folder / "old.onnx", seed=seed)
    model = arctune.Classifier(folder / "old.onnx")
    results = {}
    for count in (0, *ROWS_EACH):
        rows = np.concatenate([random.permutation(np.flatnonzero(y == c))[:count] for c in new])
        used = model.enroll((x[rows], y[rows]), out=folder / "a.onnx") if count else model
        accepted = np.array([found.accepted for found in used.stream(test_x)])
        shares = [accepted[np.isin(test_y, group)].mean() for group in (old, new, strangers)]
        results[f"enrolled from {count} rows each" if count else "before enrolment"] = shares
    return results


def show(heading: str, results: dict[str, list[list[float]]]) -> None:
    print(heading)
    for title, shares in results.items():
        columns = 100 * np.array(shares).T
        print(f"{title:28}", *(f"{c.mean():5.1f} ({c.min():.1f}-{c.max():.1f})" for c in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--backbone", help="leave out if the files hold vectors")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    results: dict[str, list[list[float]]] = {}
    accepted: dict[str, list[list[float]]] = {}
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
            for title, shares in acceptance((x, y), (test_x, test_y), folder, seed).items():
                accepted.setdefault(title, []).append(shares)
    draws = f"in %, mean (least-most) of {args.seeds} draws"
    show(f"Accuracy {draws}: old classes, new classes, all", results)
    show(f"Accepted {draws}: old classes, new classes, strangers", accepted)


if __name__ == "__main__":
    main()
