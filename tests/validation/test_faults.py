"""Planted faults are caught, and the node that holds each is named."""

import numpy as np
import onnx
import pytest

import arctune
from arctune.ops import reference
from arctune.validation import generate_inputs
from support import every_op, training
from support.backends import parse_model
from validation import models

_MARGIN = """g (float[n, 40] x, int64[n] label) => (float[n] loss) {
    cosines = Identity(x)
    loss = ai.arctune.MarginCrossEntropy<margin2 = %s>(cosines, label)
}"""


def culprit(result, backend):
    assert result.verdict == "mismatch", f"\n{result}"
    assert result.backends[backend].status == "differs", f"\n{result}"
    others = [o.status for name, o in result.backends.items() if name != backend]
    assert "differs" not in others, f"\n{result}"
    return result.backends[backend].first_divergence


@pytest.mark.parametrize("op", [op for op in models.OPS if op != "ShuffleBatch"])
def test_a_stored_body_that_is_off_by_one_part_in_ten_thousand(op):
    result = arctune.validate(models.tampered(models.one_op(op), op, 1.0001))
    assert culprit(result, "portable").op == f"ai.arctune.{op}"


@pytest.mark.parametrize(
    ("kind", "factor"), [("double", 1 + 1e-12), ("float16", 1.005), ("bfloat16", 1.04)]
)
def test_the_limit_follows_the_type(kind, factor):
    model = models.one_op("Softmax", kind)
    model = models.tampered(model, "Softmax", factor)
    assert culprit(arctune.validate(model), "portable").tensor == "y"


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_zeros_on_wide_rows(kind):
    model = models.tampered(models.one_op("Softmax", kind), "Softmax", 0)
    result = arctune.validate(model, shapes={"x": (1, 100_000)}, backends=["portable"])
    assert culprit(result, "portable").index == 0
    assert result.backends["portable"].outputs[0].error > 0.05


def test_a_first_step_whose_rate_is_off():
    """With moments of 0, only the learning rate decides how far a centre moves."""
    model = models.one_op("MarginHeadAdagrad")
    feeds = generate_inputs(model)
    feeds["m"][:] = 0
    inputs = (feeds | {"rate": feeds["rate"] * 1.001}).values()
    centres, _ = reference.margin_head_adagrad(*inputs)
    result = arctune.validate(model, feeds | {"w2": centres}, backends=["cpu"])
    assert result.backends["cpu"].status == "agrees"
    assert result.backends["expected"].outputs[0].wrong > np.sum(centres != feeds["w"]) / 3


def test_small_probabilities_are_checked_as_closely_as_large_ones(monkeypatch):
    models.plant(monkeypatch, "cpu", "p", "Max", 1e-20)
    result = arctune.validate(models.one_op("MarginCrossEntropy"))
    assert culprit(result, "cpu").tensor == "p"


@pytest.mark.parametrize("tensor", ["shuffled", "y", "dshuffled", "grad", "sparse_moment"])
def test_the_first_node_is_named_and_not_those_that_it_misleads(tensor, monkeypatch):
    models.plant(monkeypatch, "cpu", tensor, "Mul", 1.001)
    result = arctune.validate(every_op.model(), backends=["cpu"])
    divergence = culprit(result, "cpu")
    assert divergence.tensor == tensor
    assert tensor in every_op.model().graph.node[divergence.index].output
    assert str(divergence) in result.first_divergence


def test_nan_from_a_back_end(monkeypatch):
    models.plant(monkeypatch, "cpu", "y", "Mul", np.nan)
    result = arctune.validate(models.one_op("Softmax"))
    assert "got nan" in culprit(result, "cpu").detail
    assert result.backends["cpu"].outputs[0].error is None


def test_a_seed_that_is_off_by_one(monkeypatch):
    models.plant(monkeypatch, "cpu", "next", "Add", 1)
    assert culprit(arctune.validate(models.one_op("ShuffleBatch")), "cpu").tensor == "next"


def test_a_fault_that_the_outputs_hide():
    text = """g (float[n, 9] x) => (int64[n, 1] best) {
        p = ai.arctune.Softmax(x)
        best = ArgMax<axis = 1>(p)
    }"""
    result = arctune.validate(models.tampered(parse_model(text), "Softmax", 2))
    assert culprit(result, "portable").tensor == "p"
    assert result.backends["portable"].outputs[0].error == 0


