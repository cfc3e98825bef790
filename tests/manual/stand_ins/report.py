import numpy as np

from support.training import blobs


def prepare():
    x, _ = blobs(40)
    return {"embeddings": x, "labels": np.arange(40) % 4, "queries": x[:5], "gallery": x[5:]}
