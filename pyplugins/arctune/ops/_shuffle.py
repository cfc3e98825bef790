"""The generator behind ShuffleBatch, as docs/ops.md defines it. It must never change."""

import numpy as np
from numpy.typing import NDArray

SORTED_ROWS = 256
"""Up to this many rows are ordered by random keys; more go through the Feistel network."""
ROUNDS = 12
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), 31)
MIX32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), 16)

Words = NDArray[np.uint64]


def _mix(z: Words, steps: tuple[tuple[int, int], tuple[int, int], int], bits: int) -> Words:
    for shift, factor in steps[:2]:
        z = ((z ^ (z >> np.uint64(shift))) * np.uint64(factor)) & np.uint64(2**bits - 1)
    return z ^ (z >> np.uint64(steps[2]))


def _draws(seed: int, count: int) -> Words:
    state = _mix(np.array([seed % 2**64], np.uint64), MIX64, 64)
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN_GAMMA)
    return _mix(state + steps, MIX64, 64)


def next_seed(seed: int) -> int:
    return int(_draws(seed, 1)[0]) >> 1


def permutation(seed: int, rows: int) -> NDArray[np.int64]:
    if rows <= SORTED_ROWS:
        return np.argsort(_draws(seed, rows + 1)[1:] >> 11, kind="stable").astype(np.int64)
    low_size = 1 << (((rows - 1).bit_length() + 1) // 2)
    high_size = -(-rows // low_size)
    keys = _draws(seed, ROUNDS + 1)[1:] >> 32
    order = np.arange(rows, dtype=np.uint64)
    pending = np.arange(rows)
    while pending.size:
        high, low = np.divmod(order[pending], low_size)
        for low_key, high_key in keys.reshape(-1, 2):
            low = (low + _mix(high ^ low_key, MIX32, 32)) % low_size
            high = (high + ((_mix(low ^ high_key, MIX32, 32) * high_size) >> 32)) % high_size
        order[pending] = high * low_size + low
        pending = pending[order[pending] >= rows]
    return order.astype(np.int64)
