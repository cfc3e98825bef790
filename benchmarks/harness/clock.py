"""Timing, and the memory floor."""

import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

_ROUNDS = 5
_ROUND_MICROSECONDS = {"cuda": 2_000, "cpu": 40_000}
_SLOW_MICROSECONDS = {"cuda": 15_000, "cpu": 500_000}  # a call this long is timed once
_CYCLES_TO_QUEUE_A_CALL = 3_000_000  # enough for a node with a hundred weights


def time_on(device: str, work: Work) -> float:
    """The median microseconds of one call: device time on a GPU, wall time on the CPU."""
    return _median(_device_round if device == "cuda" else _wall_round, work, device)


def wall_time(device: str, work: Work) -> float:
    return _median(_wall_round, work, device)


def copy_rate(device: str) -> float:
    """Bytes read and written in a microsecond by a copy that is far larger than the caches.

    The best of three, since a slow one would flatter every ratio to the floor.
    """
    source = torch.randn(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(time_on(device, lambda: target.copy_(source)) for _ in range(3))


def _median(run_round: Callable[[Work, int], float], work: Work, device: str) -> float:
    work()
    first = run_round(work, 1)
    if first > _SLOW_MICROSECONDS[device]:
        return first
    calls = max(1, min(10, round(_ROUND_MICROSECONDS[device] / first)))
    return statistics.median(run_round(work, calls) for _ in range(_ROUNDS))


def _device_round(work: Work, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the host queues the calls, so that no host overhead is counted.
    torch.cuda._sleep(_CYCLES_TO_QUEUE_A_CALL * (calls + 1))
    work()  # leaves the cache as full of unwritten lines as the last timed call will
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / calls


def _wall_round(work: Work, calls: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) * 1e6 / calls
