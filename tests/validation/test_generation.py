"""Generated inputs are valid for the nodes that they reach."""

import numpy as np
import pytest

import arctune
from arctune.ops import reference
from arctune.validation import generate_inputs
from support.backends import parse_model
from validation import models


def test_labels_through_reshape_and_cast_span_the_classes():
    text = """g (float[n, 4] x, float[n, 1] y) => (float[n] loss)
        <float[4, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3}, int64[1] flat = {-1}> {
        logits = MatMul(x, w)
        column = Cast<to = 7>(y)
        label = Reshape(column, flat)
        loss = ai.arctune.MarginCrossEntropy<margin2 = 0.0, scale = 1.0, ignore_index = 1>(
            logits, label)
    }"""
    labels = generate_inputs(parse_model(text), {"n": 50})["y"]
    assert (labels.shape, labels.dtype) == ((50, 1), np.float32)
    assert set(labels.ravel()) == {0, 1, 2}


def test_cosines_span_the_angles_and_one_row_is_ignored():
    x, label = generate_inputs(models.one_op("MarginCrossEntropy", "float16")).values()
    assert np.abs(x).max() <= 1
    assert np.sum(label == -100) == 1
    targets = x[label >= 0, label[label >= 0]]
    assert targets.min() < -0.9 < 0.9 < targets.max()


def test_no_label_is_ignored_if_another_node_would_index_with_it():
    text = """g (float[n, 5] x, int64[n] label, float[3] table) => (float[n] loss, float[n] w) {
        loss = ai.arctune.CrossEntropy(x, label)
        w = Gather(table, label)
    }"""
    assert set(generate_inputs(parse_model(text), {"n": 40})["label"]) == {0, 1, 2}


def test_wide_rows_are_peaked():
    shapes = {"n": 2, "d": 200_000}
    logits = generate_inputs(models.one_op("Softmax"), shapes)["x"]
    probabilities = generate_inputs(models.one_op("CrossEntropy"), shapes)["x"]
    for rows in (reference.softmax(logits), probabilities):
        np.testing.assert_allclose(rows.sum(1), 1, rtol=1e-4)
        assert rows.min() > 0
        assert rows.max(1).min() > 0.05


def test_the_optimisers_state():
    feeds = generate_inputs(models.one_op("Adagrad", "float16"))
    assert min(feeds["m"].min(), feeds["rate"], feeds["factor"]) > 0
    np.testing.assert_array_equal(feeds["w"], feeds["master"].astype(np.float16))

    feeds = generate_inputs(models.one_op("MarginHeadAdagrad"))
    assert len(set(feeds["rows"])) == 20 > feeds["label"].max()
    head = (feeds[name] for name in ("e", "w", "label", "dloss", "rows"))
    np.testing.assert_allclose(feeds["sums"], reference.margin_head(*head)[2], rtol=1e-6)


def test_permutations():
    order = generate_inputs(models.one_op("ShuffleBatchGrad"), {"n": 30})["order"]
    assert sorted(order) == list(range(30)) != list(order)


def test_token_ids_and_masks():
    text = """g (int64[n, t] ids, int64[n, t] attention_mask, float[7, 2] table)
        => (float[n, t, 2] y, float[n, t] kept) <int64 two = {2}> {
        shifted = Add(ids, two)
        y = Gather(table, shifted)
        kept = Cast<to = 1>(attention_mask)
    }"""
    ids, mask, _ = generate_inputs(parse_model(text), {"t": 9}).values()
    assert set(ids.ravel()) == set(range(5))
    assert mask[:, 0].all()
    assert not mask.all()
    assert (np.diff(mask) <= 0).all()


def test_a_dynamic_dimension_that_a_weight_fixes():
    text = """g (float[n, d] x) => (float[n, 1] y) <float[3, 1] w = {1, 2, 3}> {y = MatMul(x, w)}"""
    assert generate_inputs(parse_model(text))["x"].shape == (8, 3)
    with pytest.raises(arctune.InputError, match=r"MatMul.*--shape"):
        generate_inputs(parse_model(text), {"d": 4})


def test_floats_that_give_nan_are_drawn_again():
    text = "g (float[50] x) => (float[50] y) {t = Tanh(x) y = Log(t)}"
    assert generate_inputs(parse_model(text))["x"].min() > 0


def test_the_seed_decides():
    first, again, other = (generate_inputs(models.one_op("Softmax"), seed=s) for s in (3, 3, 4))
    assert np.array_equal(first["x"], again["x"])
    assert not np.array_equal(first["x"], other["x"])
