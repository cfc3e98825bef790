from manual.stand_ins import common


def prepare():
    common.text_backbone("Xenova/all-MiniLM-L6-v2")
    for name in ("train.csv", "test.csv", "new.csv"):
        common.texts(name)
    return common.arrays()
