"""ShuffleBatch and its gradient. docs/ops.md defines the generator, which must never change."""

import math

import numpy as np
from numpy import uint64
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto

from arctune.graph.function_body import (
    Body,
    Value,
    integer_or,
    last_positions,
    product,
)
from arctune.ops.arrays import check_range
from arctune.ops.description import (
    FLOATS,
    INDICES,
    INT64,
    Attribute,
    Axes,
    Input,
    Op,
    Output,
    Rows,
    like,
)
from arctune.ops.hints import Demand, Hints, Use
from arctune.ops.node import node_of

SORTED_ROWS = 256
"""Up to this many rows are ordered by random keys; more go through the Feistel network."""
ROUNDS = 12
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), 31)
MIX32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), 16)

Words = NDArray[np.uint64]


def shuffle_batch(
    x: str,
    seed: str | None = None,
    *,
    out: str,
    shuffle_idx: str,
    seed_out: str,
    startup_seed: int = 0,
    name: str | None = None,
) -> NodeProto:
    """out[i] = x[shuffle_idx[i]], for the permutation of `seed`, or else of `startup_seed`."""
    outputs = [out, shuffle_idx, seed_out]
    return node_of(SHUFFLE_BATCH, [x, seed], outputs, name, startup_seed=startup_seed)


def shuffle_batch_grad(
    dout: str, shuffle_idx: str, *, dx: str, name: str | None = None
) -> NodeProto:
    """dx[shuffle_idx[i]] = dout[i]."""
    return node_of(SHUFFLE_BATCH_GRAD, [dout, shuffle_idx], [dx], name)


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


def _as_rows(x: NDArray) -> NDArray:
    return x if x.ndim == 1 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def shuffle_batch_reference(
    x: ArrayLike, seed: ArrayLike | None = None, *, startup_seed: int = 0
) -> tuple[NDArray, NDArray[np.int64], NDArray[np.int64]]:
    """Out, in the type of X, then ShuffleIdx and SeedOut."""
    x = np.asarray(x)
    start = int(np.asarray(startup_seed if seed is None else seed).item())
    rows = _as_rows(x)
    order = permutation(start, len(rows))
    return rows[order].reshape(x.shape), order, np.array([next_seed(start)], np.int64)


def shuffle_batch_grad_reference(dout: ArrayLike, shuffle_idx: ArrayLike) -> NDArray:
    """dX, in the type of dOut."""
    dout, order = np.asarray(dout), np.asarray(shuffle_idx)
    rows = _as_rows(dout)
    check_range("ShuffleBatchGrad", "ShuffleIdx", order, len(rows))
    named, from_end = np.unique(order[::-1], return_index=True)
    dx = np.zeros_like(rows)
    dx[named] = rows[::-1][from_end]
    return dx.reshape(dout.shape)


def _mix_body(z: Value, steps: tuple[tuple[int, int], tuple[int, int], int], bits: int) -> Value:
    for shift, factor in steps[:2]:
        z = ((z ^ (z >> uint64(shift))) * uint64(factor)) & uint64(2**bits - 1)
    return z ^ (z >> uint64(steps[2]))


def _draw(state: Value, positions: Value | np.ndarray) -> Value:
    steps = state.body.Add(positions, 1).to(TensorProto.UINT64)
    return _mix_body(state + steps * uint64(GOLDEN_GAMMA), MIX64, 64)


def _sort_by_keys(b: Body, state: Value, count: Value) -> Value:
    keys = (_draw(state, b.Range(0, count, 1) + 1) >> uint64(11)).to(TensorProto.INT64)
    # One key more, the largest, keeps TopK away from an empty tensor.
    padded = b.Concat(keys, [2**53], axis=0)
    order = b.ops("TopK", [padded, padded.shape()], 2, largest=0)[1]
    return b.Slice(order, [0], count.reshape([1]))


