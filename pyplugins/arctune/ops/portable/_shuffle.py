"""Standard-ONNX bodies of ShuffleBatch and its gradient, bit for bit with arctune.ops._shuffle."""

import numpy as np
from numpy import uint64
from onnx import TensorProto

from arctune.ops._shuffle import GOLDEN_GAMMA, MIX32, MIX64, ROUNDS, SORTED_ROWS
from arctune.ops.portable._body import Body, Value
from arctune.ops.portable._indices import last_positions, product
from arctune.ops.portable._optional import integer_or

INT64, UINT64 = TensorProto.INT64, TensorProto.UINT64


def _mix(z: Value, steps: tuple[tuple[int, int], tuple[int, int], int], bits: int) -> Value:
    for shift, factor in steps[:2]:
        z = ((z ^ (z >> uint64(shift))) * uint64(factor)) & uint64(2**bits - 1)
    return z ^ (z >> uint64(steps[2]))


def _draw(state: Value, positions: Value | np.ndarray) -> Value:
    steps = state.body.Add(positions, 1).to(UINT64)
    return _mix(state + steps * uint64(GOLDEN_GAMMA), MIX64, 64)


def _sort_by_keys(b: Body, state: Value, count: Value) -> Value:
    keys = (_draw(state, b.Range(0, count, 1) + 1) >> uint64(11)).to(INT64)
    # One key more, the largest, keeps TopK away from an empty tensor.
    padded = b.Concat(keys, [2**53], axis=0)
    order = b.ops("TopK", [padded, padded.shape()], 2, largest=0)[1]
    return b.Slice(order, [0], count.reshape([1]))


def _feistel(b: Body, state: Value, count: Value) -> Value:
    # The least power of 2 whose square is at least count.
    powers = 2 ** np.arange(32, dtype=np.int64)
    low_size = b.Gather(powers, b.ReduceSum(b.Less(powers**2, count).to(INT64), keepdims=0))
    high_size = ((count + low_size - 1) / low_size).to(UINT64)
    low_size = low_size.to(UINT64)
    all_keys = _draw(state, np.arange(1, ROUNDS + 1)) >> uint64(32)
    keys = [b.Gather(all_keys, position) for position in range(ROUNDS)]

    def step(order: Value) -> tuple[Value, Value]:
        # A finished entry is kept as -1 - x, so that the first pass needs no case of its own.
        x = order.to(UINT64)
        low, high = x % low_size, x / low_size
        for low_key, high_key in zip(keys[::2], keys[1::2], strict=True):
            low = (low + _mix(high ^ low_key, MIX32, 32)) % low_size
            high = (high + (_mix(low ^ high_key, MIX32, 32) * high_size >> uint64(32))) % high_size
        x = (high * low_size + low).to(INT64)
        order = b.Where(order < 0, order, b.Where(x < count, -x - 1, x))
        return b.ReduceMax(order, keepdims=0) > -1, order

    return -b.repeat(step, b.Range(0, count, 1)) - 1


def _as_rows(b: Body, x: Value) -> Value:
    shape = x.shape()
    split = b.Max(shape.shape() - 1, 1)
    rows, width = b.Slice(shape, [0], split), b.Slice(shape, split, shape.shape())
    return x.reshape(product(b, rows), product(b, width))


def shuffle_batch(b: Body, x: Value, seed: Value) -> list[Value]:
    start = integer_or(b, seed, b.integer_attribute("startup_seed"))
    state = _mix(start.to(UINT64), MIX64, 64)
    rows = _as_rows(b, x)
    count = b.Gather(rows.shape(), 0)
    order = b.branch(
        count > SORTED_ROWS,
        lambda: _feistel(b, state, count),
        lambda: _sort_by_keys(b, state, count),
    )
    next_seed = (_draw(state, np.array([0])) >> uint64(1)).to(INT64)
    return [b.Gather(rows, order).reshape(x.shape()), order, next_seed]


def shuffle_batch_grad(b: Body, dout: Value, shuffle_idx: Value) -> list[Value]:
    rows = _as_rows(b, dout)
    sources = last_positions(b, shuffle_idx.to(INT64), rows.shape(end=1))
    zeros = b.ConstantOfShape(b.Concat([1], rows.shape(start=1), axis=0)).to(dout)
    # A row that nothing names has source -1: the row of zeros.
    return [b.Gather(b.Concat(rows, zeros, axis=0), sources).reshape(dout.shape())]
