"""Times models in ONNX Runtime before and after `arctune optimize`, and compares their results.

python benchmarks/fusion.py [--device cuda] [--only losses|softmax|adagrad|heads]

A GPU's figures are wall time. The CPU's are processor time on one thread.
"""

import argparse
import os
import statistics
import sys
import time
import timeit
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import onnx
import onnx.parser
import torch
import torch.nn.functional as F
from harness.clock import Work, wall_time
from harness.sessions import bound_run

import arctune
from support import margin_losses as forms

SIZES = {"cpu": (128, 20_000), "cuda": (512, 93_431)}  # batch, classes
WIDTH = 128


class OnCosines(forms.MarginLoss):
    """The loss alone, without the matrix product that optimising does not touch."""

    def forward(self, cosines, labels):
        logits = self.place(cosines, labels, self.move) * forms.SCALE
        return F.cross_entropy(logits, labels, reduction="none")


def processor_time(run: Work) -> float:
    """The median microseconds of nine calls, after two that are not counted."""
    seconds = timeit.repeat(run, timer=time.process_time, number=1, repeat=11)
    return statistics.median(seconds[2:]) * 1e6


def compare(name: str, model: onnx.ModelProto, inputs: dict, outputs: dict, **options) -> None:
    device = next(iter(inputs.values())).device.type
    result = arctune.optimize(model, **options)
    if not result.fused:
        print(f"| {name} | | | left: {result.left[0].detail} | |", flush=True)
        return
    times, results = [], []
    for each in (model, result.model):
        run = bound_run(each, inputs, outputs)
        for _ in range(3):  # the runtime's second run lays out its memory anew
            run()
            if device == "cuda":
                torch.cuda.synchronize()
        times.append(wall_time(device, run) if device == "cuda" else processor_time(run))
        results.append(torch.cat([output.double().flatten() for output in outputs.values()]))
        for output in outputs.values():
            output.zero_()
    error = ((results[1] - results[0]).abs().max() / results[0].abs().max()).item()
    half = any(output.dtype == torch.float16 for output in outputs.values())
    if not error < (2e-3 if half else 2e-5):
        raise SystemExit(f"{name}: the results differ by {error:.1e}")
    before, after = times
    row = f"| {name} | {before:,.0f} | {after:,.0f} | {before / after:.2f} | {error:.0e} |"
    print(row, flush=True)


TEXTBOOK = {
    "ArcFace, angle sum and one-hot": (forms.one_hot, forms.angle_sum_clamped),
    "ArcFace, acos and where": (forms.where, forms.acos_clamped),
    "ArcFace, acos and scatter": (forms.scatter, forms.acos),
    "ArcFace, acos clamped by 1e-7": (forms.scattered_mask, forms.acos_epsilon),
    "No margin": (lambda cosines, *_: cosines, None),
}


def compare_loss(name: str, module: torch.nn.Module, first: torch.Tensor) -> None:
    device = first.device
    batch, classes = SIZES[device.type]
    model = forms.export(module, dynamo=False, width=first.shape[1], classes=classes)
    inputs = {"embeddings": first, "labels": torch.randint(classes, (batch,), device=device)}
    loss = torch.zeros([batch] if isinstance(module, OnCosines) else [], device=device)
    compare(name, model, inputs, {model.graph.output[0].name: loss})


def losses(device: str) -> None:
    print("| **Losses of {} x {:,} cosines** | | | | |".format(*SIZES[device]))
    for name, form in TEXTBOOK.items():
        compare_loss(name, OnCosines(*form), torch.rand(SIZES[device], device=device) - 0.5)


def heads(device: str) -> None:
    batch, classes = SIZES[device]
    embeddings = torch.randn(batch, WIDTH, device=device)
    print(f"| **The same with the product, from embeddings of {WIDTH}** | | | | |")
    name, form = next(iter(TEXTBOOK.items()))
    compare_loss(name, forms.MarginLoss(*form, classes, WIDTH), embeddings)
    try:
        from pytorch_metric_learning import losses as metric
    except ImportError:
        print("| pytorch-metric-learning is not installed | | | | |")
        return
    for name in ("CosFaceLoss", "NormalizedSoftmaxLoss"):
        loss = getattr(metric, name)(num_classes=classes, embedding_size=WIDTH)
        compare_loss(f"pytorch-metric-learning's {name}", loss, embeddings)


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')


def softmax(device: str) -> None:
    size = 2**22 if device == "cpu" else 2**25
    shapes = [(size // width, width) for width in (10, 128, 1000, 4096, 32_768, 250_000)]
    print("| **Softmax along axis 1** | | | | |")
    for dtype, kind in ((torch.float32, "float"), (torch.float16, "float16")):
        for shape in (*shapes, (size // 2**18, 21, 112, 112)):
            x, tensor = torch.randn(shape, dtype=dtype, device=device), f"{kind}{list(shape)}"
            model = parse(f"g({tensor} x) => ({tensor} y) {{ y = Softmax<axis = 1>(x) }}")
            compare(tensor, model, {"x": x}, {"y": torch.empty_like(x)}, softmax="always")


def adagrad(device: str) -> None:
    size = 2**22 if device == "cpu" else 2**26
    tensor = f"float[{size}]"
    model = parse(f"""g({tensor} p, {tensor} g, {tensor} h) => ({tensor} p2, {tensor} h2)
        <float rate = {{0.1}}, float epsilon = {{1e-6}}> {{
        q = Mul(g, g) h2 = Add(h, q) r = Sqrt(h2) d = Add(r, epsilon)
        u = Mul(rate, g) v = Div(u, d) p2 = Sub(p, v) }}""")
    inputs, outputs = (
        {name: torch.rand(size, device=device) for name in names} for names in ("pgh", ("p2", "h2"))
    )
    compare(f"Adagrad arithmetic, {size:,} weights", model, inputs, outputs)


def main() -> None:
    parts = {part.__name__: part for part in (losses, softmax, adagrad, heads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Model | Before, µs | After, µs | Speed-up | Relative difference |")
    print("|---|---|---|---|---|")
    for name, part in parts.items():
        if args.only in (None, name):
            part(args.device)


if __name__ == "__main__":
    main()