def _feistel(b: Body, state: Value, count: Value) -> Value:
    # The least power of 2 whose square is at least count.
    powers = 2 ** np.arange(32, dtype=np.int64)
    low_size = b.Gather(
        powers, b.ReduceSum(b.Less(powers**2, count).to(TensorProto.INT64), keepdims=0)
    )
    high_size = ((count + low_size - 1) / low_size).to(TensorProto.UINT64)
    low_size = low_size.to(TensorProto.UINT64)
    all_keys = _draw(state, np.arange(1, ROUNDS + 1)) >> uint64(32)
    keys = [b.Gather(all_keys, position) for position in range(ROUNDS)]

    def step(order: Value) -> tuple[Value, Value]:
        # A finished entry is kept as -1 - x, so that the first pass needs no case of its own.
        x = order.to(TensorProto.UINT64)
        low, high = x % low_size, x / low_size
        for low_key, high_key in zip(keys[::2], keys[1::2], strict=True):
            low = (low + _mix_body(high ^ low_key, MIX32, 32)) % low_size
            high = (
                high + (_mix_body(low ^ high_key, MIX32, 32) * high_size >> uint64(32))
            ) % high_size
        x = (high * low_size + low).to(TensorProto.INT64)
        order = b.Where(order < 0, order, b.Where(x < count, -x - 1, x))
        return b.ReduceMax(order, keepdims=0) > -1, order

    return -b.repeat(step, b.Range(0, count, 1)) - 1


def _as_matrix(b: Body, x: Value) -> Value:
    shape = x.shape()
    split = b.Max(shape.shape() - 1, 1)
    rows, width = b.Slice(shape, [0], split), b.Slice(shape, split, shape.shape())
    return x.reshape(product(b, rows), product(b, width))


def shuffle_batch_body(b: Body, x: Value, seed: Value) -> list[Value]:
    start = integer_or(b, seed, b.integer_attribute("startup_seed"))
    state = _mix_body(start.to(TensorProto.UINT64), MIX64, 64)
    rows = _as_matrix(b, x)
    count = b.Gather(rows.shape(), 0)
    order = b.branch(
        count > SORTED_ROWS,
        lambda: _feistel(b, state, count),
        lambda: _sort_by_keys(b, state, count),
    )
    next_seed = (_draw(state, np.array([0])) >> uint64(1)).to(TensorProto.INT64)
    return [b.Gather(rows, order).reshape(x.shape()), order, next_seed]


def shuffle_batch_grad_body(b: Body, dout: Value, shuffle_idx: Value) -> list[Value]:
    rows = _as_matrix(b, dout)
    sources = last_positions(b, shuffle_idx.to(TensorProto.INT64), rows.shape(end=1))
    zeros = b.ConstantOfShape(b.Concat([1], rows.shape(start=1), axis=0)).to(dout)
    # A row that nothing names has source -1: the row of zeros.
    return [b.Gather(b.Concat(rows, zeros, axis=0), sources).reshape(dout.shape())]


class _Hints(Hints):
    acts_like = "Identity"

    def demands(self, use: Use) -> dict[str, Demand]:
        rows = math.prod(use.shape[:-1] or use.shape)
        return {"Seed": Demand("seed"), "ShuffleIdx": Demand("distinct", rows)}


SHUFFLE_BATCH = Op(
    name="ShuffleBatch",
    number=6,
    inputs={"X": Input(FLOATS + INDICES), "Seed": Input(INT64, optional=True)},
    outputs={
        "Out": Output(like("X"), [Axes("X")]),
        "ShuffleIdx": Output(INT64, [Rows("X")]),
        "SeedOut": Output(INT64, [1], may_share="Seed"),
    },
    attributes={"startup_seed": Attribute(0)},
    builder=shuffle_batch,
    reference=shuffle_batch_reference,
    body=shuffle_batch_body,
    hints=_Hints(),
)
SHUFFLE_BATCH_GRAD = Op(
    name="ShuffleBatchGrad",
    number=7,
    inputs={"dOut": Input(FLOATS + INDICES), "ShuffleIdx": Input(INDICES)},
    outputs={"dX": Output(like("dOut"), [Axes("dOut")])},
    builder=shuffle_batch_grad,
    reference=shuffle_batch_grad_reference,
    body=shuffle_batch_grad_body,
    hints=_Hints(),
)
