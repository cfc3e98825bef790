"""Margin losses as PyTorch's two exporters write them."""

import numpy as np
import pytest

from support.fusion import (
    assert_close,
    margins,
    op_types,
    optimized,
    reasons,
    run,
    run_kernels,
)

torch = pytest.importorskip("torch", reason="needs PyTorch, to export the losses")

from support import margin_losses as forms  # noqa: E402

ARCFACE = (1, forms.MARGIN, 0, forms.SCALE)
MOVES = {
    forms.acos: ARCFACE,
    forms.acos_clamped: ARCFACE,
    forms.acos_epsilon: ARCFACE,
    forms.angle_sum: ARCFACE,
    forms.angle_sum_clamped: ARCFACE,
    forms.cosface: (1, 0, forms.MARGIN, forms.SCALE),
    forms.combined: (1.2, 0.3, 0.2, forms.SCALE),
}
PLACES = [
    *(forms.one_hot, forms.scattered_mask, forms.where),
    *(forms.scatter, forms.index_put, forms.labelled_rows),
]
# A batch of 12 is as large as the number of classes.
SETTINGS = [(12, None), (13, 6), (14, 1), (16, 12), (17, None), (20, 70)]


def feeds(batch, centres=None):
    """Random rows; with `centres`, some are close to their class's and some opposite it."""
    rng = np.random.default_rng(1)
    rows = batch or 40
    labels = rng.integers(12, size=rows)
    embeddings = rng.standard_normal((rows, 8), np.float32)
    if centres is not None:
        signs = rng.choice(np.float32([-3, 0, 3]), (rows, 1))
        embeddings += signs * centres.detach().numpy()[labels]
    return {"embeddings": embeddings, "labels": labels}


def check_fused(module, expected, batch=None, **options):
    model = forms.export(module, batch=batch, **options)
    result = optimized(model, feeds(batch, getattr(module, "centres", None)))
    assert margins(result.model) == pytest.approx(expected, rel=1e-6, abs=0)
    assert not result.left
    assert not op_types(result.model) & {"Acos", "Cos", "OneHot", "ScatterND", "NonZero"}
    return model, result.model


# Each formula is placed in three ways, and each way meets most opsets and batches.
TEXTBOOK = [
    (PLACES[(row + 2 * column) % 6], move, *SETTINGS[(row + column) % 6])
    for row, move in enumerate(MOVES)
    for column in range(3)
]


@pytest.mark.parametrize(("place", "move", "opset", "batch"), TEXTBOOK)
def test_textbook_forms(place, move, opset, batch):
    check_fused(forms.MarginLoss(place, move), MOVES[move], batch, dynamo=False, opset=opset)


def test_dynamo_exporter():
    pytest.importorskip("onnxscript")
    module = forms.MarginLoss(forms.one_hot, forms.angle_sum_clamped)
    check_fused(module, ARCFACE, batch=6, dynamo=True, opset=23)


def test_every_entry_through_its_angle():
    check_fused(forms.MarginLoss(forms.through_angles, None), ARCFACE, dynamo=False)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_class_weights_and_unlabelled_rows(reduction):
    options = {"reduction": reduction, "ignore_index": -1, "weight": torch.linspace(0.5, 2, 12)}
    module = forms.MarginLoss(forms.labelled_rows, forms.acos, **options)
    before, after = check_fused(module, ARCFACE, dynamo=False)
    given = feeds(None)
    given["labels"][::3] = -1
    assert_close(run_kernels(after, given), run(before, given))


@pytest.mark.parametrize("place", [forms.one_hot, forms.index_put])
@pytest.mark.parametrize(
    ("move", "words"),
    [(forms.past_pi, "fallback past π: below a cosine of -0.92"), (forms.easy_margin, "easy")],
)
def test_variants_are_left_and_named(place, move, words):
    result = optimized(forms.export(forms.MarginLoss(place, move), dynamo=False))
    assert not result.fused
    assert words in reasons(result)


def metric_loss(name):
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    torch.manual_seed(0)
    return getattr(losses, name)(num_classes=12, embedding_size=8)


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("CosFaceLoss", (1, 0, 0.35, 64)), ("NormalizedSoftmaxLoss", (1, 0, 0, 20))],
)
def test_metric_learning_losses(name, expected, batch):
    check_fused(metric_loss(name), expected, batch, dynamo=False, opset=17)


def test_metric_learning_through_dynamo():
    pytest.importorskip("onnxscript")
    loss = metric_loss("CosFaceLoss")
    loss.cast_types = lambda *_: None  # It assigns to `W.data`, which this exporter cannot trace.
    check_fused(loss, (1, 0, 0.35, 64), dynamo=True)


def test_soft_triple():
    result = optimized(forms.export(metric_loss("SoftTripleLoss"), dynamo=False), feeds(None))
    assert margins(result.model) == pytest.approx((1, 0, 0.01, 20))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ArcFaceLoss", "fallback past π"),
        ("SubCenterArcFaceLoss", "fallback past π"),
        ("SphereFaceLoss", "piecewise past π"),
        ("LargeMarginSoftmaxLoss", "piecewise past π"),
    ],
)
def test_metric_learning_variants_are_left_and_named(name, words):
    result = optimized(forms.export(metric_loss(name), dynamo=False))
    assert not result.fused
    assert words in reasons(result)


@pytest.mark.gpu
@pytest.mark.parametrize("move", [forms.acos_epsilon, forms.angle_sum_clamped])
def test_on_cuda(move):
    module = forms.MarginLoss(forms.scattered_mask, move, reduction="none")
    before, after = check_fused(module, ARCFACE, dynamo=False)
    given = feeds(None, module.centres)
    assert_close(run_kernels(after, given, "cuda"), run(before, given), 1e-4)
