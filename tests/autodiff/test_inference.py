"""What is known about a graph's values before it runs."""

import onnx.parser
import onnx.shape_inference
from onnx import TensorProto

from arctune.graph.shape_inference import Inference, sizes_of


def test_branches_that_hold_a_loss():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g(float[n, 8] x, int64[n] y, bool c, float s) => (float loss) {
        loss = If(c) <then_branch = a() => (float u) { z = Mul(x, s)
            u = SoftmaxCrossEntropyLoss(z, y) },
        else_branch = b() => (float v) { z = Exp(x) v = SoftmaxCrossEntropyLoss(z, y) }> }""")
    graph, known = onnx.shape_inference.infer_shapes(model).graph, Inference({"": 18}, {})
    for value in graph.input:
        known.declare(value.name, value.type.tensor_type.elem_type, sizes_of(value.type))
    known.add(graph.node[0])
    assert known.info["loss"] == (TensorProto.FLOAT, ())
