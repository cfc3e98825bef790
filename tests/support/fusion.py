"""Small models in ONNX's text format, and the comparison of a model with its optimised self."""

import numpy as np
import onnx
import onnx.parser

import arctune
from arctune.graph.nodes import all_nodes
from arctune.ops import DOMAIN
from arctune.runtime import create_session


def parse(text, opset=18, imports=""):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{imports}]> {text}')


def ours(model):
    return [node for node in all_nodes(model.graph.node) if node.domain == DOMAIN]


def run(model, feeds, device="cpu"):
    """In stock ONNX Runtime."""
    session = create_session(model, device, kernels=False, threads=1, tf32=False)
    return session.run(None, feeds)


def run_kernels(model, feeds, device="cpu"):
    """Without the portable bodies, so that nothing but a kernel can stand for an arctune node."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.functions[:]
    return create_session(bare, device, threads=1, tf32=False).run(None, feeds)


def assert_close(got, expected, tolerance=2e-5):
    for a, b in zip(got, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def optimized(model, *feeds, tolerance=2e-5, **options):
    """Optimises a model, and checks all that holds for every model."""
    before = model.SerializeToString()
    result = arctune.optimize(model, **options)
    assert model.SerializeToString() == before
    assert bool(result.fused) == bool(ours(result.model))
    if not result.fused:
        assert result.model == model
        return result
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    for each in feeds:
        expected = run(model, each)
        assert_close(run(result.model, each), expected, tolerance)
        assert_close(run_kernels(result.model, each), expected, tolerance)
    again = arctune.optimize(result.model, **options)
    assert not again.fused
    assert again.model == result.model
    return result


def margins(model):
    """margin1, margin2, margin3 and scale of the model's one arctune node."""
    (node,) = ours(model)
    assert node.op_type == "MarginCrossEntropy"
    values = {attribute.name: attribute.f for attribute in node.attribute}
    return tuple(values[name] for name in ("margin1", "margin2", "margin3", "scale"))


def op_types(model):
    return {node.op_type for node in all_nodes(model.graph.node) if node.domain != DOMAIN}


def reasons(result):
    return " | ".join(finding.detail for finding in result.left)
