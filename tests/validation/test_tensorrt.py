"""The TensorRT back end. Only its last test executes an engine."""

import numpy as np
import pytest

import arctune
from arctune import tensorrt
from arctune.ops import reference
from arctune.runtime import native
from support import every_op
from support.backends import parse_model
from trt.conftest import builder, engines, trt  # noqa: F401

_MODEL = "g (T[n, 9] x) => (T[n, 9] y) {p = ai.arctune.Softmax(x) y = Neg(p)}"


@pytest.fixture
def stand_in(builder, trt, monkeypatch):  # noqa: F811
    """Real engines are built and their outputs listed; NumPy, times `factor`, executes them."""

    class Runner:
        factor, outputs = 1, []

        def __init__(self, engine, device):
            assert isinstance(engine, bytes)
            self.names = Runner.outputs[-1]

        def run(self, feeds):
            p = (reference.softmax(feeds["x"]) * self.factor).astype(np.float32)
            return {name: {"p": p, "y": -p}[name] for name in self.names}

    def build_engine(model, shapes, configure):
        def watch(network, config):
            configure(network, config)
            assert not config.get_flag(trt.BuilderFlag.TF32)
            Runner.outputs.append([network.get_output(i).name for i in range(network.num_outputs)])

        return build(model, shapes, configure=watch)

    build = tensorrt.build_engine
    monkeypatch.setattr(tensorrt, "build_engine", build_engine)
    monkeypatch.setattr(tensorrt, "Runner", Runner)
    ask = native.ask
    monkeypatch.setattr(native, "ask", lambda *a: None if a[0] == "check_cuda" else ask(*a))
    return Runner


def test_engines_are_built_for_the_outputs_and_for_the_nodes(stand_in):
    model = parse_model(_MODEL.replace("T", "float"))
    stand_in.factor = 1.001
    outcome = arctune.validate(model, backends=["tensorrt"]).backends["tensorrt"]
    assert stand_in.outputs[1:] == [["y"], ["y", "p"]], outcome
    assert (outcome.status, outcome.first_divergence.tensor) == ("differs", "p")


def test_float64_is_named_as_unsupported(stand_in):
    result = arctune.validate(parse_model(_MODEL.replace("T", "double")), backends=["tensorrt"])
    assert "has no float64" in result.backends["tensorrt"].reason
    assert result.verdict == "inconclusive"


@pytest.mark.gpu
def test_all_ops_in_an_engine(engines):  # noqa: F811
    result = arctune.validate(every_op.model(), backends=["tensorrt"])
    assert result.ok, f"\n{result}"
