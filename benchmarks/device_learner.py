"""The C learner's step time, peak memory and size, beside onnxruntime-training 1.19.2. Linux only.

python -m venv peer
peer/bin/pip install onnxruntime-training-cpu==1.19.2 'numpy<2' onnx==1.16.2 torch
python benchmarks/device_learner.py head peer/bin/python

The peer gets the bundle's own forward graph and first batch, and must find the same loss.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import arctune
from arctune.autodiff import Builder
from arctune.device import files, names
from arctune.device.learner import Graphs
from arctune.graph.nodes import needed
from arctune.model.export import CENTRES
from arctune.runtime.library import library_path
from arctune.train.step import LABELS, LOSS, ROW_WEIGHTS

WORKER = Path(__file__).with_name("device_learner_worker.py")
RUNTIME = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
WIDTH, TOKENS, SCALE, MARGIN = 384, 32, 30.0, 0.2
LOSS_SETTINGS = {"loss": "arcface", "scale": SCALE, "margin": MARGIN, "tune": "head", "epochs": 1}
REPLAY = "arctune.replay"
# Of a step's matrix products. No gradient is needed for the head's rows, or the block's inputs.
FLOPS = {
    "head": 2 * 2 * 128 * WIDTH * 1000,
    "block": 2 * 16 * TOKENS * WIDTH * ((3 * 12 - 3) * WIDTH + 3 * 2 * TOKENS),
}
STEPS = {"head": 50, "block": 10}


def head(folder: Path) -> dict:
    """1,000 classes. A step has 64 examples and 64 replayed rows."""
    random = np.random.default_rng(0)
    labels = np.arange(4000) % 1000
    x = random.standard_normal((1000, WIDTH))[labels] + 2 * random.standard_normal((4000, WIDTH))
    x, labels = x.astype(np.float32), labels.astype(str)
    arctune.finetune((x[:3000], labels[:3000]), folder / "model.onnx", **LOSS_SETTINGS)
    arctune.bundle(folder / "model.onnx", folder / "bundle", room=0, batch_size=64)
    return {"x": x[3000:], "labels": labels[3000:]}


def block(folder: Path) -> dict:
    """MiniLM's last block and 8 classes. A step has 16 examples of 32 tokens."""
    texts, labels = [f"text {n % 8} of {n}" for n in range(32)], [str(n % 8) for n in range(32)]
    model = folder / "model.onnx"
    arctune.finetune((texts, labels), model, backbone="Xenova/all-MiniLM-L6-v2", **LOSS_SETTINGS)
    arctune.bundle(model, folder / "bundle", tune="last", room=0, backbone_rate=1e-5)
    ids = np.random.default_rng(0).integers(2000, 20000, (64, TOKENS))
    rows = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return rows | {"labels": np.array(labels * 2)}


def write_peer(folder: Path, rows: dict) -> None:
    """Writes the loss as a graph of standard ops, and the bundle's first batch with its loss."""
    models = {name: onnx.load(folder / f"bundle/{name}.onnx") for name in files.GRAPHS}
    _, state = files.decode_state((folder / "bundle" / files.FIRST_STATE).read_bytes(), folder)
    embed = models["embed"].graph
    weights = [value.name for value in embed.input if value.name in state]
    features = [value.name for value in embed.input if value.name not in state]
    given = [*(features if weights else ["arctune.batch"]), REPLAY, LABELS, ROW_WEIGHTS]
    models["step"].graph.output.extend(onnx.ValueInfoProto(name=name) for name in given)
    classes = bytes(state[names.CLASSES]).decode().split("\0")
    slots = np.array([classes.index(label) for label in rows["labels"]])
    graphs = Graphs(models)
    first = graphs.run(state | rows | {names.SLOTS: slots}, "frozen", "embed", "add", "start")
    after = graphs.run(first, "step")
    np.savez(folder / "batch.npz", *(after[name] for name in (*given, LOSS)))

    b = Builder()
    for name in given:
        b.input(name, after[name].dtype, after[name].shape)
    for name in (*weights, CENTRES):
        b.initializer(name, first[name])
    if weights:
        b.reserve(name for node in embed.node for name in node.output)
        for tensor in embed.initializer:
            b.initializer(tensor.name, tensor)
        for node in needed(embed.node, [names.EMBEDDING]):
            if node.op_type == "ReduceSumSquare":  # for which the peer has no gradient
                x, axes = node.input
                b.op("ReduceSum", b.op("Mul", x, x), axes, out=node.output[0])
            else:
                if node.op_type == "LayerNormalization":  # its gradient reads the statistics
                    node.output.extend([b.name("mean"), b.name("deviation")])
                b.add(node)
    batch = b.op("Concat", names.EMBEDDING if weights else given[0], REPLAY, axis=0)
    model = b.to_model([arcface(b, batch, len(first[CENTRES]))])
    onnx.save(model, folder / "loss.onnx")
    (folder / "weights.json").write_text(json.dumps([*weights, CENTRES]))


