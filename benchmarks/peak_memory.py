"""The peak resident memory of each command on some data, and on ten times as much. Linux only."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

CLASSES = 100
BLOCK = 1000
WORDS, SIDE, BACKBONE_WIDTH = 5000, 64, 128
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


def write_texts(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        print("text,label", file=file)
        for row in range(rows):
            words = [row % CLASSES, *random.integers(CLASSES, WORDS, random.integers(5, 20))]
            print(" ".join(f"word{word}" for word in words), row % CLASSES, sep=",", file=file)


def write_images(folder: Path, rows: int) -> None:
    from PIL import Image

    random = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
        image.save(encoded := io.BytesIO(), "JPEG")
        for row in range(label, rows, CLASSES):
            (folder / str(label) / f"{row}.jpg").write_bytes(encoded.getvalue())


def write_backbone(path: Path, kind: str) -> None:
    """Two random layers: a small model, so that it hides no growth with the data."""
    from arctune.autodiff import Builder

    b, random, width = Builder(), np.random.default_rng(0), BACKBONE_WIDTH

    def weight(*shape: int) -> str:
        return b.initializer(b.name("weight"), random.standard_normal(shape, np.float32) / 10)

    if kind == "images":
        x = b.input("image", np.float32, ["batch", 3, SIDE, SIDE])
        x = b.op("Relu", b.op("Conv", x, weight(32, 3, 8, 8), strides=[8, 8]))
        x = b.op("Conv", x, weight(width, 32, 2, 2), strides=[2, 2])
    else:
        from tokenizers import Tokenizer, models, pre_tokenizers

        tokenizer = Tokenizer(models.WordLevel({f"word{i}": i for i in range(WORDS)}, "word0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(path.with_name("tokenizer.json")))
        ids, _ = (b.input(name, np.int64, ["batch", "tokens"]) for name in ("input_ids", "mask"))
        x = b.op("MatMul", b.op("Gather", weight(WORDS, width), ids), weight(width, width))
    path.write_bytes(b.to_model([x]).SerializeToString())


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
    parser.add_argument("--format", choices=["npz", "csv", "text", "images"], default="npz")
    parser.add_argument("--tune", default="projection")
    args = parser.parse_args()
    write = {"text": write_texts, "images": write_images}.get(
        args.format, lambda path, rows: write_vectors(path, rows, args.width)
    )
    suffix = {"text": "csv"}.get(args.format, args.format)
    print(f"{'rows':>10}{'file':>10}{'finetune':>10}{'evaluate':>10}{'predict':>10}  (MB)")
    with tempfile.TemporaryDirectory() as folder:
        data, test = (Path(folder) / f"{name}.{suffix}" for name in ("data", "test"))
        model, flags = Path(folder) / "model.onnx", ["--epochs", 1, "--tune", args.tune]
        if args.format in ("text", "images"):
            write_backbone(backbone := Path(folder) / "backbone.onnx", args.format)
            flags += ["--backbone", backbone]
        write(test, BLOCK)
        for rows in (args.rows, 10 * args.rows):
            write(data, rows)
            sizes = [
                sum(file.stat().st_size for file in (data, *data.glob("*/*"))) / 1e6,
                peak_megabytes("finetune", "--train", data, "--eval", test, "--out", model, *flags),
                peak_megabytes("evaluate", model, data),
                peak_megabytes("predict", model, data),
            ]
            print(f"{rows:10,}" + "".join(f"{size:10,.0f}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
