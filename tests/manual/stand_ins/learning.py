from manual.stand_ins import common


def prepare():
    common.text_classifier("intents.onnx")
    common.texts("corrections.csv", rows=4)
