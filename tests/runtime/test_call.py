"""The direct call's handling of arrays. The values are tested in tests/ops."""

import copy
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import arctune
from arctune import InputError
from arctune.ops import reference
from arctune.runtime import DeviceArray
from support.backends import BFLOAT16
from support.cases import generator

X = generator().uniform(-1, 1, (4, 6)).astype(np.float32)
LABEL = [0, 5, 2, 2]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


def send(array, device):
    return DeviceArray.from_numpy(array) if device == "cuda" else array.copy()


def fetch(array):
    return array.numpy() if isinstance(array, DeviceArray) else array


def assert_softmax(y, x=X):
    np.testing.assert_allclose(fetch(y), reference.softmax(x), rtol=1e-5)


def test_outputs_are_allocated_beside_the_inputs(device):
    x = send(X, device)
    loss = arctune.call("MarginCrossEntropy", x, LABEL, scale=4)
    same, softmax = arctune.call("MarginCrossEntropy", x, LABEL, scale=4, outputs=2)
    assert type(loss) is type(softmax) is type(x)
    expected = reference.margin_cross_entropy(X, LABEL, scale=4)
    for actual, wanted in [(loss, expected[0]), (same, expected[0]), (softmax, expected[1])]:
        np.testing.assert_allclose(fetch(actual), wanted, rtol=1e-5)
    assert arctune.call("Softmax", send(X[:0], device)).shape == (0, 6)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_adagrad_in_place_with_python_numbers(device, dtype):
    wide = X.astype(np.promote_types(dtype, np.float32))
    arrays = [X.astype(dtype), X[::-1].astype(dtype), abs(wide), 0.1, 2, wide]
    param, grad, moment, rate, scale, master = (
        send(x, device) if isinstance(x, np.ndarray) else x for x in arrays
    )
    results = arctune.call("Adagrad", param, grad, moment, rate, scale, master, out=(param, moment))
    assert len(results) == 3 and results[0] is param and results[1] is moment
    for actual, expected in zip(results, reference.adagrad(*arrays), strict=True):
        rtol = 4 * np.finfo(actual.dtype).eps
        np.testing.assert_allclose(fetch(actual), expected, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("wrapper", [OnlyDLPack, OldDLPack])
def test_dlpack_arrays_are_shared(device, wrapper):
    x = send(X, device)
    arctune.call("Softmax", wrapper(x), out=wrapper(x))
    assert_softmax(x)


@pytest.mark.parametrize(
    "x",
    [
        X.T,
        X[::-1, ::2],
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), "f4", offset=1),
        X[0].tolist(),
    ],
    ids=["transposed", "strided", "big-endian", "unaligned", "list"],
)
def test_numpy_inputs_of_any_layout(x):
    assert_softmax(arctune.call("Softmax", x), x)


def read_only():
    return np.frombuffer(X.tobytes(), np.float32).reshape(X.shape)


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ([X], {"out": np.empty((4, 5), "f4")}, r"Y: expected shape \[4, 6\], got \[4, 5\]"),
        ([X], {"out": np.empty((4, 6), "f8")}, "Y: expected float32, got float64"),
        ([X], {"out": np.empty((4, 6), ">f4")}, "Y: expected a float or integer array, got >f4"),
        ([X], {"out": np.empty((6, 4), "f4").T}, "Y: expected a contiguous"),
        ([X], {"out": read_only()}, "Y: expected a writable"),
        ([X], {"out": OnlyDLPack(read_only())}, "Y: expected a writable"),
        ([X], {"out": 3}, "Y: expected an array, got int"),
        ([X], {"out": (None, None)}, "expected at most 1 outputs"),
        ([X[1:]], {"out": X[:-1]}, "Y: expected a buffer of its own or that of X"),
        ([OnlyDLPack(X.T)], {}, "X: expected a contiguous"),
        (["text"], {}, "X: expected an array, got str"),
        ([np.array(["text"])], {}, "X: expected .*, got .*(string|U4)"),
        ([[[1.0], [1.0, 2.0]]], {}, "X: expected an array"),
        ([None], {}, "X: expected a tensor"),
        ([X, X], {}, "expected at most 1 inputs"),
        ([X], {"dim": 1}, "unknown attribute 'dim'"),
        ([X], {"outputs": 2}, "outputs: expected 1 to 1, got 2"),
        ([X], {"threads": 0}, "threads: expected at least 1"),
        ([X], {"stream": 7}, "stream: expected none"),
    ],
)
def test_bad_arguments(inputs, settings, message):
    with pytest.raises(InputError, match=f"Softmax: {message}"):
        arctune.call("Softmax", *inputs, **settings)


def test_output_may_not_overlap_another_input():
    x, moment = X.copy(), abs(X)
    with pytest.raises(InputError, match=r"Adagrad: ParamOut: .*overlaps Grad"):
        arctune.call("Adagrad", x, x, moment, 0.1, out=(x, moment))
    with pytest.raises(InputError, match=r"ShuffleBatch: Out: .*overlaps X"):
        arctune.call("ShuffleBatch", x, out=x)
    np.testing.assert_array_equal(x, X)


@pytest.mark.gpu
def test_arrays_must_share_a_device():
    with pytest.raises(InputError, match="dY: expected an array on cuda:0, got one on cpu"):
        arctune.call("SoftmaxGrad", DeviceArray.from_numpy(X), X)
    host = SimpleNamespace(__cuda_array_interface__=X.__array_interface__)
    with pytest.raises(InputError, match="Softmax: X: "):
        arctune.call("Softmax", host)


@pytest.mark.gpu
def test_device_array_lives_as_long_as_its_capsule():
    array = DeviceArray.from_numpy(X.astype(BFLOAT16))
    twin = copy.deepcopy(array)
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None
    np.testing.assert_array_equal(twin.numpy(), X.astype(BFLOAT16))
