"""The permutation: fixed for ever, the same on every back end, and uniform."""

import collections
import math

import numpy as np
import pytest
from scipy import stats

import arctune
from support import cases
from support.backends import Case
from support.cases import generator
from support.compare import check

# Seed, rows, the start of ShuffleIdx, SeedOut. From the definition in docs/ops.md; never to change.
PINNED = [
    (0, 5, [1, 3, 4, 0, 2], 8147104208329303767),
    (1, 5, [3, 0, 1, 4, 2], 6915206964022700985),
    (-1, 8, [2, 4, 1, 5, 7, 0, 6, 3], 5961565333936754605),
    (42, 256, [56, 28, 143, 107, 120, 58, 235, 158], 5498226133080153140),
    (42, 257, [183, 226, 218, 187, 46, 19, 122, 16], 5498226133080153140),
    (9223372036854775807, 1025, [737, 216, 469, 182, 578, 487, 185, 625], 5139715528993969760),
    (
        -9223372036854775808,
        100003,
        [60683, 27755, 60226, 9378, 9040, 82248, 64507, 24615],
        3784225277324763993,
    ),
]
SIGNIFICANCE = 1e-3


@pytest.mark.parametrize(("seed", "rows", "start", "next_seed"), PINNED)
def test_pinned_permutations(backend, seed, rows, start, next_seed):
    x = np.arange(rows)
    for case in (
        Case("ShuffleBatch", [x, seed]),
        Case("ShuffleBatch", [x], {"startup_seed": seed}),
    ):
        out, order, seed_out = backend.run(case)
        assert (order[:8].tolist(), seed_out.tolist()) == (start, [next_seed])
        np.testing.assert_array_equal(out, order)
        np.testing.assert_array_equal(np.sort(order), x)


def test_every_back_end_draws_the_same_permutation(backend):
    for rows in [*range(6), 31, 32, 33, 255, 256, 257, 511, 512, 513, 1024, 1025, 4097, 65537]:
        for repeat in range(10 if rows < 6 else 1):
            check(backend, cases.shuffle(generator(rows, repeat), (rows, 1), np.int32))


def test_seed_overrides_startup_seed(backend):
    _, order, _ = backend.run(Case("ShuffleBatch", [np.arange(5), [0]], {"startup_seed": 1}))
    assert order.tolist() == PINNED[0][2]


@pytest.mark.parametrize("rows", [7, 5000])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 24])
def test_gradient_with_repeated_indices(backend, rows, width):
    check(backend, cases.shuffle_grad(generator(), (rows, width), np.float32, repeats=True))


def test_last_repeat_wins_and_unnamed_rows_are_zero(backend):
    (dx,) = backend.run(Case("ShuffleBatchGrad", [[1.0, 2.0, 3.0], np.int32([2, 0, 2])]))
    assert dx.tolist() == [2, 0, 3]


def permutations(rows, count, chained):
    """From the CPU kernel; the tests above tie every other back end to it."""
    x, seed = np.zeros((rows, 0), np.float32), np.array([0])
    orders = np.empty((count, rows), np.int64)
    for order in orders:
        _, _, seed_out = arctune.call("ShuffleBatch", x, seed, out=(None, order), threads=1)
        seed = seed_out if chained else seed + 1
    return orders


def assert_uniform(values, bins):
    assert stats.chisquare(np.bincount(values.ravel(), minlength=bins)).pvalue > SIGNIFICANCE


each_sequence = pytest.mark.parametrize("chained", [False, True], ids=["consecutive", "chained"])


@each_sequence
@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_small_shuffles_are_uniform_over_all_permutations(rows, chained):
    counts = collections.Counter(map(tuple, permutations(rows, 2400, chained).tolist()))
    assert len(counts) == math.factorial(rows)
    assert stats.chisquare(list(counts.values())).pvalue > SIGNIFICANCE


@each_sequence
@pytest.mark.parametrize("rows", [257, 512])
def test_large_shuffles_look_uniform(rows, chained):
    orders = permutations(rows, 3000, chained)
    places = np.broadcast_to(np.arange(rows), orders.shape)
    # Where rows go. Each row and column of the table has a fixed sum.
    table = np.bincount((places * rows + orders).ravel(), minlength=rows**2)
    statistic = stats.chisquare(table).statistic * (rows - 1) / rows
    assert SIGNIFICANCE < stats.chi2.sf(statistic, (rows - 1) ** 2) < 1 - SIGNIFICANCE
    # Rows that share half of their bits are what a weak Feistel network keeps together.
    for distance in (1, 32):
        assert_uniform((orders[:, distance:] - orders[:, :-distance]) % rows - 1, rows - 1)
    assert_uniform((orders[1:] - orders[:-1]) % rows, rows)
    # Some networks make only even permutations.
    parities = [np.count_nonzero(np.triu(order[:, None] > order)) % 2 for order in orders[:200]]
    assert_uniform(np.array(parities), 2)
