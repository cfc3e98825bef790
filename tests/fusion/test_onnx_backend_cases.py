"""The ONNX project's own test cases, optimised and run on arctune's kernels."""

import importlib
import pkgutil
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test.case.node as node_cases
import pytest

import arctune
from support.fusion import ours, reasons, run, run_kernels


def collect():
    for module in pkgutil.iter_modules(node_cases.__path__):
        if re.match("softmax|adagrad|negative_?log", module.name):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    wanted = re.compile("test_(softmax|adagrad|sce|nllloss)")
    return {case.name: case for case in node_cases._NodeTestCases if wanted.match(case.name)}


CASES = collect()
KERNELS = {"softmax": "Softmax", "adagrad": "Adagrad", "sce": "MarginCrossEntropy"}
WITH_LOGS = [name for name, case in CASES.items() if "sce" in name and case.model.graph.output[1:]]
EXPRESSIBLE = [name for name in CASES if "nllloss" not in name and name not in WITH_LOGS]


def family(name):
    return name.split("_")[1]


def check(name, runners):
    case = CASES[name]
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    if name in WITH_LOGS:
        del model.graph.output[1:]
    model = arctune.optimize(model, softmax="always").model
    assert {node.op_type for node in ours(model)} == {KERNELS[family(name)]}
    for inputs, outputs in case.data_sets:
        feeds = {v.name: np.asarray(x) for v, x in zip(model.graph.input, inputs, strict=True)}
        wanted = outputs[: len(model.graph.output)]
        for runner in runners:
            for got, expected in zip(runner(model, feeds), wanted, strict=True):
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol)


@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_case_passes_through_the_kernels(name):
    check(name, [run_kernels])


@pytest.mark.parametrize("name", EXPRESSIBLE[::5])
def test_case_passes_through_the_portable_bodies(name):
    check(name, [run])


@pytest.mark.parametrize("name", [name for name in WITH_LOGS if "log_prob" not in name])
def test_loss_alone_passes_through_the_kernels(name):
    """The cases of tiny losses, ties and wide gaps; the others repeat those above."""
    check(name, [run_kernels])


@pytest.mark.gpu
def test_cases_pass_on_cuda():
    for name in EXPRESSIBLE:
        if "expanded" not in name:  # They become the same nodes.
            check(name, [lambda model, feeds: run_kernels(model, feeds, "cuda")])


@pytest.mark.parametrize("name", sorted(CASES.keys() - set(EXPRESSIBLE)))
def test_other_cases_are_left(name):
    result = arctune.optimize(CASES[name].model)
    assert result.model == CASES[name].model
    if name in WITH_LOGS:
        assert re.search("log-probabilities are used too|computed anyway", reasons(result))
    elif "expanded" not in name:
        assert "not made by Log" in reasons(result)


def test_manual_states_the_counts():
    page = (Path(__file__).parents[2] / "docs" / "optimize.md").read_text()
    version = re.search(r"onnx (\d+\.\d+) has", page)[1]
    if not onnx.__version__.startswith(f"{version}."):
        pytest.skip(
            f"the manual counts the cases of onnx {version}, and this is {onnx.__version__}"
        )
    assert f"has {len(CASES)} " in page
    assert f"**{len(EXPRESSIBLE)} pass" in page
    for name, count in Counter(map(family, CASES)).items():
        passing = sum(family(each) == name for each in EXPRESSIBLE)
        assert re.search(rf"`test_{name}\*` \| {count} \| {passing} \|", page)
