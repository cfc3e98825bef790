"""Steps with the AdamW optimiser against a float64 model of them."""

import json
from pathlib import Path

import numpy as np
import pytest

from arctune.autodiff import Builder
from arctune.model.export import CENTRES
from arctune.runtime.executor import OrtExecutor
from arctune.train.head import Head
from arctune.train.optimisers import ParameterGroup
from arctune.train.optimisers.adamw import FIRST_MOMENT, SECOND_MOMENT, STEPS, AdamW
from arctune.train.runners import StepRunner
from arctune.train.step import CONTROLS, LABELS, ROW_WEIGHTS, StepOptions, build_step

ROWS, CLASSES, TOKENS, SCALE = 8, 5, 12, 8.0
SHAPES = {"table": (TOKENS, 6), "w": (6, 4), "bias": (4,), "gain": (1,), CENTRES: (CLASSES, 4)}
# With so large an epsilon, a gradient near 0 does not magnify its rounding, and clipping shows.
OPTIMISER = AdamW(weight_decay=0.5, epsilon=0.01)
GROUPS = [
    ParameterGroup(("table", "w", "bias", "gain"), OPTIMISER, 0.03),
    ParameterGroup((CENTRES,), OPTIMISER, 0.05),
]


def start():
    random = np.random.default_rng(0)
    return {name: np.array(random.normal(0.3, 0.5, shape), "f") for name, shape in SHAPES.items()}


def make_step(device, rows=ROWS, **options):
    b = Builder()
    table, w, bias, gain = (b.initializer(name, start()[name]) for name in GROUPS[0].names)
    hidden = b.op("MatMul", b.op("Gather", table, b.input("ids", np.int64, ["n"])), w)
    network = b.to_model([b.op("Add", b.op("Tanh", b.op("Mul", hidden, gain)), bias)])
    options = StepOptions(rows, device=device, fuse=False, **options)
    return build_step(network, Head(CLASSES, SCALE), SHAPES[CENTRES], GROUPS, options)


def make_window(steps):
    """Batches repeat some tokens and lack others. None has the last."""
    random = np.random.default_rng(1)
    return {
        "ids": random.integers(0, TOKENS - 1, (steps, ROWS)),
        LABELS: random.integers(0, CLASSES, (steps, ROWS)),
        ROW_WEIGHTS: np.full((steps, ROWS), 1 / ROWS, "f"),
        CONTROLS: np.c_[np.linspace(1, 0.5, steps), np.ones((steps, 2))].astype("f"),
    }


def train(step, window, device, capture=True):
    runner = StepRunner(step, start()[CENTRES], device, capture)
    assert runner.executor.captured == (capture and device == "cuda")
    runner.load(window)
    for _ in window["ids"]:
        runner.run()
    return runner.state()


def reference_loss(values, ids, labels, row_weights):
    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    embeddings = np.tanh(values["table"][ids] @ values["w"] * values["gain"]) + values["bias"]
    logits = SCALE * unit(embeddings) @ unit(values[CENTRES]).T
    return (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(ids)), labels]) @ row_weights


def central_differences(values, *batch):
    gradients = {name: np.zeros_like(value) for name, value in values.items()}
    for name, value in values.items():
        for index in np.ndindex(value.shape):
            for sign in (1, -1):
                value[index] += sign * 1e-6
                gradients[name][index] += sign * reference_loss(values, *batch) / 2e-6
                value[index] -= sign * 1e-6
    return gradients


