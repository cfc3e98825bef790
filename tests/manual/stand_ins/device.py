import arctune
from manual.stand_ins import common


def prepare():
    arrays = common.arrays()
    arctune.finetune((arrays["x"], arrays["y"]), "model.onnx", tune="head", epochs=1)
    return arrays
