"""Tensors of more than 2^31 elements, whose last row lies past every 32-bit offset."""

import numpy as np
import pytest

import arctune
from arctune.runtime import DeviceArray, native
from support import cases
from support.compare import assert_outputs, assert_same_bits

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 32769, 65536
CHECKED = [0, ROWS - 2, ROWS - 1]


def address(array, row=0):
    row_bytes = array.dtype.itemsize * int(np.prod(array.shape[1:]))
    return array.__cuda_array_interface__["data"][0] + row * row_bytes


def stretch(three):
    """A GPU array of ROWS rows whose CHECKED rows are these three; the rest repeat the first."""
    array, row_bytes = DeviceArray((ROWS, *three.shape[1:]), three.dtype), three[:1].nbytes
    native.run("cuda_copy", 0, address(array), three.ctypes.data, row_bytes)
    for filled in 2 ** np.arange(15):
        size = int(filled) * row_bytes
        native.run("cuda_copy", 0, address(array, int(filled)), address(array), size)
    native.run("cuda_copy", 0, address(array, ROWS - 2), three[1:].ctypes.data, 2 * row_bytes)
    return array


def read(array, rows=CHECKED):
    host = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for place, row in enumerate(rows):
        target = host[place : place + 1]
        native.run("cuda_copy", 0, target.ctypes.data, address(array, row), target.nbytes)
    return host


def run_stretched(case):
    inputs = [x if x is None else x.item() if x.size == 1 else stretch(x) for x in case.inputs]
    results = arctune.call(case.op, *inputs, outputs=case.outputs, **case.attrs)
    return [read(result) for result in (results if case.outputs > 1 else [results])]


def test_huge_rowwise_ops():
    """One test, so that parallel workers do not hold these tensors at the same time."""
    rng, shape = cases.generator(), (3, WIDTH)
    for kernel, make in cases.KERNELS.items():
        if not kernel.startswith(("shuffle", "sparse", "adagrad_master", "adamw")):
            case = make(rng, shape, np.float16)
            assert_outputs(case, run_stretched(case))
    inner = cases.softmax(rng, (3, 256, 256), np.float16, axis=1)
    assert_outputs(inner, run_stretched(inner))


def test_huge_ops_that_move_rows():
    case = cases.sparse_adagrad(cases.generator(), (3, WIDTH), np.float16)
    three, rows, grad, three_moments, rate = case.inputs[:5]
    x = stretch(three)

    out, order, _ = arctune.call("ShuffleBatch", x, 5)
    places = np.argsort(order.numpy())[CHECKED].tolist()
    assert_same_bits([read(out, places)], [three])
    assert_same_bits([read(out, [ROWS - 1])], [read(x, order.numpy()[-1:].tolist())])
    assert_same_bits([read(arctune.call("ShuffleBatchGrad", out, order))], [three])
    del out

    moment, named = stretch(three_moments), np.take(CHECKED, rows).tolist()
    grad = DeviceArray.from_numpy(grad)
    arctune.call("SparseAdagrad", x, named, grad, moment, rate.item(), out=(x, moment))
    assert_outputs(case, [read(x), read(moment)])
