"""Both sides of every dispatch threshold that the library lists, and each regime on its own."""

import platform

import ml_dtypes
import numpy as np
import pytest

from arctune.runtime import native
from support import cases
from support.backends import FLOATS, thresholds
from support.cases import KERNELS, generator
from support.compare import assert_outputs, assert_same_bits, check

# The kernels that reduce along a row, and how many row-sized inputs each reads.
ROW_KERNELS = {
    "softmax": 1,
    "softmax_grad": 2,
    "soft": 2,
    "margin_loss": 1,
    "margin": 1,
    "margin_grad": 1,
}

# Settings under which small tensors take the paths meant for large ones, and the reverse.
REGIMES = {
    "cpu": {
        "small tiles": {"tile_elements": 64, "task_elements": 1, "split_below_rows": 0},
        "shared rows": {"tile_elements": 64, "task_elements": 1, "split_below_rows": 2**30},
    },
    "cuda": {
        "warp": {"narrow_row_bytes": 0, "column_blocks": 1, "rank_sort_rows": 0},
        "block": {
            "warp_row_bytes": 16,
            "max_cluster": 1,
            "staged_thread_bytes": 16,
            "early_launch": 0,
        },
        "cluster": {"warp_row_bytes": 16, "block_row_bytes": 1024},
        "split": {"warp_row_bytes": 16, "max_cluster": 1, "max_block_row_bytes": 1024},
        "streamed": {"warp_row_bytes": 16, "streamed_percent": 0},
        "split, no lag": {"max_cluster": 1, "max_block_row_bytes": 1024, "split_lag_bytes": 0},
    },
}


def limits(backend, suffix):
    listed = native.describe()["thresholds"].items()
    return {v for k, v in listed if k.startswith(backend.device) and k.endswith(suffix)}


def in_every_regime(backend, case, **settings):
    """The case's outputs in each regime, by the regime's name."""
    results = {}
    for name, values in REGIMES[backend.device].items():
        with thresholds(**{f"{backend.device}.{key}": value for key, value in values.items()}):
            results[name] = backend.run(case, **settings)
    return results


def check_every_regime(backend, case, **settings):
    expected = case.reference()
    for name, results in in_every_regime(backend, case, **settings).items():
        assert_outputs(case, results, expected, note=f"in regime {name!r} with {settings}")


def test_widest_instruction_set_is_covered():
    if platform.machine() == "x86_64" and "avx512" not in native.describe()["isas"]:
        pytest.skip("this processor has no AVX-512, so no test ran those kernels")
    assert native.describe()["isa"] == native.describe()["isas"][-1]


@pytest.mark.parametrize("kernel", ROW_KERNELS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_row_widths(direct, kernel, dtype):
    """A row counts with its padding, so the sides include a cache line less."""
    per_element = dtype.itemsize * ROW_KERNELS[kernel]
    edges = limits(direct, "_elements") | {b // per_element for b in limits(direct, "_row_bytes")}
    for edge in sorted(edges):
        for width in {max(1, edge - 128 // dtype.itemsize - 1), edge - 1, edge, edge + 1}:
            check(direct, KERNELS[kernel](generator(kernel, width), (3, width), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ROW_KERNELS)
@pytest.mark.parametrize("direct", ["direct-cuda"], indirect=True)
def test_rows_that_fill_a_cluster(direct, kernel):
    (cluster,) = limits(direct, "max_cluster")
    for block_bytes in limits(direct, "block_row_bytes"):
        edge = cluster * block_bytes // (4 * ROW_KERNELS[kernel])
        for width in (edge - 65, edge + 1):
            check(direct, KERNELS[kernel](generator(kernel, width), (2, width), np.float32))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_soft_labels_on_tiny_and_zero_probabilities(direct, dtype):
    """These leave the fast form of the logarithm, in the midst of ordinary ones."""
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    for width in (8, 77, 1203, 17011):
        case = KERNELS["soft"](generator(width), (3, width), dtype)
        x, label = case.inputs
        x[0, 3], x[1, -1], x[2, 0] = 4 * tiny, 0, 0
        label[0, 3], label[1, -1], label[2, 0] = 0.5, 0.5, 0
        check_every_regime(direct, case)


@pytest.mark.parametrize("kernel", ROW_KERNELS)
def test_every_vector_and_lane_count(direct, kernel):
    for dtype in (np.float32, np.float16):
        for width in sorted({2**power + step for power in range(1, 11) for step in (-1, 0, 1)}):
            check(direct, KERNELS[kernel](generator(kernel, width), (5, width), dtype))


@pytest.mark.parametrize("kernel", KERNELS)
def test_row_counts_and_sizes(direct, kernel):
    for edge in limits(direct, "_rows"):
        for rows in (edge - 1, edge, edge + 1):
            shape = (rows, max(3, 70000 // edge))
            check(direct, KERNELS[kernel](generator(kernel, rows), shape, np.float32))
    for edge in limits(direct, "_elements"):
        for rows in (edge // 8 - 1, edge // 8, edge // 8 + 1):
            check(direct, KERNELS[kernel](generator(kernel, rows), (rows, 8), np.float32))


@pytest.mark.parametrize("kernel", [*ROW_KERNELS, "sparse_master"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_forced_regimes(direct, kernel, dtype):
    for shape, offset in [((9, 1), 0), ((70, 45), 0), ((5, 1203), 1), ((3, 17011), 3)]:
        case = KERNELS[kernel](generator(kernel, shape), shape, dtype)
        check_every_regime(direct, case, offsets=(offset,), in_place=bool(offset))


@pytest.mark.parametrize("make", [cases.softmax, cases.softmax_grad])
def test_forced_regimes_on_inner_axes(direct, make):
    for shape, dtype in [((2, 3001, 3), np.float32), ((3, 700, 72), np.float16)]:
        case = make(generator(shape), shape, dtype, 1)
        check(direct, case)
        check_every_regime(direct, case, in_place=True)


def test_masked_tiles_in_every_regime(direct):
    x = np.full((3, 30000), -np.inf, np.float32)
    x[0, -1], x[1, 0], x[2, 15000:15002] = -5, 80, 1
    expected = (np.isfinite(x) / np.isfinite(x).sum(1, keepdims=True)).astype(np.float32)
    for name, results in in_every_regime(direct, cases.Case("Softmax", [x])).items():
        assert_same_bits(results, [expected], name)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("direct", ["direct-baseline"], indirect=True)
def test_thread_count_does_not_change_the_bits(direct, kernel):
    for shape in [(200, 301), (2, 50001)]:
        case = KERNELS[kernel](generator(kernel), shape, np.float32)
        assert_same_bits(direct.run(case, threads=5), direct.run(case, threads=1), case)


def test_sort_of_many_tiles_and_three_digits(direct):
    check(direct, cases.sparse_adagrad(generator(), (70000,), np.float32, count=270000))