def reference(window, clip=None, lazy=True):
    """The weights and their moments. If `lazy`, only a batch's own rows of the table change."""
    values = {name: value.astype(float) for name, value in start().items()}
    first, second = ({name: np.zeros(shape) for name, shape in SHAPES.items()} for _ in range(2))
    for t, (ids, *rest, controls) in enumerate(zip(*window.values(), strict=True), 1):
        gradients = central_differences(values, ids, *rest)
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        for group in GROUPS:
            for name in group.names:
                at = np.unique(ids) if lazy and name == "table" else ...
                g = gradients[name][at] * (min(1, clip / norm) if clip else 1)
                m = first[name][at] = 0.9 * first[name][at] + 0.1 * g
                v = second[name][at] = 0.999 * second[name][at] + 0.001 * g**2
                change = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + OPTIMISER.epsilon)
                change += OPTIMISER.weight_decay * values[name][at] * (values[name].ndim > 1)
                values[name][at] -= controls[0] * group.rate * change
    values |= {name + FIRST_MOMENT: value for name, value in first.items()}
    return values | {name + SECOND_MOMENT: value for name, value in second.items()}


def assert_state(got, expected, device, half=False):
    # A GPU multiplies float32 with 10 mantissa bits.
    tolerance = 3e-2 if half or device != "cpu" else 1e-4
    for name, value in expected.items():
        atol = tolerance * np.abs(value).max()
        np.testing.assert_allclose(got[name], value, rtol=0, atol=atol, err_msg=name)


@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
def test_steps_match_float64(device, half):
    window = make_window(4)
    got = train(make_step(device, half=half), window, device)
    assert_state(got, reference(window), device, half)
    assert got[f"{STEPS}0"] == got[f"{STEPS}1"] == 4
    np.testing.assert_array_equal(got["table"][-1], start()["table"][-1])


def test_accumulated_and_clipped_steps_match_float64(device):
    whole = make_window(2)
    halves = {name: value.reshape(4, 4) for name, value in whole.items() if name != CONTROLS}
    halves[CONTROLS] = np.array([[1, 1, 0], [1, 0, 1], [0.5, 1, 0], [0.5, 0, 1]], "f")
    got = train(make_step(device, rows=4, accumulate=True, clip=0.1), halves, device)
    assert_state(got, reference(whole, clip=0.1, lazy=False), device)
    assert got[f"{STEPS}0"] == 2


@pytest.mark.parametrize("bad", [0, 1])
def test_a_step_that_is_not_finite_changes_nothing_and_does_not_count(device, bad):
    window = make_window(3)
    window[ROW_WEIGHTS][bad, 2] = np.nan
    got = train(make_step(device), window, device)
    without = {name: np.delete(value, bad, 0) for name, value in window.items()}
    for name, value in train(make_step(device), without, device).items():
        np.testing.assert_array_equal(got[name], value, name)
    assert got[f"{STEPS}0"] == 2


def test_a_group_has_one_node_for_its_dense_weights_and_one_for_each_table():
    nodes = [node for node in make_step("cpu").model.graph.node if "AdamW" in node.op_type]
    assert sorted((node.op_type, len(node.output) // 3) for node in nodes) == [
        ("AdamW", 1),
        ("AdamW", 3),
        ("SparseAdamW", 1),
    ]


@pytest.mark.gpu
def test_captured_steps_equal_uncaptured_ones():
    step, window = make_step("cuda", half=True, clip=1.0), make_window(20)
    got, expected = (train(step, window, "cuda", capture) for capture in (True, False))
    for name, value in expected.items():
        np.testing.assert_array_equal(got[name], value, name)
    assert got[f"{STEPS}0"] > 10


@pytest.mark.gpu
def test_no_node_of_the_step_runs_on_the_cpu(tmp_path):
    step = make_step("cuda")
    buffers = {name: buffer.fresh() for name, buffer in step.buffers.items()}
    executor = OrtExecutor(step.model, buffers, "cuda", profile=tmp_path / "profile")
    executor.run()
    events = json.loads(Path(executor.session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    assert {node["provider"] for node in nodes} == {"CUDAExecutionProvider"}
    ops = {node["op_name"] for node in nodes}
    assert {"AdamW", "SparseAdamW"} <= ops and not ops & {"MemcpyFromHost", "MemcpyToHost"}
