"""arctune with no flags beside the recipes that a user could write instead, on texts and photos.

--data names a folder that holds, for the tasks that run:

    banking77/{train,test}.csv      github.com/PolyAI-LDN/task-specific-datasets
    grocery/{train,val,test}/       github.com/marcusklasson/GroceryStoreDataset, at 224 x 224
    omniglot/                       github.com/brendenlake/omniglot, images_background_small1

The peers need torch, transformers, timm and scikit-learn. For texts, means-names, whitened and
adamw also train on each class's name. For images, adamw augments. adamw-plain does neither.
Each run prints a line of JSON as it ends.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path

from accuracy_suite.runs import Run, measure
from accuracy_suite.table import Result, markdown
from accuracy_suite.tasks import TASKS

METHODS = ["arctune", "means", "means-names", "whitened", "logistic", "adamw", "adamw-plain"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, default=Path("build/data"))
    add(
        "--models",
        type=Path,
        default=Path("build/models"),
        help="holds the ONNX folders minilm, resnet18 and dinov2; "
        "one that is missing is taken from the hub, or converted into it",
    )
    add("--checkpoints", type=Path, help="holds the same three for PyTorch; by default, the hub")
    add("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    add("--methods", nargs="+", choices=METHODS, default=METHODS[:-1])
    add("--draws", type=int, default=3)
    add("--device", default="cpu")
    add("--jobs", type=int, default=1, help="runs at a time")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="for every run of arctune")
    add(
        "--variants",
        nargs="+",
        default=["default"],
        metavar="NAME=VALUE,...",
        help="a column of arctune for each, such as: default tune=last tune=all,epochs=5",
    )
    add("--validate", action="store_true", help="score validation rows, and read no test set")
    add("--quick", action="store_true", help="a dozen rows a task, to see that everything runs")
    add("--results", type=Path, help="also add each line, with arctune's output, to this file")
    add("--table", nargs="+", type=Path, metavar="RESULTS", help="only print these files' table")
    return parser.parse_args()


@cache
def checkpoint(name: str, folder: Path | None) -> str:
    if folder:
        return str(folder / name)
    from accuracy_suite import backbones

    return str(backbones.download(name))


def onnx_model(name: str, args: argparse.Namespace) -> str:
    folder = args.models / name
    if not (folder / "model.onnx").exists():
        from accuracy_suite import backbones

        from arctune.model.sources import copy_backbone

        if name in backbones.PUBLISHED_ONNX:
            return backbones.PUBLISHED_ONNX[name]
        args.models.mkdir(parents=True, exist_ok=True)
        copy_backbone(checkpoint(name, args.checkpoints), folder)
    return str(folder)


def plan(args: argparse.Namespace) -> Iterator[Run]:
    """Draw by draw, so that a benchmark that is cut short has touched every task."""
    common = args.data, args.device, args.validate, args.quick
    for draw in range(args.draws):
        for name in args.tasks:
            task = TASKS[name]
            for method in args.methods:
                if method == "arctune":
                    model = onnx_model(task.backbone, args)
                    for variant in args.variants:
                        own = [] if variant == "default" else variant.split(",")
                        yield Run(name, method, draw, model, *common, (*args.set, *own))
                elif task.is_text or method != "means-names":
                    model = checkpoint(task.backbone, args.checkpoints)
                    yield Run(name, method, draw, model, *common)


def run_all(runs: list[Run], jobs: int) -> Iterator[Result]:
    threads = str(max(1, len(os.sched_getaffinity(0)) // jobs))
    os.environ.setdefault("OMP_NUM_THREADS", threads)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(measure, run): run for run in runs}
        for future in as_completed(futures):
            run, error = futures[future], future.exception()
            yield {
                "task": run.task,
                "method": " ".join([run.method, *run.settings]),
                "draw": run.draw,
                **({"error": repr(error)} if error else future.result()),
                "scored": "a sample" if run.quick else "validation" if run.validate else "test",
                "device": run.device,
                "jobs": jobs,
            }
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> int:
    args = parse_arguments()
    if args.table:
        lines = [line for path in args.table for line in path.read_text().splitlines()]
        print(markdown([json.loads(line) for line in lines]))
        return 0
    results = []
    for result in run_all(list(plan(args)), args.jobs):
        if args.results:
            with args.results.open("a") as file:
                print(json.dumps(result), file=file)
        result.pop("log", None)
        print(json.dumps(result), flush=True)
        results.append(result)
    print(f"\n{markdown(results)}")
    return any("error" in result for result in results)


if __name__ == "__main__":
    raise SystemExit(main())
