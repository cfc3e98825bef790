from manual.stand_ins import common


def prepare():
    common.image_backbone("backbone.onnx")
