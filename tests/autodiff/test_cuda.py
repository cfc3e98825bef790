"""Gradient graphs on the CUDA provider: the CPU's values, and no node left to the CPU."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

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