def test_a_fault_deep_in_a_half_precision_network(monkeypatch):
    model = models.deep(np.float16)
    tensor = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"][5]
    models.plant(monkeypatch, "cpu", tensor, "Mul", 1.03)
    assert culprit(arctune.validate(model, backends=["cpu"]), "cpu").tensor == tensor


def test_a_fault_that_needs_two_nodes_together(monkeypatch):
    model = training.cnn()
    tensor = [node.output[0] for node in model.graph.node if node.op_type == "Relu"][1]
    models.plant(monkeypatch, "cpu", tensor, "Mul", 1.001, only_fused=True)
    divergence = culprit(arctune.validate(model, backends=["cpu"]), "cpu")
    assert divergence.tensor == tensor
    assert "fused" in divergence.detail


def test_a_stale_body_that_no_longer_loads():
    model = arctune.make_portable(models.one_op("Softmax"))
    model.functions[0].node[0].op_type = "Gone"
    result = arctune.validate(model)
    assert (result.verdict, result.backends["portable"].status) == ("mismatch", "failed")
    assert "Gone" in result.backends["portable"].reason


def test_a_node_that_would_abort_the_stock_runtime():
    model = arctune.make_portable(parse_model(_MARGIN % 0.5))
    del model.graph.node[1].output[1:]
    assert arctune.validate(model).backends["portable"].status == "failed"


def test_stored_bodies_run_beside_new_ones():
    model = models.tampered(every_op.model(), "Softmax", 1.01)
    del model.functions[-1]
    result = arctune.validate(model, backends=["portable"])
    assert culprit(result, "portable").op == "ai.arctune.Softmax"
    assert "none for SparseAdagrad" in result.backends["portable"].reason


def _spelled_out(after_acos):
    return parse_model(f"""g (float[n, 40] x, int64[n] label) => (float[n] loss)
        <int64[1] one = {{1}}, float margin = {{0.5}}, float scale = {{64}},
         float pi = {{3.1416}}> {{
        cosines = Identity(x)
        column = Unsqueeze(label, one)
        target = GatherElements<axis = 1>(cosines, column)
        angle = Acos(target)
        wider = Add(angle, margin)
        kept = {after_acos}
        moved = Cos(kept)
        marked = ScatterElements<axis = 1>(cosines, column, moved)
        logits = Mul(marked, scale)
        loss = SoftmaxCrossEntropyLoss<reduction = "none">(logits, label)
    }}""")


def test_against_the_original():
    original, fused = _spelled_out("Identity(wider)"), parse_model(_MARGIN % 0.5)
    result = arctune.validate(fused, against=original)
    assert result.ok, f"\n{result}"
    assert result.backends["original"].status == "agrees"

    result = arctune.validate(parse_model(_MARGIN % 0.5001), against=original)
    assert culprit(result, "original").index == 1


def test_an_original_that_differs_only_past_pi():
    result = arctune.validate(parse_model(_MARGIN % 0.5), against=_spelled_out("Min(wider, pi)"))
    assert culprit(result, "original").tensor == "loss"


def test_a_changed_weight_is_traced_to_its_node():
    model = training.cnn()
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "unit1.b.weight")
    weight.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.001, weight.name)
    )
    divergence = culprit(arctune.validate(model, against=training.cnn()), "original")
    assert weight.name in model.graph.node[divergence.index].input


@pytest.mark.parametrize(
    ("body", "inputs", "doubt"),
    [
        ("a = Abs(x) b = Neg(a) y = Sqrt(b)", None, "from the Sqrt node"),
        ("z = Sub(x, x) q = Div(z, z) b = IsNaN(q) y = Cast<to = 1>(b)", None, "'q' is all NaN"),
        ("y = ai.arctune.Softmax(x)", {"x": np.full((2, 3), np.nan)}, "no finite value"),
        ("y = ai.arctune.Softmax(x)", {"x": np.zeros((0, 3))}, "every output is empty"),
    ],
)
def test_comparing_nothing_is_no_pass(body, inputs, doubt):
    model = parse_model(f"g (float[n, 3] x) => (float[n, 3] y) {{{body}}}")
    result = arctune.validate(model, inputs)
    assert (result.verdict, result.ok) == ("inconclusive", False)
    assert doubt in result.doubts[0]
