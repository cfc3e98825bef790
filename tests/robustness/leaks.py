"""Repeats some work, and measures what the process keeps of it."""

import ctypes
import gc
import mmap
import os
import sys
import threading
from array import array
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

import numpy as np

import arctune
from arctune import runtime
from arctune.autodiff import Builder
from arctune.model.export import CENTRES
from arctune.train.head import Head
from arctune.train.runners import StepRunner
from arctune.train.step import CONTROLS, LABELS, ROW_WEIGHTS, StepOptions, build_step
from arctune.utils import threads
from robustness import all_ops
from support.backends import SessionBackend, parse_model
from support.training import adagrad_groups

_STRETCHES = 10
_LIBC = ctypes.CDLL(None)


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def can_measure():
    """glibc 2.33 counts the bytes in use, unless a sanitizer has replaced its allocator."""
    return hasattr(_LIBC, "mallinfo2") and not hasattr(_LIBC, "__asan_init")


def _device_bytes():
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == driver.cuCtxSynchronize() == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return total.value - free.value


def _usage():
    gc.collect()
    _LIBC.mallinfo2.restype = _Heap
    heap = _LIBC.mallinfo2().counts
    return {
        "heap bytes": heap[4] + heap[7],  # mapped blocks, and those of the arenas
        "Python objects": sys.getallocatedblocks(),
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE"),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "files": len(list(Path("/proc/self/fd").iterdir())),
    }


def growth(make_work, device, times, plant=None):
    """Of each resource over `times` calls of the work, after a tenth as many to warm up."""
    work, kept, on_device = make_work(device), [], []

    def stretch():
        for _ in range(times // _STRETCHES):
            work()
            if plant:
                plant(kept)
        on_device.append(_device_bytes() if device == "cuda" else 0)

    stretch()
    _usage()
    before = _usage()
    for _ in range(_STRETCHES):
        stretch()
    grown = {name: value - before[name] for name, value in _usage().items()}
    # Other processes move the GPU's count too, but only a leak adds the same again and again.
    steps = Counter(np.diff(on_device).tolist())
    usual = max(steps, key=lambda step: (steps[step], -abs(step)))
    return grown | {"device bytes": usual * _STRETCHES if steps[usual] > 2 else 0}


def training_step(device):
    """The trainer's own step, in a CUDA graph on a GPU."""
    rng, b = np.random.default_rng(0), Builder()
    weight = b.initializer("w", rng.standard_normal((6, 4), np.float32))
    network = b.to_model([b.op("MatMul", b.input("x", "f", ["n", 6]), weight)])
    centres, options = rng.standard_normal((5, 4), np.float32), StepOptions(4)
    step = build_step(
        network, Head(5, 8.0), centres.shape, adagrad_groups({"w": 0.01, CENTRES: 0.01}), options
    )
    threads.limit = 1  # a second would only spin
    runner = StepRunner(step, centres, device)
    window = {
        "x": rng.standard_normal((runner.slots, 4, 6), np.float32),
        LABELS: rng.integers(5, size=(runner.slots, 4)),
        ROW_WEIGHTS: np.full((runner.slots, 4), 0.25, np.float32),
        CONTROLS: np.ones((runner.slots, 3), np.float32),
    }
    steps = count()

    def work():
        if (done := next(steps)) % runner.slots == 0:
            assert done == 0 or np.isfinite(runner.losses()).all()
            runner.load(window)
        runner.run()

    return work


def run_of_every_op(device):
    """Shapes change from run to run, and one run in fifty is refused."""
    session = SessionBackend(device).open(all_ops.model(), threads=2)
    good = [all_ops.feeds(seed, 1 + seed % 3, 2 + seed % 5) for seed in range(49)]
    bad = good[0] | {"dloss": np.ones(99, np.float32)}
    feeds = cycle([*good, bad])

    def work():
        if (given := next(feeds)) is not bad:
            return session.run(None, given)
        with suppress(Exception):
            session.run(None, given)

    return work


def direct_call(device):
    x = np.full((4, 8), 0.125, np.float32)
    x = x if device == "cpu" else runtime.DeviceArray.from_numpy(x)
    labels = cycle([[0, 1, 2, 3], [0, 1, 2, 8]])

    def work():
        with suppress(arctune.InputError):
            arctune.call("MarginHead", x, x, next(labels), [1.0] * 4)

    return work


def session_life(device):
    """A session with threads of its own opens, runs every op and closes."""
    model, given = all_ops.model(), all_ops.feeds(0)
    return lambda: SessionBackend(device).open(model, threads=2).run(None, given)


def stock_session_life(device):
    """The same without arctune: what ONNX Runtime and NVIDIA's libraries keep by themselves."""
    model = parse_model("g (float[n, n] x) => (float[n, n] z) {y = MatMul(x, x) z = Softmax(y)}")
    backend, given = SessionBackend(device), {"x": np.ones((6, 6), np.float32)}
    return lambda: backend.open(model, threads=2, kernels=False).run(None, given)


def nothing(device):
    return lambda: None


def keep_a_block(kept):
    _LIBC.malloc(1)


def keep_four_bytes(kept):
    kept or kept.append(array("i"))
    kept[0].append(0)


def keep_an_object(kept):
    kept[:] = [tuple(kept)]


def keep_a_page(kept):
    kept.append(mmap.mmap(-1, 4096))
    kept[-1][0] = 1


def keep_a_file(kept):
    os.dup(2)


def keep_a_thread(kept):
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def keep_device_memory(kept):
    kept.append(runtime.DeviceArray((4096,), np.uint8, "cuda"))
