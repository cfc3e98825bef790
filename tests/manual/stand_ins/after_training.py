from manual.stand_ins import common


def prepare():
    common.text_classifier("intents.onnx")
    for name in ("queries.csv", "test.csv", "validation.csv"):
        common.texts(name)
    common.texts("new_intents.csv", classes=["lost_pin"])
