import arctune
from manual.stand_ins import common


def prepare():
    common.images("photos")
    common.image_backbone(".cnn.onnx")
    arctune.finetune("photos", "faces.onnx", backbone=".cnn.onnx", tune="head", epochs=1)
