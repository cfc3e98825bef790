"""Whole engines. These run wherever a TensorRT that supports the GPU is installed."""

import subprocess
import sys

import numpy as np
import pytest

import arctune
from arctune import InputError, runtime, tensorrt
from arctune.model.export import CENTRES
from arctune.runtime import DeviceArray
from arctune.train.runners import StepRunner
from support.backends import parse_model
from support.compare import assert_outputs, assert_same_bits
from train.test_step import make_step, make_window, start
from trt.nodes import MAKERS, make_case, profile_of, types_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engines")]


def outputs_of(runner, case):
    results = runner.run(case.feeds)
    return [results[name] for name in case.output_names]


@pytest.mark.parametrize("kind", MAKERS)
def test_every_op_matches_the_reference(adapter, kind):
    for dtype in types_of(kind):
        calls = [make_case(kind, shape, dtype) for shape in [(5, 33), (3, 9001), (70, 130)]]
        engine = tensorrt.build_engine(calls[0].model(), profile_of(*calls))
        runner = tensorrt.Runner(engine, cuda_graph=True)
        for case in calls:
            plain = outputs_of(runner, case)
            assert_outputs(case, plain)
            for _ in range(2):
                assert_same_bits(outputs_of(runner, case), plain, "replayed")


@pytest.mark.parametrize("order", [("cpp", "python"), ("python", "cpp")])
def test_an_engine_loads_with_the_other_adapter(use_adapter, order):
    case = make_case("margin_grad_only", (5, 33))
    use_adapter(order[0])
    engine = tensorrt.build_engine(case.model(static=True))
    use_adapter(order[1])
    assert_outputs(case, outputs_of(tensorrt.Runner(engine), case))


def test_a_saved_engine_runs_in_a_new_process(tmp_path):
    case = make_case("softmax", (5, 33))
    tensorrt.save_engine(tensorrt.build_engine(case.model(static=True)), tmp_path / "e.engine")
    np.save(tmp_path / "x.npy", case.inputs[0])
    code = """
import arctune, numpy as np
np.save("y.npy", arctune.tensorrt.Runner("e.engine").run({"X": np.load("x.npy")})["Y"])"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_outputs(case, [np.load(tmp_path / "y.npy")])


def test_an_int64_output_feeds_an_int64_add(adapter):
    model = parse_model("""g (float[4, 3] x, int64[4] k) => (int64[4] y) {
        out, order, seed = ai.arctune.ShuffleBatch(x)
        y = Add(order, k)}""")
    feeds = {"x": np.zeros((4, 3), "f"), "k": np.full(4, 2**40)}
    order = arctune.call("ShuffleBatch", feeds["x"])[1]
    result = tensorrt.Runner(tensorrt.build_engine(model)).run(feeds)["y"]
    assert_same_bits([result], [order + 2**40])


@pytest.mark.parametrize("in_place", [False, True])
def test_state_stays_on_the_gpu(adapter, in_place):
    case = make_case("sparse", (30, 17))
    engine = tensorrt.build_engine(case.model(static=True), in_place=in_place)
    feedback = {"ParamOut": "Param", "MomentOut": "Moment"}
    runner = tensorrt.Runner(engine, cuda_graph=True, feedback=feedback)
    for step in range(3):
        assert runner.run(None if step else case.feeds) == {}
        state = [runner.read("Param"), runner.read("Moment")]
        assert_outputs(case, state)
        case.inputs[0], case.inputs[3] = state


def test_gpu_arrays_go_in_and_out():
    case = make_case("softmax", (5, 33))
    runner = tensorrt.Runner(tensorrt.build_engine(case.model(static=True)))
    result = runner.run({"X": DeviceArray.from_numpy(case.inputs[0])}, on_device=True)
    assert_outputs(case, [result["Y"].numpy()])


def test_bad_feeds_are_explained_and_do_no_harm():
    case, larger = make_case("margin_loss", (4, 6)), make_case("margin_loss", (8, 6))
    runner = tensorrt.Runner(tensorrt.build_engine(case.model(), profile_of(case, larger)))
    for feeds, message in [
        ({}, "No value was given for the input Logits, Label"),
        ({"logits": 0}, "no input 'logits'"),
        ({"Logits": np.zeros((9, 6))}, r"a shape from \[4, 6\] to \[8, 6\]"),
        (case.feeds | {"Label": [0, 1, 6, 2]}, r"Label\[2\] is out of range"),
    ]:
        with pytest.raises(InputError, match=message):
            runner.run(feeds)
    assert_outputs(case, outputs_of(runner, case))


def test_the_trainers_step_equals_onnx_runtimes():
    results = []
    for device in ("cpu", "tensorrt"):
        runner = StepRunner(make_step(device=device), start()[CENTRES], device)
        runner.load(make_window(5))
        for _ in range(5):
            runner.run()
        results.append([runner.losses()[:5], *runner.state().values()])
    for expected, actual in zip(*results, strict=True):
        # Matrix products use TF32, which keeps 10 bits.
        np.testing.assert_allclose(actual, expected, atol=1e-2 * np.abs(expected).max())


def test_onnx_runtimes_provider_runs_a_plugin(trt, plugin_library):
    ort, provider = runtime.import_onnxruntime(), "TensorrtExecutionProvider"
    if trt.__name__ != "tensorrt" or provider not in ort.get_available_providers():
        pytest.skip("needs ONNX Runtime's TensorRT provider, and the TensorRT that it is built for")
    case, options = make_case("margin", (5, 33)), arctune.register(ort.SessionOptions())
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = case.model(static=True).SerializeToString()
    session = ort.InferenceSession(model, options, [(provider, tensorrt.provider_options())])
    assert_outputs(case, session.run(None, case.feeds))
