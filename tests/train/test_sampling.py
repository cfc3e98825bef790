"""Which classes a sampled step sees."""

import numpy as np
import pytest

from arctune import runtime
from arctune.autodiff import Builder
from arctune.train.executor import NEXT, OrtExecutor
from arctune.train.fused_head import sample_classes


def sampler(batch, classes, rate, device):
    b = Builder()
    inputs = b.input("labels", np.int64, [batch]), b.input("seed", np.int64, [1])
    session = runtime.create_session(b.to_model(sample_classes(b, *inputs, classes, rate)), device)
    return lambda labels, seed: session.run(None, {"labels": labels, "seed": np.array([seed])})


@pytest.mark.parametrize(
    ("batch", "classes", "rate"), [(1, 2, 0.01), (40, 7, 0.5), (300, 5000, 0.1), (8, 100, 0.999)]
)
def test_rows_are_distinct_and_hold_the_batchs_classes(device, batch, classes, rate):
    draw, random = sampler(batch, classes, rate, device), np.random.default_rng(0)
    for labels in (random.integers(classes, size=batch), np.full(batch, classes - 1)):
        rows, places = draw(labels, 3)
        np.testing.assert_array_equal(rows[places], labels)
        named = rows[rows != -1]
        assert len(set(named)) == len(named)
        assert set(named) <= set(range(classes))
        assert len(rows) == batch + np.ceil(rate * max(classes, batch))


@pytest.mark.parametrize("classes", [50, 1000])
def test_consecutive_seeds_draw_every_other_class_equally_often(device, classes):
    draw, labels, rate, steps = sampler(4, classes, 0.2, device), np.array([7, 0, 7, 49]), 0.2, 400
    rows = np.concatenate([draw(labels, 2**40 + step)[0] for step in range(steps)])
    counts = np.bincount(rows[rows >= 0], minlength=classes)
    assert counts[labels].tolist() == [steps] * 4
    scores = (np.delete(counts, labels) - steps * rate) / np.sqrt(steps * rate * (1 - rate))
    assert np.abs(scores).max() < 5
    assert scores.std() == pytest.approx(1, abs=0.35)


@pytest.mark.gpu
def test_a_captured_graph_draws_from_a_million_classes_as_the_cpu_does():
    b, labels, classes = Builder(), np.arange(512) * 1953, 10**6
    inputs = b.input("labels", np.int64, [512]), b.input("seed", np.int64, [1])
    b.op("Identity", sample_classes(b, *inputs, classes, 0.1)[0], out="rows" + NEXT)
    buffers = {"labels": labels, "seed": np.array([0]), "rows": np.zeros(100512, np.int32)}
    executor = OrtExecutor(b.to_model(["rows" + NEXT]), buffers, "cuda", capture=True)
    on_cpu = sampler(512, classes, 0.1, "cpu")
    for seed in (1, 2, 3):
        executor.write("seed", np.array([seed]))
        executor.run()
        np.testing.assert_array_equal(executor.read("rows"), on_cpu(labels, seed)[0])
