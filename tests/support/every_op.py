"""One graph of the first ten ops, with standard nodes between them. It is stored, so it stays."""

import re

import numpy as np

from arctune.ops import reference
from arctune.ops.table import OPS as TABLE
from support.backends import parse_model

_TEXT = """
every_op (float[n, d] x, int64[n] label, int64[1] seed, float[n] dloss, float[n, d] moment,
          float rate) =>
         (float[n] loss, float[n] margin_loss, int64[1] next_seed, float[n, d] dense,
          float[n, d] dense_moment, float[n, d] sparse, float[n, d] sparse_moment) {
    shuffled, order, seed_out = ai.arctune.ShuffleBatch(x, seed)
    one = Constant<value = int64[1] {1}>()
    next_seed = Add(seed_out, one)
    y = ai.arctune.Softmax<axis = 1>(shuffled)
    loss = ai.arctune.CrossEntropy(y, label)
    dy = ai.arctune.CrossEntropyGrad(y, label, dloss)
    dshuffled = ai.arctune.SoftmaxGrad(y, dy)
    dx = ai.arctune.ShuffleBatchGrad(dshuffled, order)
    margin_loss = ai.arctune.MarginCrossEntropy<margin2 = 0.25, scale = 8.0>(x, label)
    dmargin = ai.arctune.MarginCrossEntropyGrad<margin2 = 0.25, scale = 8.0>(x, label, dloss)
    grad = Add(dx, dmargin)
    dense, dense_moment = ai.arctune.Adagrad(x, grad, moment, rate)
    sparse, sparse_moment = ai.arctune.SparseAdagrad<epsilon = 0.5>(x, order, grad, moment, rate)
}
"""
OPS = [op for op in TABLE if re.search(rf"arctune\.{op}\b", _TEXT)]


def model():
    return parse_model(_TEXT)


def feeds(seed, rows=6, width=10):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.uniform(-0.9, 0.9, (rows, width)).astype(np.float32),
        "label": rng.integers(width, size=rows),
        "seed": np.array([seed]),
        "dloss": rng.uniform(0.5, 1, rows).astype(np.float32),
        "moment": rng.uniform(0.5, 1, (rows, width)).astype(np.float32),
        "rate": np.array(rng.uniform(0.2, 1), np.float32),
    }


def assert_results(results, given):
    x, label, seed, dloss, moment, rate = given.values()
    shuffled, order, seed_out = reference.shuffle_batch(x, seed)
    y = reference.softmax(shuffled)
    dshuffled = reference.softmax_grad(y, reference.cross_entropy_grad(y, label, dloss))
    dmargin, loss = reference.margin_cross_entropy_grad(x, label, dloss, margin2=0.25, scale=8)
    grad = reference.shuffle_batch_grad(dshuffled, order) + dmargin
    np.testing.assert_array_equal(results[2], seed_out + 1)
    expected = [reference.cross_entropy(y, label), loss]
    expected += reference.adagrad(x, grad, moment, rate)[:2]
    expected += reference.sparse_adagrad(x, order, grad, moment, rate, epsilon=0.5)[:2]
    for actual, wanted in zip(results[:2] + results[3:], expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
