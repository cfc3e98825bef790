from manual.stand_ins import common, readme


def prepare():
    common.image_backbone("faces.onnx")
    common.images("photos")
    common.vectors("vectors.npz")
    return readme.prepare()
