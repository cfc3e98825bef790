"""The peak resident memory of each command on some data, and on ten times as much. Linux only."""

import argparse
import csv
import gzip
import io
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

CLASSES = 100
BLOCK = 1000
WORDS, SIDE, BACKBONE_WIDTH = 5000, 64, 128
# A child's peak starts at its parent's size, so another process writes the data.
COMMAND = "import sys; from arctune.cli import main; sys.exit(main())"


# format -> the kind of input, and the file's suffix
FORMATS = {
    "npz": ("features", "npz"),
    "csv": ("features", "csv"),
    "parquet": ("features", "parquet"),
    "text": ("text", "csv"),
    "text-gzip": ("text", "csv.gz"),
    "text-parquet": ("text", "parquet"),
    "text-xlsx": ("text", "xlsx"),
    "images": ("images", "images"),
    "images-zip": ("images", "zip"),
    "images-parquet": ("images", "parquet"),
}


def write_parquet(path: Path, columns: dict, features: dict | None = None, **options) -> None:
    """As pyarrow does by default: in one row group, which a reader must not load whole."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    described = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    pq.write_table(pa.table(columns, metadata=described), path, **options)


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
    if path.suffix == ".parquet":
        import pyarrow as pa

        lists = pa.chunked_array(
            pa.FixedSizeListArray.from_arrays(b.ravel(), width) for b in blocks
        )
        return write_parquet(path, {"embedding": lists, "label": labels})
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


def texts(rows: int) -> Iterator[tuple[str, int]]:
    random = np.random.default_rng(0)
    for row in range(rows):
        words = [row % CLASSES, *random.integers(CLASSES, WORDS, random.integers(5, 20))]
        yield " ".join(f"word{word}" for word in words), row % CLASSES


def write_texts(path: Path, rows: int) -> None:
    header = ("text", "label")
    if path.suffix == ".parquet":
        write_parquet(path, dict(zip(header, zip(*texts(rows), strict=True), strict=True)))
    elif path.suffix == ".xlsx":
        from openpyxl import Workbook

        sheet = (book := Workbook(write_only=True)).create_sheet()
        for row in [header, *texts(rows)]:
            sheet.append(row)
        book.save(path)
    else:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
            csv.writer(file).writerows([header, *texts(rows)])


def images(rows: int) -> Iterator[tuple[int, str, bytes]]:
    """Each row's class, name and file. Its number follows the pixels, so that no two are equal."""
    from PIL import Image

    random = np.random.default_rng(0)
    for label in range(CLASSES):
        image = Image.fromarray(random.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
        image.save(encoded := io.BytesIO(), "JPEG")
        for row in range(label, rows, CLASSES):
            yield label, f"{row}.jpg", encoded.getvalue() + str(row).encode()


def write_images(path: Path, rows: int) -> None:
    if path.suffix == ".parquet":
        labels, cells = zip(
            *((c, {"bytes": b, "path": n}) for c, n, b in images(rows)), strict=True
        )
        features = {"image": {"_type": "Image"}}
        write_parquet(path, {"image": cells, "label": labels}, features, compression="none")
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for label, name, content in images(rows):
                archive.writestr(f"{label}/{name}", content)
    else:
        for label, name, content in images(rows):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            (path / str(label) / name).write_bytes(content)


def write(path: Path, kind: str, rows: int, width: int) -> None:
    writers = {"features": write_vectors, "text": write_texts, "images": write_images}
    arguments = (path, rows, width) if kind == "features" else (path, rows)
    (writer := multiprocessing.Process(target=writers[kind], args=arguments)).start()
    writer.join()
    if writer.exitcode:
        raise SystemExit(f"could not write {path}")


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
    command = [sys.executable, "-c", COMMAND, *map(str, arguments), "--quiet", "--threads", "1"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"arctune {arguments[0]} failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--format", choices=FORMATS, default="npz")
    parser.add_argument("--tune", default="head")
    args = parser.parse_args()
    kind, suffix = FORMATS[args.format]
    print(f"{'rows':>10}{'file':>10}{'finetune':>10}{'evaluate':>10}{'predict':>10}  (MB)")
    with tempfile.TemporaryDirectory() as folder:
        data, test = (Path(folder) / f"{name}.{suffix}" for name in ("data", "test"))
        model, flags = Path(folder) / "model.onnx", ["--epochs", 1, "--tune", args.tune]
        if kind != "features":
            write_backbone(backbone := Path(folder) / "backbone.onnx", kind)
            flags += ["--backbone", backbone]
        write(test, kind, BLOCK, args.width)
        for rows in (args.rows, 10 * args.rows):
            write(data, kind, rows, args.width)
            sizes = [
                sum(file.stat().st_size for file in (data, *data.glob("*/*"))) / 1e6,
                peak_megabytes("finetune", "--train", data, "--eval", test, "--out", model, *flags),
                peak_megabytes("evaluate", model, data),
                peak_megabytes("predict", model, data),
            ]
            print(f"{rows:10,}" + "".join(f"{size:10,.0f}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
