"""Gradient graphs on the CUDA provider: the CPU's values, and no node left to the CPU."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue

from autodiff import harness
from autodiff.cases import FAMILIES

pytestmark = pytest.mark.gpu

# The CUDA provider lacks these forward ops, so they stay on the CPU in inference too.
CPU_ONLY = {"Acos", "Asin", "Atan", "LpNormalization"}


@functools.cache
def seeds_of(case):
    return harness.seeds_for(harness.run(*harness.case_model(case, np.float32, dynamic=False)))


def joined(cases, dtype, device, dynamic=False):
    """All the cases' gradient graphs side by side, since a CUDA session is slow to start."""
    whole, all_feeds, owners = None, {}, []
    for number, case in enumerate(cases):
        model, feeds = harness.case_model(case, dtype, dynamic)
        part = harness.backward_model(model, feeds, device)
        seeds = [seed.astype(np.float32 if case.op == "Cast" else dtype) for seed in seeds_of(case)]
        for value in (*part.graph.input, *part.graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.dim_param += f"/{number}"
        for position, node in enumerate(part.graph.node):
            node.name = f"{case.op}:{position}"
        part = onnx.compose.add_prefix(part, f"{number}/")
        all_feeds |= {f"{number}/{k}": v for k, v in harness.with_seeds(feeds, seeds).items()}
        owners += [f"{name} of {case}" for name in feeds]
        if whole is None:
            whole = part
        else:
            whole.graph.MergeFrom(part.graph)
    return whole, all_feeds, owners


def nodes_on_cpu(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    placed = [event for event in events if "provider" in event.get("args", {})]
    assert placed
    on_cpu = [event for event in placed if event["args"]["provider"] == "CPUExecutionProvider"]
    return {(event["args"]["op_name"], event["name"]) for event in on_cpu}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize(
    ("dtype", "dynamic", "tolerance"),
    [(np.float32, False, 1e-4), (np.float32, True, 1e-4), (np.float16, False, 1e-2)],
)
def test_cuda_gives_the_cpu_values(family, dtype, dynamic, tolerance, tmp_path):
    cases = [case for case in family() if case.op != "Celu" or dtype == np.float32]
    reference, feeds, _ = joined(cases, np.float32, "cpu")
    expected = harness.run(reference, feeds)
    model, feeds, owners = joined(cases, dtype, "cuda", dynamic)
    session = harness.session(model, "cuda", profile=tmp_path / "profile")
    problems = []
    for owner, result, wanted in zip(owners, session.run(None, feeds), expected, strict=True):
        error = np.abs(result - wanted).max() if result.shape == wanted.shape else np.inf
        if not error <= tolerance * np.abs(wanted).max():
            problems.append(f"{owner} is off by {error:.1e}")
    if not dynamic:  # Dynamic sizes are computed on the CPU by design.
        problems += [
            f"{node} ran on the CPU" for node in nodes_on_cpu(session) if node[0] not in CPU_ONLY
        ]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_captured_graph_follows_its_inputs(family):
    cases = [case for case in family() if case.op not in CPU_ONLY]
    model, feeds, owners = joined(cases, np.float32, "cuda")
    expected = harness.run(model, feeds)

    def on_device(array):
        return OrtValue.ortvalue_from_numpy(array, "cuda", 0)

    session = harness.session(model, "cuda", cuda_graph=True)
    binding = session.io_binding()
    inputs = {name: on_device(np.ones_like(value)) for name, value in feeds.items()}
    outputs = [on_device(np.zeros_like(value)) for value in expected]
    for name, buffer in inputs.items():
        binding.bind_ortvalue_input(name, buffer)
    for value, buffer in zip(model.graph.output, outputs, strict=True):
        binding.bind_ortvalue_output(value.name, buffer)
    session.run_with_iobinding(binding)
    for name, buffer in inputs.items():
        buffer.update_inplace(feeds[name])
    session.run_with_iobinding(binding)
    wrong = [
        owner
        for owner, buffer, wanted in zip(owners, outputs, expected, strict=True)
        if not np.abs(buffer.numpy() - wanted).max() <= 1e-4 * np.abs(wanted).max()
    ]
    assert not wrong, "\n".join(wrong)
