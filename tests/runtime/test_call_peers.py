"""The direct call on the arrays and streams of PyTorch and CuPy."""

from types import SimpleNamespace

import numpy as np
import pytest

import arctune
from arctune.ops import reference


def import_torch(device):
    torch = pytest.importorskip("torch", reason="needs PyTorch as a peer")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors(device, dtype):
    torch = import_torch(device)
    x = torch.linspace(-4, 4, 35, device=device).reshape(5, 7).to(getattr(torch, dtype))[1:]
    expected = torch.softmax(x.double(), 0).to(x.dtype)
    if device == "cuda":
        torch.testing.assert_close(torch.from_dlpack(arctune.call("Softmax", x, axis=0)), expected)
    assert arctune.call("Softmax", x, axis=0, out=x) is x
    torch.testing.assert_close(x, expected)
    with pytest.raises(arctune.InputError, match=r"Softmax: X: .*detach"):
        arctune.call("Softmax", x.clone().requires_grad_())


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["dlpack", "named stream", "interface"])
def test_work_queued_on_another_stream_finishes_first(how):
    torch = import_torch("cuda")
    x, y = torch.zeros(2, 64, 1000, device="cuda")
    values = torch.randn_like(x)
    arctune.call("Softmax", x, out=y)  # A first call may wait for the whole device.
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(values)
        if how == "interface":
            interface = x.__cuda_array_interface__ | {"version": 3, "stream": side.cuda_stream}
            source = SimpleNamespace(__cuda_array_interface__=interface)
            target = SimpleNamespace(__cuda_array_interface__=y.__cuda_array_interface__)
            arctune.call("Softmax", source, out=target)
        else:
            arctune.call("Softmax", x, out=y, stream=side if how == "named stream" else None)
    torch.testing.assert_close(y, torch.softmax(values, 1))


@pytest.mark.gpu
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy", reason="needs CuPy as a peer")
    host = np.linspace(-4, 4, 35).reshape(5, 7)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = arctune.call("Softmax", cupy.asarray(host), stream=stream)
    for shared in (cupy.asarray(y), cupy.from_dlpack(y)):
        assert shared.data.ptr == y.__cuda_array_interface__["data"][0]
        np.testing.assert_allclose(shared.get(), reference.softmax(host), rtol=1e-12)
