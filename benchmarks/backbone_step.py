"""Times a whole training step of a backbone beside PyTorch eager, once their gradients agree.

python benchmarks/backbone_step.py minilm --device cpu
python benchmarks/backbone_step.py resnet18 --device cuda --batch 128 [--half]

A step is forward, ArcFace loss, backward and Adagrad. minilm trains the last block of
all-MiniLM-L6-v2 on cached inputs; resnet18 trains every weight, with frozen BatchNorm statistics.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from harness import clock
from torch.nn import functional

from arctune.autodiff import Builder, coverage, normalize
from arctune.graph.nodes import needed
from arctune.model.export import CENTRES
from arctune.train import step as steps
from arctune.train.head import Head
from arctune.train.optimisers import ParameterGroup
from arctune.train.optimisers.adagrad import MOMENT, Adagrad
from arctune.train.runners import StepRunner

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from autodiff import networks

CLASSES, SCALE, MARGIN, RATE = 100, 30.0, 0.2, 1e-4
LOSS_SCALE = 2.0**12
ROUNDS = 5

Gradients = dict[str, np.ndarray]


@dataclass
class Workload:
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    peer: torch.nn.Module
    width: int
    weights: dict[str, tuple[torch.nn.Parameter, bool]]  # The peer's, and whether it is transposed.


def resnet18(batch: int, size: int) -> Workload:
    peer, x = networks.resnet18(), torch.randn(batch, 3, size, size)
    model = normalize(networks.exported(peer, x[:1]))
    weights = {name: (weight, False) for name, weight in peer.named_parameters()}
    return Workload(model, {"x": x.numpy()}, peer, 512, weights)


class PooledBlock(torch.nn.Module):
    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        shares = (mask / mask.sum(1, keepdim=True))[:, None]
        return (shares @ self.block(hidden, mask))[:, 0]


def minilm(batch: int, size: int) -> Workload:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    whole = normalize(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
    hidden = [n.output[0] for n in whole.graph.node if n.op_type == "LayerNormalization"][-3]
    output = whole.graph.output[0].name
    b = Builder()
    b.input(hidden, np.float32, ["batch", "tokens", 384])
    b.input("attention_mask", np.int64, ["batch", "tokens"])
    for tensor in whole.graph.initializer:
        b.initializer(tensor.name, tensor)
    b.reserve(name for node in whole.graph.node for name in node.output)
    for node in needed(whole.graph.node, [output], given=[hidden]):
        b.add(node)
    mask = b.op("Unsqueeze", b.cast("attention_mask", np.float32), [1])
    shares = b.op("Div", mask, b.op("ReduceSum", mask, [2]))
    model = b.to_model([b.op("Squeeze", b.op("MatMul", shares, output), [1])])

    checkpoint = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    peer = PooledBlock(networks.MiniLM(load_file(checkpoint)).encoder.layer[-1])
    # The export drops the names of matrices, so pair the weights by value.
    by_value = {w.detach().t().numpy().tobytes(): (w, w.ndim == 2) for w in peer.parameters()}
    weights = {name: by_value[b.value(name).tobytes()] for name in coverage(model).trainable}
    rng = np.random.default_rng(0)
    lengths = rng.integers(size // 2, size + 1, (batch, 1))
    inputs = {
        hidden: rng.standard_normal((batch, size, 384), np.float32) / 2,
        "attention_mask": (np.arange(size) < lengths).astype(np.int64),
    }
    return Workload(model, inputs, peer, 384, weights)


WORKLOADS = {"minilm": (minilm, 32), "resnet18": (resnet18, 224)}


def our_runner(
    work: Workload, centres: np.ndarray, labels: np.ndarray, device: str, half: bool
) -> StepRunner:
    options = steps.StepOptions(len(labels), half=half, device=device)
    groups = [ParameterGroup((*work.weights, CENTRES), Adagrad(), RATE)]
    head = Head(CLASSES, SCALE, margin2=MARGIN)
    step = steps.build_step(work.model, head, centres.shape, groups, options)
    runner = StepRunner(
        step, centres.copy(), device, capture=False
    )  # as when finetune trains a backbone
    batch = work.inputs | {
        steps.LABELS: labels,
        steps.ROW_WEIGHTS: np.full(len(labels), 1 / len(labels), np.float32),
        steps.CONTROLS: np.ones(3, np.float32),
    }
    runner.load({name: np.repeat(x[None], runner.slots, axis=0) for name, x in batch.items()})
    return runner


class PeerStep:
    def __init__(
        self, work: Workload, centres: np.ndarray, labels: np.ndarray, device: str
    ) -> None:
        self.device, self.network = device, work.peer.to(device)
        self.inputs = [torch.tensor(x, device=device) for x in work.inputs.values()]
        self.labels = torch.tensor(labels, device=device)
        self.centres = torch.tensor(centres, device=device, requires_grad=True)
        self.optimizer = torch.optim.Adagrad(
            [*work.peer.parameters(), self.centres], RATE, eps=1e-6
        )
        self.scaler = torch.amp.GradScaler(device, LOSS_SCALE, enabled=device == "cuda")

    def loss(self, half: bool) -> torch.Tensor:
        with torch.autocast(self.device, torch.float16, enabled=half):
            embedding = functional.normalize(self.network(*self.inputs))
            cosines = (embedding @ functional.normalize(self.centres).T).float()
        target = cosines.gather(1, self.labels[:, None]).clamp(-1, 1).acos().add(MARGIN).cos()
        logits = cosines.scatter(1, self.labels[:, None], target) * SCALE
        return functional.cross_entropy(logits, self.labels)

    def run(self, half: bool) -> None:
        self.optimizer.zero_grad()
        if half:
            self.scaler.scale(self.loss(half)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.loss(half).backward()
            self.optimizer.step()


def peer_gradients(work: Workload, peer: PeerStep, half: bool, tf32: bool) -> Gradients:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    peer.optimizer.zero_grad()
    (peer.loss(half) * LOSS_SCALE).backward()
    return {
        name: (weight.grad.T if transposed else weight.grad).cpu().numpy() / LOSS_SCALE
        for name, (weight, transposed) in work.weights.items()
    }


def our_gradients(work: Workload, runner: StepRunner) -> Gradients:
    """Read back from a first Adagrad update, whose moments are their squares."""
    read = runner.executor.read
    before = {name: read(name) for name in work.weights}
    runner.run()
    return {
        name: np.sign(w - read(name)) * np.sqrt(read(name + MOMENT)) for name, w in before.items()
    }


def worst_error(found: Gradients, exact: Gradients) -> float:
    # Softmax ignores the keys' bias, so its gradient is only rounding.
    names = [name for name in exact if not name.endswith("key.bias")]
    norm = np.linalg.norm
    return float(np.max([norm(found[name] - exact[name]) / norm(exact[name]) for name in names]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, help="tokens, or pixels a side (default: 32, 224)")
    parser.add_argument("--half", action="store_true", help="mixed precision, on both sides")
    parser.add_argument("--channels-last", action="store_true", help="for PyTorch, on resnet18")
    args = parser.parse_args()
    make, default_size = WORKLOADS[args.model]
    work = make(args.batch, args.size or default_size)
    rng = np.random.default_rng(1)
    centres = rng.standard_normal((CLASSES, work.width), np.float32)
    labels = rng.integers(0, CLASSES, args.batch)

    peer = PeerStep(work, centres, labels, args.device)
    if args.channels_last:
        peer.network.to(memory_format=torch.channels_last)
        peer.inputs = [x.contiguous(memory_format=torch.channels_last) for x in peer.inputs]
    runner = our_runner(work, centres, labels, args.device, args.half)
    # Each Relu that rounding flips changes a whole term, so in TF32 (on for both sides) and
    # in float16 the yardstick is PyTorch's own distance from its full float32 result.
    exact = peer_gradients(work, peer, half=False, tf32=False)
    peer_error = worst_error(peer_gradients(work, peer, args.half, tf32=True), exact)
    error = worst_error(our_gradients(work, runner), exact)
    if not error < 0.01 + 1.5 * peer_error:
        sys.exit(f"the gradients are off by {error:.1e}, and PyTorch's by {peer_error:.1e}")

    contenders = {"arctune": runner.run, "torch eager": lambda: peer.run(args.half)}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):  # In turns, so that a drift of the machine hits both.
        for name, run in contenders.items():
            times[name].append(clock.wall_time("cpu", run) / 1000)
    ours, theirs = (statistics.median(values) for values in times.values())
    print(
        f"{args.model}, batch {args.batch}, size {args.size or default_size}, {args.device}, "
        f"{'float16' if args.half else 'float32'}: arctune {ours:.2f} ms, torch eager "
        f"{'channels last ' * args.channels_last}"
        f"{theirs:.2f} ms, ratio {ours / theirs:.2f}; worst gradient error {error:.1e} "
        f"(torch {peer_error:.1e})"
    )


if __name__ == "__main__":
    main()
