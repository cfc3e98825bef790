"""ArcFace's loss and gradient in a PyTorch loop: arctune.torch against the spelled-out form.

Times are wall time, so they include Python and autograd.
usage: python benchmarks/pytorch.py [--device cuda] [--compile]
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from harness.clock import copy_rate, wall_time

import arctune.torch as at

SHAPES = [(128, 1_000), (128, 100_000), (512, 100_000), (512, 1_000_000)]


def spelled_out(cosines: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    cosines = cosines.float()
    target = torch.cos(cosines.gather(1, label[:, None]).acos() + 0.5)
    return F.cross_entropy(64 * cosines.scatter(1, label[:, None], target), label, reduction="none")


def gradient(loss, cosines: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(loss(cosines, label).mean(), cosines)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    args = parser.parse_args()
    losses = {"arctune": at.margin_cross_entropy, "eager": spelled_out}
    if args.compile:
        losses["compiled"] = torch.compile(spelled_out, dynamic=False)
    rate = copy_rate(args.device)
    print("torch", torch.__version__, "| microseconds: floor,", ", ".join(losses))
    for dtype in (torch.float32, torch.bfloat16):
        for rows, classes in SHAPES if args.device == "cuda" else SHAPES[:2]:
            cosines = torch.empty(rows, classes, device=args.device).uniform_(-0.9, 0.9)
            cosines = cosines.to(dtype).requires_grad_()
            label = torch.randint(classes, (rows,), device=args.device)
            runs = [partial(gradient, loss, cosines, label) for loss in losses.values()]
            torch.testing.assert_close(runs[0](), runs[1](), rtol=2e-2, atol=1e-7)
            floor = 3 * cosines.nbytes / rate  # a read forward; a read and a write backward
            times = [floor, *(wall_time(args.device, run) for run in runs)]
            print(f"{rows} x {classes:,} {dtype}:", *(f"{time:,.0f}" for time in times))


if __name__ == "__main__":
    main()
