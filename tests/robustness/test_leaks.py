"""Long runs and many sessions leave the process as large as they found it."""

import pytest

from robustness import leaks
from robustness.effort import EFFORT
from support.isolation import isolated

pytestmark = pytest.mark.skipif(
    not leaks.can_measure(), reason="needs the allocator of glibc 2.33, and no sanitizer's"
)

# Whatever the number of calls: under a tenth of a byte for each of 100,000.
LIMITS = {
    "heap bytes": 8192,
    "Python objects": 500,
    "resident bytes": 2**21,
    "threads": 0,
    "files": 0,
    "device bytes": 0,
}


def growth(work, device, times, plant=None):
    grown = isolated(leaks.growth, work, device, times, plant)
    print(f"{times:,} x {work.__name__} on {device}: {grown}")
    return grown


def leaked(work, device, times, plant=None):
    grown = growth(work, device, times, plant)
    if (work, device) == (leaks.session_life, "cuda"):
        stock = growth(leaks.stock_session_life, device, times)
        grown = {name: amount - max(stock[name], 0) for name, amount in grown.items()}
    return {name: amount for name, amount in grown.items() if amount > LIMITS[name]}


@pytest.mark.parametrize(
    ("work", "quick", "thorough"),
    [
        (leaks.training_step, {"cpu": 100_000, "cuda": 20_000}, 100_000),
        (leaks.run_of_every_op, {"cpu": 10_000, "cuda": 5_000}, 100_000),
        (leaks.direct_call, {"cpu": 3_000, "cuda": 3_000}, 100_000),
        (leaks.session_life, {"cpu": 1_000, "cuda": 100}, 1_000),
    ],
    ids=["steps", "runs", "calls", "sessions"],
)
def test_nothing_leaks(work, quick, thorough, device):
    assert not leaked(work, device, quick[device] if EFFORT == 1 else thorough)


@pytest.mark.parametrize(
    ("plant", "times", "resource"),
    [
        (leaks.keep_a_block, 1_000, "heap bytes"),
        (leaks.keep_four_bytes, 3_000, "heap bytes"),
        (leaks.keep_an_object, 1_000, "Python objects"),
        (leaks.keep_a_page, 1_000, "resident bytes"),
        (leaks.keep_a_file, 10, "files"),
        (leaks.keep_a_thread, 10, "threads"),
    ],
)
def test_a_planted_leak_is_caught(plant, times, resource):
    assert resource in leaked(leaks.nothing, "cpu", times, plant)


@pytest.mark.gpu
def test_a_planted_leak_of_device_memory_is_caught():
    assert "device bytes" in leaked(leaks.nothing, "cuda", 5_120, leaks.keep_device_memory)
