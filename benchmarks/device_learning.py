"""What a bundle learns from corrections, beside training afresh.

usage: device_learning.py TRAIN.npz TEST.npz

Each file holds embeddings `x` and class names `y`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import arctune


def right(model, x, y):
    return np.array([prediction.classes[0] for prediction in model.predict(x)]) == y


def report(name, model, x, y):
    accepted = np.mean([prediction.accepted for prediction in model.predict(x)])
    print(f"  {name}: {right(model, x, y).mean():.1%} right, {accepted:.1%} accepted", flush=True)


def opened(model, folder):
    arctune.bundle(model, folder / "bundle")
    return arctune.Learner(folder / "bundle")


def few_corrections(model, test, folder, random):
    print("A model of all rows gets 30 of its test mistakes, 5 at a time. On the other test rows:")
    (x, y), learner = test, opened(model, folder)
    wrong = random.permutation(np.flatnonzero(~right(learner, x, y)))[:30]
    others = np.delete(x, wrong, axis=0), np.delete(y, wrong)
    report("before", learner, *others)
    for rows in np.array_split(wrong, 6):
        learner.add(x[rows], list(y[rows]))
        start = time.perf_counter()
        learner.train()
        seconds = time.perf_counter() - start
    report("after", learner, *others)
    print(f"  {right(learner, x[wrong], y[wrong]).sum()} of {len(wrong)} corrections hold")
    print(f"  the last training took {seconds:.2f} s")


def many_corrections(train, test, folder, random):
    print("A model of 10 rows a class sees 2,000 more in ten rounds, and learns its mistakes:")
    (x, y), order = train, random.permutation(len(train[1]))
    first = np.concatenate([order[y[order] == name][:10] for name in np.unique(y)])
    arctune.finetune((x[first], y[first]), folder / "few.onnx", memory=10, progress=False)
    learner, seen = opened(folder / "few.onnx", folder), first
    report("before", learner, *test)
    for rows in np.array_split(order[~np.isin(order, first)][:2000], 10):
        wrong = rows[~right(learner, x[rows], y[rows])]
        learner.add(x[wrong], list(y[wrong]))
        learner.train()
        seen = np.r_[seen, wrong]
    report(f"after {learner.examples} corrections", learner, *test)
    arctune.finetune((x[seen], y[seen]), folder / "afresh.onnx", progress=False)
    report("trained afresh on the same rows", arctune.Classifier(folder / "afresh.onnx"), *test)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    train, test = ((data["x"], data["y"].astype(str)) for data in map(np.load, args.files))
    random = np.random.default_rng(args.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arctune.finetune(train, folder / "all.onnx", progress=False)
        few_corrections(folder / "all.onnx", test, folder, random)
        many_corrections(train, test, folder, random)


if __name__ == "__main__":
    main()
