"""The peak resident memory of each command on some data, and on ten times as much. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

CLASSES = 100
BLOCK = 1000
# A child's peak starts at its parent's size, so this process never holds the data.
COMMAND = "import sys; from arctune.cli import main; sys.exit(main())"


def write_vectors(path: Path, rows: int, width: int) -> None:
    random = np.random.default_rng(0)
    centres, labels = (
        random.standard_normal((CLASSES, width), np.float32),
        np.arange(rows) % CLASSES,
    )
    blocks = (
        centres[part] + 4 * random.standard_normal((len(part), width), np.float32)
        for part in np.split(labels, range(BLOCK, rows, BLOCK))
    )
    if path.suffix == ".csv":
        with path.open("w") as file:
            print(*(f"f{i}" for i in range(width)), "label", sep=",", file=file)
            for start, block in zip(range(0, rows, BLOCK), blocks, strict=True):
                np.savetxt(file, np.c_[block, labels[start : start + BLOCK]], "%.3f", ",")
        return
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(member, header)
            for block in blocks:
                member.write(block.tobytes())
        with archive.open("y.npy", "w") as member:
            np.save(member, labels)


def peak_megabytes(*arguments: object) -> float:
    command = [sys.executable, "-c", COMMAND, *map(str, arguments), "--quiet"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"arctune {arguments[0]} failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--format", choices=["npz", "csv"], default="npz")
    args = parser.parse_args()
    print(f"{'rows':>10}{'file':>10}{'finetune':>10}{'evaluate':>10}{'predict':>10}  (MB)")
    with tempfile.TemporaryDirectory() as folder:
        data, test = (Path(folder) / f"{name}.{args.format}" for name in ("data", "test"))
        model = Path(folder) / "model.onnx"
        write_vectors(test, BLOCK, args.width)
        for rows in (args.rows, 10 * args.rows):
            write_vectors(data, rows, args.width)
            sizes = [
                data.stat().st_size / 1e6,
                peak_megabytes(
                    "finetune", "--train", data, "--eval", test, "--out", model, "--epochs", 1
                ),
                peak_megabytes("evaluate", model, data),
                peak_megabytes("predict", model, data),
            ]
            print(f"{rows:10,}" + "".join(f"{size:10,.0f}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
