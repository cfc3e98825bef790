"""The runner's pycuda buffers and graphs, around real kernels. Needs no TensorRT."""

import numpy as np
import pytest
from onnx import helper

from arctune import ArctuneError, InputError, runtime
from arctune.ops.table import OPS
from arctune.runtime import DeviceArray, native
from arctune.tensorrt.fields import Settings
from arctune.tensorrt.gpu import Buffer, Gpu
from arctune.tensorrt.layer import Layer
from support.backends import BFLOAT16
from support.compare import assert_outputs, assert_same_bits
from trt.nodes import make_case

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    pytest.importorskip("pycuda")
    device = Gpu(0)
    with device.current():
        yield device


def filled(gpu, value):
    buffer = Buffer(gpu, "x", value.dtype)
    buffer.write(value)
    return buffer


def launcher(gpu, case, inputs, outputs):
    """A function that enqueues the op as the Python adapter does."""
    wanted = {"plugin_outputs": np.array(2**case.outputs - 1)}
    layer = Layer(Settings(OPS[case.op], wanted))
    sources, targets = (
        [native.View(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.address) for x in side]
        for side in (inputs, outputs)
    )
    workspace = filled(gpu, np.zeros(layer.reserve_workspace(sources), np.uint8))
    native.run("prepare_cuda")
    return lambda: layer.enqueue(sources, targets, workspace.address, gpu.stream.handle)


def buffers_of(gpu, case):
    inputs = [filled(gpu, x) for x in case.feeds.values()]
    return inputs, [filled(gpu, np.zeros(*layout)) for layout in case.output_layouts()]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, np.int64])
def test_values_come_back_at_any_shape(gpu, dtype):
    buffer = Buffer(gpu, "x", np.dtype(dtype))
    for shape in [(), (0, 3), (300, 1001), (2, 3)]:
        value = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
        for given in (value, np.array(value, order="F"), DeviceArray.from_numpy(value)):
            buffer.write(np.zeros_like(value))
            buffer.write(given)
            assert_same_bits([buffer.read(), buffer.read(on_device=True).numpy()], [value, value])


def test_only_growing_moves_a_buffer(gpu):
    buffer = filled(gpu, np.zeros(100, "f"))
    address = buffer.address
    for size in (10, 100):
        buffer.write(np.ones(size, "f"))
        assert buffer.address == address


def test_pycuda_arrays_are_taken(gpu):
    value = np.arange(12, dtype="f").reshape(3, 4)
    buffer = Buffer(gpu, "x", value.dtype)
    buffer.write(pytest.importorskip("pycuda.gpuarray").to_gpu(value))
    np.testing.assert_array_equal(buffer.read(), value)


def test_torch_tensors_are_taken(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    value = torch.arange(12, device="cuda").reshape(3, 4).to(torch.bfloat16)
    buffer = Buffer(gpu, "x", BFLOAT16)
    buffer.write(value)
    assert torch.equal(torch.from_dlpack(buffer.read(on_device=True)), value)
    with pytest.raises(InputError, match="x: expected a contiguous"):
        buffer.write(value.T)


def test_values_that_would_be_lost_are_refused(gpu):
    buffer = filled(gpu, np.int32([1, 2]))
    for value in ([0.5, 1], [2**40, 1], ["a"], DeviceArray.from_numpy(np.int64([1, 2]))):
        with pytest.raises(InputError, match="x: expected"):
            buffer.write(value)
    assert buffer.read().tolist() == [1, 2]


def test_a_graph_sees_new_inputs(gpu):
    first, second = make_case("margin_grad", (6, 5000)), make_case("margin_grad", (6, 5000))
    second.inputs = [x[::-1] for x in second.inputs]
    inputs, outputs = buffers_of(gpu, first)
    replay = gpu.capture(launcher(gpu, first, inputs, outputs))
    assert not outputs[0].read().any()
    for case in (first, second):
        for buffer, value in zip(inputs, case.inputs, strict=True):
            buffer.write(value)
        replay()
        assert_outputs(case, [buffer.read() for buffer in outputs])


def test_state_is_fed_back_within_a_graph(gpu):
    case = make_case("adagrad", (30, 17))
    inputs, outputs = buffers_of(gpu, case)
    update = launcher(gpu, case, inputs, outputs)

    def step():
        update()
        outputs[0].enqueue_copy_to(inputs[0])
        outputs[1].enqueue_copy_to(inputs[2])

    replay = gpu.capture(step)
    for _ in range(3):
        replay()
        state = [inputs[0].read(), inputs[2].read()]
        assert_outputs(case, state)
        case.inputs[0], case.inputs[2] = state


def test_a_failed_capture_leaves_the_stream_usable(gpu):
    def fail():
        raise ArctuneError("refused")

    with pytest.raises(ArctuneError, match="refused"):
        gpu.capture(fail)
    assert filled(gpu, np.int64([7])).read().tolist() == [7]


def test_a_bad_label_is_raised_after_the_run(gpu):
    case = make_case("margin_loss", (4, 6))
    case.inputs[1][2] = 6
    launch = launcher(gpu, case, *(buffers := buffers_of(gpu, case)))
    runtime.clear_fault()
    launch()
    assert np.isnan(buffers[1][0].read()[2])
    with pytest.raises(InputError, match=r"Label\[2\] is out of range"):
        runtime.raise_fault()
