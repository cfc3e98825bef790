"""A whole `finetune --eval` on many classes: time against its steps, memory against its centres.

Linux only. `--set epochs=1 batch_size=512 precision=float16` passes settings to `finetune`.
Under `mpiexec` on one host, the job is sharded, and each rank's memory is given.
"""

import argparse
import ast
import contextlib
import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import arctune
from arctune.runtime.gallery import Gallery
from arctune.train.distributed.mpi_world import launched_ranks
from arctune.train.distributed.world import SINGLE_PROCESS
from arctune.train.runners import EvaluationRunner, StepRunner

BLOCK = 10_000
NOISE = 1.0  # of a row, beside a centre of 1


def write_data(folder: Path, classes: int, width: int, each: int, held: int) -> None:
    """The training rows are in random order, as is worst for reading a class."""
    random = np.random.default_rng(0)
    centres = random.standard_normal((classes, width), np.float32)
    parts = {
        "train": random.permutation(classes * each) % classes,
        "eval": random.integers(classes, size=held),
    }
    for name, labels in parts.items():
        with zipfile.ZipFile(folder / f"{name}.npz", "w") as archive:
            with archive.open("x.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(labels), width)}
                np.lib.format.write_array_header_1_0(member, header)
                for part in np.split(labels, range(BLOCK, len(labels), BLOCK)):
                    noise = random.standard_normal((len(part), width), np.float32)
                    member.write((centres[part] + NOISE * noise).tobytes())
            with archive.open("y.npy", "w", force_zip64=True) as member:
                np.save(member, labels)


def timing(owner: type, method: str, seconds: Counter, name: str) -> None:
    inner = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        try:
            return inner(*arguments, **options)
        finally:
            seconds[name] += time.perf_counter() - started

    setattr(owner, method, timed)


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextlib.contextmanager
def data_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Another process writes the data, so that it does not count towards this one's peak."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(args.folder or temporary)
        if not (folder / "eval.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            sizes = (args.classes, args.width, args.rows, args.eval_rows)
            writer = multiprocessing.Process(target=write_data, args=(folder, *sizes))
            writer.start()
            writer.join()
        yield folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rows", type=int, default=3, help="of a class")
    parser.add_argument("--eval-rows", type=int, default=5000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="keeps the data for another run of the same sizes")
    parser.add_argument("--set", nargs="+", default=[], metavar="SETTING=VALUE")
    args = parser.parse_args()
    settings: dict[str, Any] = {"epochs": 1, "batch_size": 512}
    for name, value in (setting.split("=") for setting in args.set):
        settings[name] = (
            value if value[0].isalpha() and value[0].islower() else ast.literal_eval(value)
        )

    seconds: Counter = Counter()
    timing(StepRunner, "run", seconds, "steps")
    timing(EvaluationRunner, "score", seconds, "scoring")
    timing(Gallery, "search", seconds, "scoring")
    with contextlib.ExitStack() as stack:
        team = stack.enter_context(arctune.sharded()) if launched_ranks() > 1 else SINGLE_PROCESS
        folder = team.on_root(lambda: stack.enter_context(data_folder(args)), "for the data")
        train, held, out = (folder / name for name in ("train.npz", "eval.npz", "model.onnx"))
        before, cpu, started = peak_bytes(), time.process_time(), time.perf_counter()
        report = arctune.finetune(train, out, eval=held, device=args.device, team=team, **settings)
        whole, cpu = time.perf_counter() - started, time.process_time() - cpu
        peaks = team.all_gather((before, peak_bytes()), "at the end")
    if team.rank:
        return
    steps, centres = seconds["steps"], 4 * args.classes * args.width
    print(f"Accuracy {report.classification.accuracy:.1%}; {report.baselines}")
    print(
        f"{whole:.1f} s ({cpu:.1f} s of CPU): steps {steps:.1f}, scoring {seconds['scoring']:.1f}, "
        f"the rest {whole - seconds.total():.1f}"
        + (f"; {whole / steps:.2f} x the steps" if steps else "")
    )
    for before, peak in peaks:
        print(
            f"Peak memory {peak / 2**20:,.0f} MiB, from {before / 2**20:,.0f} at the start: "
            f"{(peak - before) / centres:.2f} x the centres more"
        )


if __name__ == "__main__":
    main()
