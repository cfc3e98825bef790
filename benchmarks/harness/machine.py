"""The options that choose where a benchmark runs, and the set-up that follows from them."""

import argparse
import platform

import torch

from arctune.runtime import native
from harness import clock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--types", nargs="+", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--threads", type=int, default=2, help="on the CPU")
    parser.add_argument("--set", nargs="+", default=[], metavar="THRESHOLD=VALUE")


def prepare(args: argparse.Namespace) -> tuple[float, str]:
    """Returns the copy rate, and a line that names the machine."""
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    name = f"{platform.machine()}, {args.threads} threads"
    if args.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
        name = torch.cuda.get_device_name()
    for setting in args.set:
        threshold, value = setting.split("=")
        native.run("set_threshold", threshold.encode(), int(value))
    rate = clock.copy_rate(args.device)
    return rate, f"{name}: copy rate {rate / 1000:.0f} GB/s, PyTorch {torch.__version__}"