def arcface(b: Builder, rows: str, classes: int) -> str:
    """For unit rows. It scales the products, not the centres, and moves only the label's logit."""
    squares = b.op("ReduceSum", b.op("Mul", CENTRES, CENTRES), [1], keepdims=0)
    factors = b.op("Mul", b.op("Reciprocal", b.op("Sqrt", squares)), SCALE)
    logits = b.op("Mul", b.op("Gemm", rows, CENTRES, transB=1), factors)
    places = b.op("Unsqueeze", LABELS, [1])
    own = b.op("GatherElements", logits, places, axis=1)
    sine = b.op("Sqrt", b.op("Sub", SCALE**2 + 1e-3, b.op("Mul", own, own)))
    moved = b.op("Sub", b.op("Mul", own, math.cos(MARGIN)), b.op("Mul", sine, math.sin(MARGIN)))
    logits = b.op("ScatterElements", logits, places, moved, axis=1)
    losses, _ = b.multi("SoftmaxCrossEntropyLoss", [logits, LABELS], 2, reduction="none")
    return b.op("ReduceSum", b.op("Mul", losses, ROW_WEIGHTS), keepdims=0)


def work(python: object, *arguments: object) -> list[float]:
    blas_threads = arguments[2] if arguments[0] == "products" else 1  # idle ones spin
    settings = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": str(blas_threads)}
    command = list(map(str, [python, WORKER, *arguments]))
    return list(map(float, subprocess.check_output(command, env=os.environ | settings).split()))


def compare(case: str, folder: Path, peer: Path, threads: int, rounds: int) -> None:
    common = folder, threads, STEPS[case]
    ours = sys.executable, "ours", *common, RUNTIME, library_path()
    contenders = {
        "arctune": (*ours, "kernels"),
        "arctune, stock ops": (*ours, "stock"),
        "peer, AdamW": (peer, "peer", *common, "AdamW"),
        "peer, SGD": (peer, "peer", *common, "SGD"),
        "products": (sys.executable, "products", folder, threads),
    }
    if case == "block":
        del contenders["peer, SGD"]  # its first update there makes the loss NaN
    results = [[work(*command) for command in contenders.values()] for _ in range(rounds)]
    results = dict(zip(contenders, np.moveaxis(results, 0, 2), strict=True))
    rate = 2000 / results.pop("products")[0].min()
    for name, (times, peaks) in results.items():
        best = f"{times.min():8.2f} ms (slowest round {times.max():.2f})"
        print(f"{threads:<4}{name:20}{best:38}{np.median(peaks):5.0f} MB")
    print(f"{threads:<4}{'floor':20}{FLOPS[case] / rate / 1e6:8.2f} ms, at {rate:.0f} GFLOP/s")


def print_sizes(folder: Path, peer: Path) -> None:
    shared = [folder / "bundle/frozen.onnx"]
    groups = {
        "libarctune": [Path(library_path())],
        "libonnxruntime": [RUNTIME],
        "bundle": list((folder / "bundle").iterdir()),
        "peer's library": list(peer.parents[1].glob("lib/*/*/onnxruntime/capi/*.so")),
        "peer's artifacts": [*folder.glob("AdamW_*"), *shared],
    }
    for name, paths in groups.items():
        print(f"{name:28}{sum(path.stat().st_size for path in paths) / 1e6:8.1f} MB on disk")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=FLOPS)
    parser.add_argument("peer", type=Path, help="the python of the peer's environment")
    parser.add_argument("--folder", type=Path, default="build/device_learner", help="is reused")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = args.folder / args.case
    if not (folder / "rows.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "rows.npz", **{"head": head, "block": block}[args.case](folder))
    if not (folder / "SGD_optimizer_model.onnx").exists():
        write_peer(folder, dict(np.load(folder / "rows.npz")))
        work(args.peer, "write_artifacts", folder)
    for threads in args.threads:
        compare(args.case, folder, args.peer, threads, args.rounds)
    print_sizes(folder, args.peer)


if __name__ == "__main__":
    main()
