"""The ops among other nodes in ONNX Runtime: shapes, streams, capture, threads, stored models."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import arctune
from arctune import runtime
from arctune.ops import reference
from arctune.ops.table import OPS
from support import cases, every_op
from support.backends import parse_model
from support.cases import KERNELS, generator
from support.compare import assert_outputs, assert_same_bits

FIXTURES = Path(__file__).parent / "fixtures"


def skip_where_runtime_cannot_infer(case):
    release, optional = runtime.import_onnxruntime().__version__, OPS[case.op].optional
    minor = int(release.split(".")[1])
    if (minor < 24 and optional & {*OPS[case.op].inputs}) or (
        minor < 28 and (case.described.variadic or optional & {*case.output_names})
    ):
        pytest.skip(f"ONNX Runtime {release} cannot infer shapes around optional tensors")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("portable", [False, True], ids=["plain", "portable"])
def test_output_shapes_are_known_when_the_session_opens(kernel, portable):
    case = KERNELS[kernel](generator(), (2, 3, 5), np.float16)
    skip_where_runtime_cannot_infer(case)
    model = case.model(static=True)
    for output in model.graph.output:
        model.graph.node.append(
            onnx.helper.make_node("Identity", [output.name], [output.name + "2"])
        )
        output.CopyFrom(onnx.ValueInfoProto(name=output.name + "2"))
    session = runtime.create_session(arctune.make_portable(model) if portable else model)
    shapes = [tuple(output.shape) for output in session.get_outputs()]
    assert shapes == [shape for shape, _ in case.output_layouts()]


def test_symbolic_dimensions_pass_through():
    model = parse_model("""g (float[batch, time, 7] x, int64[batch, time] label) => (a, b) {
        a = ai.arctune.MarginCrossEntropy(x, label)
        b = ai.arctune.Softmax(x) }""")
    shapes = [output.shape for output in runtime.create_session(model).get_outputs()]
    assert shapes == [["batch", "time"], ["batch", "time", 7]]


def test_inputs_of_unknown_rank(ort):
    case = cases.margin(generator(), (2, 3, 5), np.float32)
    model = case.model()
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.ClearField("shape")
    assert_outputs(case, ort.open(model).run(None, case.feeds))


def test_one_session_serves_changing_shapes(ort):
    session = ort.open(every_op.model())
    for seed, (rows, width) in enumerate([(6, 10), (300, 17), (0, 4), (2, 70000), (6, 10)]):
        feeds = every_op.feeds(seed, rows, width)
        every_op.assert_results(session.run(None, feeds), feeds)


@pytest.mark.parametrize("make", [cases.adagrad, cases.sparse_adagrad])
def test_weights_bound_as_input_and_output_are_updated_in_place(ort, make):
    case = make(generator(), (40, 33), np.float32, master=True)
    session, values = ort.open(case.model()), runtime.import_onnxruntime().OrtValue
    bound = {k: values.ortvalue_from_numpy(x.copy(), ort.device, 0) for k, x in case.feeds.items()}
    state = [bound[name.removesuffix("Out")] for name in case.output_names]
    binding = session.io_binding()
    for name, value in bound.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in zip(case.output_names, state, strict=True):
        binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)
    assert_outputs(case, [value.numpy() for value in state])


@pytest.mark.parametrize("name", ["every_op_v1.onnx", "every_op_v1_portable.onnx"])
def test_stored_models_run_on_our_kernels(device, name, tmp_path):
    session = runtime.create_session(FIXTURES / name, device, profile=tmp_path / "profile")
    feeds = every_op.feeds(1)
    every_op.assert_results(session.run(None, feeds), feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = {(e["args"]["op_name"], e["args"]["provider"]) for e in events if e["cat"] == "Node"}
    provider = session.get_providers()[0]
    assert ran == {(op, provider) for op in (*every_op.OPS, "Add")}


def test_stored_portable_model_runs_without_the_library(device):
    session = runtime.create_session(FIXTURES / "every_op_v1_portable.onnx", device, kernels=False)
    for rows in (6, 300):
        feeds = every_op.feeds(2, rows)
        every_op.assert_results(session.run(None, feeds), feeds)


@pytest.mark.gpu
def test_kernels_wait_their_turn_on_the_runtimes_stream():
    """The products take milliseconds; a kernel on another stream would read them unfinished."""
    model = parse_model("""g (float[n, n] x, float[n, n] w) => (float[n, n] z) {
        a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  d = MatMul(c, w)
        y = ai.arctune.Softmax(d)
        z = Neg(y) }""")
    session = runtime.create_session(model, "cuda", provider_options={"use_tf32": False})
    for seed in range(3):
        x = generator(seed).random((2048, 2048), np.float32) * 8
        (z,) = session.run(None, {"x": x, "w": np.eye(2048, dtype=np.float32)})
        np.testing.assert_allclose(-z, reference.softmax(x), rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6, 10), (2500, 9), (3, 50001), (2, 500003)], ids=str)
def test_captured_graph_sees_new_seeds_and_rates(shape):
    plain = runtime.create_session(every_op.model(), "cuda")
    captured = runtime.create_session(every_op.model(), "cuda", cuda_graph=True)
    values, binding = runtime.import_onnxruntime().OrtValue, captured.io_binding()
    feeds = every_op.feeds(0, *shape)
    inputs = {name: values.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}
    outputs = [values.ortvalue_from_numpy(x * 0, "cuda", 0) for x in plain.run(None, feeds)]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(captured.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(output.name, value)

    for seed in range(3):
        feeds = every_op.feeds(seed, *shape)
        for name, value in inputs.items():
            value.update_inplace(feeds[name])
        binding.synchronize_inputs()
        captured.run_with_iobinding(binding)
        results = [value.numpy() for value in outputs]
        assert_same_bits(results, plain.run(None, feeds), f"seed {seed}")
    every_op.assert_results(results, feeds)

    inputs["label"].update_inplace(np.full(shape[0], -1))
    binding.synchronize_inputs()
    captured.run_with_iobinding(binding)
    with pytest.raises(arctune.InputError, match=r"Label\[\d+\] is out of range"):
        runtime.raise_fault()
