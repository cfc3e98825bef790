import numpy as np
import onnx

from support.fusion import parse


def prepare():
    model = parse("""g(float[batch, 8] embeddings, int64[batch] labels) => (float loss)
        <int64[1] last = {1}, float margin = {0.5}, float scale = {64}> {
        unit = LpNormalization(embeddings) cosines = MatMul(unit, centres)
        column = Unsqueeze(labels, last) target = GatherElements<axis = 1>(cosines, column)
        angle = Acos(target) wider = Add(angle, margin) moved = Cos(wider)
        placed = ScatterElements<axis = 1>(cosines, column, moved) logits = Mul(placed, scale)
        loss = SoftmaxCrossEntropyLoss(logits, labels) }""")
    centres = np.random.default_rng(0).standard_normal((8, 20), np.float32)
    centres /= np.linalg.norm(centres, axis=0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(centres, "centres"))
    onnx.save(model, "arcface.onnx")
