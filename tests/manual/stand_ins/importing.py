import importlib.util
from pathlib import Path

from arctune import runtime
from manual.stand_ins import common


def prepare():
    if not importlib.util.find_spec("torch"):
        return
    import torch

    common.images("photos")
    common.image_backbone("faces.onnx")
    width = runtime.create_session("faces.onnx").get_outputs()[0].shape[1]
    run = Path("work_dirs/r50")
    run.mkdir(parents=True)
    for rank, _ in enumerate(Path("photos").iterdir()):
        head = {"state_dict_softmax_fc": {"weight": torch.randn(1, width)}}
        torch.save(head, run / f"checkpoint_gpu_{rank}.pt")
    torch.save({"W": torch.randn(16, 10)}, "loss.pth")
