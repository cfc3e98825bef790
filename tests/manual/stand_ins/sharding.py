from manual.stand_ins import common

RANKS = 2


def prepare():
    common.vectors("train.npz")
