from manual.stand_ins import common


def prepare():
    common.op_model("model.onnx")
