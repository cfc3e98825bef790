from manual.stand_ins import common
from support.training import blobs


def prepare():
    common.texts("train.csv")
    common.text_backbone("minilm")
    return dict(zip(("features", "labels"), blobs(), strict=True))
