import numpy as np
import onnx

from manual.stand_ins import common
from support.backends import parse_model


def prepare():
    common.op_model("model.onnx")
    text = "g (float[batch, 8] x) => (float[batch, 8] scores) {scores = Softmax(x)}"
    onnx.save(parse_model(text), "original.onnx")
    np.savez("batch.npz", x=np.eye(8))
