"""The backbones' checkpoints, and their PyTorch modules for the peers."""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

# name -> its PyTorch checkpoint on the hub
CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet18": "timm/resnet18.a1_in1k",
    "dinov2": "facebook/dinov2-small",
}
PUBLISHED_ONNX = {"minilm": "Xenova/all-MiniLM-L6-v2"}


def download(name: str) -> Path:
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(CHECKPOINTS[name], allow_patterns=patterns))


def load(folder: Path) -> torch.nn.Module:
    """The checkpoint of timm or transformers in `folder`, with no classifier."""
    if "pretrained_cfg" in json.loads((folder / "config.json").read_text()):
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    from transformers import AutoModel

    return AutoModel.from_pretrained(folder).eval()
